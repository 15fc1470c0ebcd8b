"""The strict cattrs converter between our classes and JSON data."""

import base64
from collections.abc import Callable
from functools import cache
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args, get_origin

import attrs

from covo_fsm._support.json import TOO_DEEP, bounded
from covo_fsm.errors import InvalidFormat
from covo_fsm.messages import WRITTEN_IF_SET, File, Image, Message, Part
from covo_fsm.result import Approve, Decision, Reject, Result

if TYPE_CHECKING:
    import cattrs

T = TypeVar("T")
MOST_BITS = 128  # of a number, so that sums of them can be written, and be made floats
ROLES = {cls.role: cls for cls in get_args(Message)}
ATTACHMENTS = {"image": Image, "file": File}
DECISIONS = {"approve": Approve, "reject": Reject, "result": Result}
# The key and value that say which member of a union some data is.
TAGS: dict[type, tuple[str, str]] = {
    cls: (key, name)
    for key, classes in (("role", ROLES), ("kind", ATTACHMENTS), ("decision", DECISIONS))
    for name, cls in classes.items()
}


def unstructure(value: Any, brief: bool = False) -> Any:
    """A `value` of ours as JSON data; if `brief`, without the fields that have their defaults."""
    return _converter(brief).unstructure(value)


def structure(data: Any, cls: type[T] | Any) -> T:
    """JSON data as our class `cls`. Raises `InvalidFormat`, naming the path that is wrong."""
    import cattrs

    try:
        return _converter(False).structure(data, cls)
    except (cattrs.BaseValidationError, ValueError, TypeError) as error:
        raise InvalidFormat("; ".join(cattrs.transform_error(error, "$", _explain))) from None
    except RecursionError:
        raise InvalidFormat(TOO_DEEP) from None


def _explain(error: BaseException, _: Any) -> str:
    return "a required field is missing" if isinstance(error, KeyError) else str(error)


def _expect(value: Any, name: str, *types: type) -> Any:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        raise ValueError(f"expected {name}, got {value!r:.40}")
    if isinstance(value, int) and value.bit_length() > MOST_BITS:
        raise ValueError(f"expected {name} of at most {MOST_BITS} bits")
    return value


def _whole(value: Any) -> Any:
    """Some languages write 3 as 3.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _is_literal(hint: Any) -> bool:
    origin: object = get_origin(hint)
    return origin is Literal


def _one_word(value: Any, hint: Any) -> Any:
    if value not in get_args(hint):
        raise ValueError(f"expected one of {', '.join(get_args(hint))}, got {value!r:.40}")
    return value


@cache
def _converter(brief: bool) -> "cattrs.Converter":
    import cattrs  # on first use: a run with no session needs none of this
    from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

    converter = cattrs.Converter(unstruct_collection_overrides={tuple: list})
    reads = converter.register_structure_hook

    def reader(cls: Any) -> Callable[[Any, Any], Any]:
        read = make_dict_structure_fn(cls, converter)
        return lambda data, _: (
            data if isinstance(data, cls) else read(_expect(data, "an object", dict), cls)
        )

    def writer(cls: Any) -> Callable[[Any], Any]:
        names = (field.name for field in attrs.fields(cls) if field.metadata == WRITTEN_IF_SET)
        rare: Any = dict.fromkeys(names, override(omit_if_default=True))
        write = make_dict_unstructure_fn(cls, converter, _cattrs_omit_if_default=brief, **rare)
        tag = dict([TAGS[cls]]) if cls in TAGS else None
        return write if tag is None else lambda value: tag | write(value)

    def one_of(key: str, classes: dict[str, Any]) -> Callable[[Any, Any], Any]:
        def read(data: Any, _: Any) -> Any:
            if type(data) in classes.values():
                return data
            name = _expect(data, "an object", dict).get(key)
            if not isinstance(name, str) or name not in classes:
                raise ValueError(f"{key} must be one of {', '.join(classes)}, got {name!r:.40}")
            return converter.structure(data, classes[name])

        return read

    def sequence(hint: Any) -> Callable[[Any, Any], Any]:
        as_list: Any = GenericAlias(list, get_args(hint)[0])
        read = cattrs.cols.list_structure_factory(as_list, converter)
        return lambda data, _: tuple(read(_expect(data, "a list", list, tuple), hint))

    attachment, decision = one_of("kind", ATTACHMENTS), one_of("decision", DECISIONS)

    def content(data: Any, _: Any) -> Any:
        if isinstance(_expect(data, "text or a list", str, list, tuple), str):
            return data
        return [part if isinstance(part, str) else attachment(part, None) for part in data]

    # Stock cattrs would read "false" as True, 3.7 as 3, None as "None" and "abc" as a list.
    reads(str, lambda value, _: _expect(value, "text", str))
    reads(int, lambda value, _: _expect(_whole(value), "an integer", int))
    reads(float, lambda value, _: _expect(value, "a number", int, float))
    reads(bool, lambda value, _: _expect(value, "true or false", bool))
    reads(bytes, lambda value, _: base64.b64decode(value, validate=True))
    reads(Message, one_of("role", ROLES))
    reads(Decision, decision)
    reads(Decision | None, lambda data, _: None if data is None else decision(data, _))
    reads(Image | File, attachment)
    reads(str | tuple[Part, ...], content)
    converter.register_structure_hook_func(
        lambda hint: hint == dict[str, Any],
        lambda value, _: bounded(_expect(value, "an object", dict)),
    )
    converter.register_structure_hook_func(lambda hint: hint is Any, lambda data, _: bounded(data))
    converter.register_structure_hook_func(_is_literal, _one_word)
    converter.register_structure_hook_factory(lambda hint: ... in get_args(hint), sequence)
    converter.register_structure_hook_factory(attrs.has, reader)
    converter.register_unstructure_hook_factory(attrs.has, writer)
    converter.register_unstructure_hook(bytes, lambda value: base64.b64encode(value).decode())
    # Free-form fields hold JSON data already, which need not be walked.
    converter.register_unstructure_hook_func(lambda hint: hint == dict[str, Any], lambda data: data)
    return converter
