"""Reads the fields of JSON objects, and names the field that has a wrong type."""

from typing import Any, Self

# Sums and products of such numbers stay finite.
_MAX_NUMBER = 1e30


class FieldError(ValueError):
    """A field is missing, or has a value that no report has."""


class Fields:
    """A JSON object, with its path in the file, such as "programs[2].memory"."""

    def __init__(self, data: Any, path: str = "") -> None:
        if not isinstance(data, dict):
            raise FieldError(f"{path} is not an object")
        self._data, self._prefix = data, path and f"{path}."

    def has(self, key: str) -> bool:
        """Returns whether the field is there, and is not null."""
        return self._data.get(key) is not None

    def text(self, key: str, default: str | None = None) -> str:
        return _text(self._get(key, default), self._prefix + key)

    def number(self, key: str) -> float:
        return _number(self._get(key), self._prefix + key)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self._get(key), bool):
            raise FieldError(f"{self._prefix}{key} is neither true nor false")
        return value

    def object(self, key: str) -> Self:
        return type(self)(self._get(key), self._prefix + key)

    def texts(self, key: str, *, is_optional: bool = False) -> list[str]:
        return [_text(*each) for each in self._items(key, is_optional)]

    def numbers(self, key: str) -> list[float]:
        return [_number(*each) for each in self._items(key, is_optional=False)]

    def number_map(self, key: str) -> dict[str, float]:
        inner = self.object(key)
        return {name: inner.number(name) for name in inner._data}

    def objects(self, key: str, *, is_optional: bool = False) -> list[Self]:
        return [type(self)(*each) for each in self._items(key, is_optional)]

    def _items(self, key: str, is_optional: bool) -> list[tuple[Any, str]]:
        if not isinstance(items := self._get(key, [] if is_optional else None), list):
            raise FieldError(f"{self._prefix}{key} is not a list")
        return [(item, f"{self._prefix}{key}[{i}]") for i, item in enumerate(items)]

    def _get(self, key: str, default: Any = None) -> Any:
        if self.has(key):
            return self._data[key]
        if default is None:
            raise FieldError(f"{self._prefix}{key} is missing")
        return default


def _text(value: Any, path: str) -> str:
    if not isinstance(value, str):
        raise FieldError(f"{path} is not a string")
    return value


def _number(value: Any, path: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise FieldError(f"{path} is not a number")
    if not 0 <= value <= _MAX_NUMBER:
        raise FieldError(f"{path} is out of range")
    return value
