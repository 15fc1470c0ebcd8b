"""JSON in and out, and the text that can be written as JSON."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import msgspec

MAX_DEPTH = 100
TOO_DEEP = f"JSON is nested more than {MAX_DEPTH} levels deep"
MANY_VALUES = 1000  # to validate or redact so many takes about 5 ms
CHARACTERS_A_VALUE = 16
_CONTAINERS = frozenset({dict, list})


class WrittenFloat(float):
    """A number that keeps the `text` that it was read from. `dumps` writes that text again."""

    def __init__(self, text: str) -> None:
        self.text = text


def well_formed(text: str) -> str:
    """Replace lone surrogates, which no provider or database takes, with U+FFFD."""
    if not isinstance(text, str):
        raise TypeError(f"expected text, got {type(text).__name__}")
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def has_own_str(cls: type) -> bool:
    """Whether `str` gives a text that the class chose, and not its repr."""
    return any("__str__" in vars(base) for base in cls.__mro__[:-1])


def tuple_text(parts: Iterable[Any]) -> str:
    """A tuple as the key of a JSON object."""
    texts = (tuple_text(p) if isinstance(p, tuple) else dumps(p).decode() for p in parts)
    return f"({', '.join(texts)})"


def _as_builtin(value: Any) -> Any:
    if isinstance(value, WrittenFloat):
        return msgspec.Raw(value.text)
    if hasattr(value, "model_dump"):  # Pydantic, which we do not import
        return value.model_dump(mode="json")
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, tuple):  # it comes here only as a key
        return tuple_text(value)
    if has_own_str(type(value)):
        return str(value)
    # Never the repr, which tends to show what an object holds, such as a client's password.
    return list(value) if isinstance(value, Collection) else f"<{type(value).__name__}>"


_encode = msgspec.json.Encoder(enc_hook=_as_builtin).encode
loads = msgspec.json.Decoder().decode


def dumps(value: Any) -> bytes:
    """Compact JSON. A value that JSON has no form for is written as its own `str`, if any."""
    try:
        return _encode(value)
    except UnicodeEncodeError:
        data = msgspec.to_builtins(value, enc_hook=_as_builtin, builtin_types=[WrittenFloat])
        return _encode(_well_formed_data(data))


def _well_formed_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {_well_formed_data(key): _well_formed_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed_data(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


def json_copy(value: Any) -> Any:
    """A deep copy made of JSON's own types."""
    return loads(dumps(value))


def parse_bounded(text: str) -> Any:
    """Parse JSON that a model wrote. Raises `ValueError` if it is invalid or nested too deep."""
    try:
        value = loads(well_formed(text))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
    many_brackets = len(text) > MAX_DEPTH < text.count("{") + text.count("[")
    return bounded(value) if many_brackets else value


def bounded(value: Any, levels: int = MAX_DEPTH) -> Any:
    """The same data. Raises `ValueError` if it is nested too deep to copy, write or pickle."""
    if isinstance(value, (dict, list)):
        if not levels:
            raise ValueError(TOO_DEEP)
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, (dict, list)):
                bounded(item, levels - 1)
    return value


def is_large(data: Any) -> bool:
    """Whether work on this JSON data should be kept off the event loop. It is quick to tell."""
    values, room = [data], MANY_VALUES
    for value in values:
        if isinstance(value, (dict, list)):
            room -= len(value)
            if room >= 0:
                values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str):
            room -= len(value) // CHARACTERS_A_VALUE
        if room < 0:
            return True
    return False


def _refuse(self: object, *args: object, **keywords: object) -> Any:
    raise TypeError("arguments, settings and schemas are read-only; change a copy.deepcopy()")


class _FrozenDict(dict[str, Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class _FrozenList(list[Any]):
    __slots__ = ()
    __setitem__ = __delitem__ = __iadd__ = __imul__ = append = extend = insert = _refuse
    clear = pop = remove = reverse = sort = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def read_only(value: Any) -> Any:
    """JSON data that still is dicts and lists, and that no one can change in place."""
    if type(value) is dict:
        if _CONTAINERS.isdisjoint(map(type, value.values())):
            return _FrozenDict(value)
        return _FrozenDict({key: read_only(item) for key, item in value.items()})
    return _FrozenList(map(read_only, value)) if type(value) is list else value
