"""Assertions that a program makes while it runs, where a TPU would go on with a wrong result.

Each is lowered to an op that returns its operand, so the module can still be exported,
cached and saved. The pass `lower_runtime_asserts` turns that op into a callback that raises.
"""

import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import lax

COMPOSITE = "pocketpod.check"
TEXT_TARGET = "pocketpod_check_text"
"""This is a custom call, because JAX cannot export a composite along with symbolic sizes."""


def require(subject: str, faults: Mapping[str, jax.Array], **facts: jax.Array) -> jax.Array:
    """Makes the program fail if any element of `faults` is true.

    Args:
        subject: the name of the op that is checked.
        faults: boolean vectors of one length, each under a message for `str.format`.
        facts: integer vectors of that length. The message gets their elements at the fault.

    Returns:
        A true scalar. The op's result must depend on it, or the assertion would be dropped.
    """
    found = jnp.stack([*faults.values()])
    attributes = {"subject": subject, "messages": json.dumps([[*faults], [*facts]])}

    def fail() -> jax.Array:
        kind, place = jnp.divmod(jnp.argmax(found), found.shape[1])
        numbers = jnp.stack([kind, *(each[place] for each in facts.values())])
        report = lax.composite(lambda numbers, **_: numbers, name=COMPOSITE)
        return jnp.asarray(report(numbers, **attributes)[0] >= 0)

    is_wrong = found.any()
    return jnp.asarray(lax.cond(is_wrong, fail, lambda: ~is_wrong))


def require_empty(subject: str, text: jax.Array) -> jax.Array:
    """Makes the program fail with a message that it has written itself, unless that is empty.

    Args:
        subject: the name of the op that is checked.
        text: the message as bytes of UTF-8, padded with zeros.

    Returns:
        A zero. The op's result must depend on it, or the assertion would be dropped.
    """
    report = jax.ffi.ffi_call(TEXT_TARGET, text)
    first = text[0]
    return jnp.asarray(
        lax.cond(first != 0, lambda: report(text, subject=subject)[0], lambda: first)
    )
