"""Our warnings, errors in the form that JAX gives those of a backend, and help with typos."""

from collections.abc import Iterable
from typing import Literal

Code = Literal[
    "DATA_LOSS",
    "DEADLINE_EXCEEDED",
    "FAILED_PRECONDITION",
    "INTERNAL",
    "INVALID_ARGUMENT",
    "RESOURCE_EXHAUSTED",
    "UNAVAILABLE",
    "UNIMPLEMENTED",
]


class DryRunWarning(UserWarning):
    """Zeros were read in place of an array that dry mode has not computed."""


class ShardingGroupWarning(UserWarning):
    """A sharding group compiles, but probably not to what was meant."""


class ChipsInUseError(RuntimeError):
    """Another process has this host's chips. Its one argument is the message, so it pickles."""

    @classmethod
    def by(cls, owner: int | None, *, is_forked: bool = False) -> "ChipsInUseError":
        """Returns the error with libtpu's words, the cause and the way out."""
        who = f"process with pid {owner}" if owner else "another process"
        cause = (
            "This process was forked from that one, and on a TPU it would hang here. Use only "
            "NumPy in it, or start it with multiprocessing's 'spawn' method and have it call"
            if is_forked
            else "A process and its multiprocessing workers share a host, whose chips only one of "
            "them can have. Use only NumPy in a worker, also where it imports your script again, "
            "or have it first call"
        )
        return cls(
            f"ABORTED: The TPU is already in use by {who}. {cause} "
            "jax.config.update('jax_platforms', 'cpu')."
        )


def did_you_mean(word: str, known: Iterable[str], prefix: str = "") -> str:
    """Returns " Did you mean 'x'?" with the known word that is most like `word`, or else "".

    `prefix` goes before the suggestion. Words that all start with it are compared without it.
    """
    import difflib

    by_key = {each.lower().replace("_", "-"): each for each in known}
    key = word[:100].lower().replace("_", "-")
    wholes = [each for each in by_key if len(key) > 2 and key in each]
    close = (
        difflib.get_close_matches(key, by_key, 1, cutoff=0.8)
        or sorted(wholes, key=len)
        or difflib.get_close_matches(key, by_key, 1, cutoff=0.65)
    )
    return f" Did you mean {prefix + by_key[close[0]]!r}?" if close else ""


def error(code: Code, message: str) -> Exception:
    """Returns an exception that crosses the C API with its code, as XLA's own do."""
    import jax  # Importing pocketpod must not import JAX.

    exception: Exception = jax.errors.JaxRuntimeError(f"{code}: {message}")
    return exception
