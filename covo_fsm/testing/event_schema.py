"""The event format as a JSON Schema, generated from the event classes."""

import inspect
import types
from typing import Any, Literal, Union, get_args, get_origin

import attrs

from covo_fsm.machine.converter import TAGS
from covo_fsm.machine.event_json import EVENT_FORMAT
from covo_fsm.machine.events import AgentEvent, Event

LEAVES: dict[Any, dict[str, Any]] = {
    Any: {},
    str: {"type": "string"},
    int: {"type": "integer"},
    float: {"type": "number"},
    bool: {"type": "boolean"},
    bytes: {"type": "string", "contentEncoding": "base64"},
    type(None): {"type": "null"},
    dict[str, Any]: {"type": "object"},
}


def event_schema() -> dict[str, Any]:
    """The JSON Schema of one event, as `to_json` writes it and `covo-fsm check` reads it."""
    defs: dict[str, Any] = {}

    def of(hint: Any) -> dict[str, Any]:
        if hint in LEAVES:
            return LEAVES[hint]
        if get_origin(hint) is Literal:
            return {"enum": list(get_args(hint))}
        if get_origin(hint) in (Union, types.UnionType):
            return {"anyOf": [of(member) for member in get_args(hint)]}
        if get_origin(hint) is dict:
            return {"type": "object", "additionalProperties": of(get_args(hint)[1])}
        if get_origin(hint) is tuple:
            return {"type": "array", "items": of(get_args(hint)[0])}
        defs[hint.__name__] = of_class(hint)
        return {"$ref": f"#/$defs/{hint.__name__}"}

    def of_class(cls: Any) -> dict[str, Any]:
        fields = [field for field in attrs.fields(cls) if field.init]
        tag = ("type", cls.type.value) if issubclass(cls, Event) else TAGS.get(cls)
        tags = {tag[0]: {"const": tag[1]}} if tag else {}
        return {
            "description": inspect.cleandoc(cls.__doc__).partition("\n")[0],
            "type": "object",
            "properties": tags | {field.name: of(field.type) for field in fields},
            "required": [*tags, *(f.name for f in fields if f.default is attrs.NOTHING)],
        }

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "covo-fsm event",
        "properties": {"v": {"const": EVENT_FORMAT}},
        **of(AgentEvent),
        "$defs": dict(sorted(defs.items())),
    }
