"""Assertions that a program makes while it runs, where a TPU would go on with a wrong result.

Each is lowered to a composite op that returns its operand, so the module can still be exported,
cached and saved. The pass `lower_runtime_asserts` turns that op into a callback that raises.
"""

import json
from collections.abc import Hashable, Mapping

import jax
import jax.numpy as jnp
from jax import lax

COMPOSITE = "pocketpod.check"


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


def fail_with(subject: str, text: jax.Array, axes: tuple[Hashable, ...]) -> None:
    """Makes the program fail with a message that it has made itself, unless that is empty.

    Args:
        subject: the name of the op that is checked.
        text: the message in UTF-8, padded with zeros.
        axes: the axes of a shard_map, along which the message is to name the failing device.
    """
    names = [f"index{i}" for i in range(len(axes))]
    labels = (str(axis).replace("{", "{{").replace("}", "}}") for axis in axes)
    device = ", ".join(f"{label}={{{name}}}" for label, name in zip(labels, names, strict=True))
    message = f"On device ({device}): {{text}}" if axes else "{text}"
    attributes = {"subject": subject, "messages": json.dumps([[message], names])}
    indices = [lax.axis_index(axis) for axis in axes]

    def fail() -> None:
        report = lax.composite(lambda numbers, text, **_: (numbers, text), name=COMPOSITE)
        report(jnp.stack([jnp.int32(0), *indices]), text, **attributes)

    lax.cond(text[0] != 0, fail, lambda: None)
