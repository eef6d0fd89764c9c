"""Reads the values of `--vary` and `--largest`, and fills them into a command's arguments."""

import re
from collections.abc import Iterable, Mapping, Sequence

from pocketpod.config import SettingError
from pocketpod.planning import space

_NAME = r"[^\W\d][\w.-]*"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|(?<!\$)\{{({_NAME})\}}")
_RANGE = re.compile(r"(-?\d{1,18})\s*\.\.\s*(-?\d{1,18})(?:\s*:\s*(\d{1,18}))?")
# A comma ends a value, unless it is in brackets or follows a backslash.
_VALUE = re.compile(
    r",((?:\\,|\((?:[^()]|\([^()]*\))*\)|\[(?:[^][]|\[[^][]*\])*\]|\{[^{}]*\}|[^,])*)"
)

Value = int | float | str


def varied(flags: Iterable[str]) -> dict[str, list[Value]]:
    """Returns the values of each name in flags such as "tp=1,4" and "layers=2..8:2"."""
    texts: dict[str, list[str]] = {}
    for flag in flags:
        name, rest = _assignment("--vary", flag, "tp=1,2,4")
        texts.setdefault(name, []).extend(listed("--vary", rest))
    return {name: _as_numbers([*dict.fromkeys(each)]) for name, each in texts.items()}


def searched(flags: Iterable[str]) -> dict[str, Sequence[int]]:
    """Returns the values of each name in flags such as "batch=1..64" and "batch=8,16,32"."""
    found: dict[str, Sequence[int]] = {}
    for flag in flags:
        name, rest = _assignment("--largest", flag, "batch=1..64")
        if name in found:
            raise SettingError(f"--largest names {name} twice.")
        found[name] = _range("--largest", rest) or whole_numbers("--largest", rest)
    return found


def whole_numbers(flag: str, text: str) -> list[int]:
    words = listed(flag, text)
    if not all(re.fullmatch(r"\+?\d{1,18}", word) for word in words):
        raise SettingError(
            f"{flag} takes whole numbers, as in 1,2,4 or 1..64, and got {text!r:.100}."
        )
    return [*dict.fromkeys(map(int, words))]


def listed(flag: str, text: str) -> list[str]:
    """Splits a list at its commas, and spells out the ranges in it."""
    words: list[str] = []
    for word in _VALUE.findall("," + re.sub(r"(?<!\\),$", "", text.strip())):
        numbers = _range(flag, word)
        space.refuse_too_many(len(words) + (len(numbers) if numbers else 1))
        words += map(str, numbers) if numbers else [word.strip().replace("\\,", ",")]
    return words


def placeholders(words: Iterable[str]) -> list[str]:
    """Returns each `{name}`'s name. Other braces are text, as in `${name}` and `{{name}}`."""
    return [name for word in words for _, name in _PLACEHOLDER.findall(word) if name]


def fill(words: Iterable[str], values: Mapping[str, object]) -> list[str]:
    return [_PLACEHOLDER.sub(lambda it: it[1] or str(values[it[2]]), word) for word in words]


def _assignment(flag: str, text: str, example: str) -> tuple[str, str]:
    name, _, rest = text.partition("=")
    name = name.strip().removeprefix("{").removesuffix("}")
    if not re.fullmatch(_NAME, name) or not rest.strip(", "):
        raise SettingError(
            f"{flag} takes a name and its values, as in {example}, and got {text!r:.100}."
        )
    return name, rest


def _range(flag: str, text: str) -> range | None:
    if not (found := _RANGE.fullmatch(text.strip())):
        return None
    first, last, step = int(found[1]), int(found[2]), int(found[3] or 1)
    if first > last or step < 1:
        raise SettingError(
            f"{flag}: the range {found[0]} is empty. Write one as 1..64, or as 8..64:8 for steps."
        )
    return range(first, last + 1, step)


def _as_numbers(words: list[str]) -> list[Value]:
    """Returns numbers only if each prints as it was typed, so the script gets the same text."""
    try:
        numbers = [int(word) if word.lstrip("-").isdigit() else float(word) for word in words]
    except ValueError:
        return [*words]
    is_same = [*map(str, numbers)] == words and all(word[-1].isdigit() for word in words)
    return [*numbers] if is_same else [*words]
