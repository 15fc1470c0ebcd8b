"""Events and messages as JSON text, and the view of an event that a browser may see."""

from collections.abc import Collection, Mapping
from typing import Any, Literal

import msgspec

from covo_fsm._support.json import dumps, loads
from covo_fsm.errors import InvalidFormat, UsageError
from covo_fsm.machine.converter import structure, unstructure
from covo_fsm.machine.events import EVENT_CLASSES, AgentEvent, Event
from covo_fsm.messages import Message

EVENT_FORMAT = 1

Private = Literal["errors", "thinking", "history", "tool_data"]

# What `public_view` leaves out, by the name that asks for it.
PRIVATE_FIELDS: dict[str, set[str]] = {
    "errors": {"error"},
    "thinking": {"thinking"},
    "history": {"message", "messages", "aside"},
    "tool_data": {"arguments", "malformed", "result", "data", "detail", "decided_by", "decisions"},
}


def to_data(value: AgentEvent | Message) -> dict[str, Any]:
    """A `value` that is an event or a message, as JSON data."""
    if isinstance(value, Event):
        return {"v": EVENT_FORMAT, "type": value.type.value, **unstructure(value)}
    if isinstance(value, Message):
        return dict(unstructure(value))
    raise UsageError(f"expected an event or a message, got {type(value).__name__}")


def to_json(value: AgentEvent | Message) -> str:
    """A `value` that is an event or a message, as one line of JSON."""
    return dumps(to_data(value)).decode()


def from_json(text: str | bytes | Mapping[str, Any]) -> AgentEvent | Message:
    """The event or message in JSON text, or in data parsed from it. Raises `InvalidFormat`."""
    try:
        data = dict(text) if isinstance(text, Mapping) else loads(text)
    except UnicodeError:
        raise InvalidFormat("not valid JSON: it is not UTF-8 text") from None
    except (msgspec.MsgspecError, RecursionError) as error:
        raise InvalidFormat(f"not valid JSON, of one whole object a line: {error}") from None
    if not isinstance(data, dict) or not ("type" in data or "role" in data):
        raise InvalidFormat('expected an object with a "type" (an event) or a "role" (a message)')
    if "type" not in data:
        return structure(data, Message)
    if data.get("v", EVENT_FORMAT) != EVENT_FORMAT:
        raise InvalidFormat(f"event format {data['v']!r:.20} is not {EVENT_FORMAT}, which we read")
    if not isinstance(data["type"], str) or data["type"] not in EVENT_CLASSES:
        raise InvalidFormat(f"unknown event type {data['type']!r:.40}")
    return structure(data, EVENT_CLASSES[data["type"]])


def public_view(event: AgentEvent, include: Collection[Private] = ()) -> dict[str, Any]:
    """An event as JSON data for a browser.

    It has no exception text, thinking, history or raw tool data, unless `include` names them.
    """
    if unknown := set(include) - PRIVATE_FIELDS.keys():
        raise UsageError(f"include takes a list of {list(PRIVATE_FIELDS)}, not {sorted(unknown)}")
    hidden = {"native"}.union(
        *(keys for name, keys in PRIVATE_FIELDS.items() if name not in include)
    )
    view = to_data(event)
    if event.type == "custom":  # its author wrote it for listeners
        return view
    if event.type == "message_end":
        hidden.discard("message")
    if {"thinking": "thinking", "tool_call": "arguments"}.get(view.get("kind", "")) in hidden:
        view["delta"] = ""
    return _without(view, hidden)


def _without(data: dict[str, Any], hidden: set[str]) -> dict[str, Any]:
    if data.get("role") == "tool" and "result" in hidden:
        hidden = hidden | {"text", "attachments"}
    kept = {key: value for key, value in data.items() if key not in hidden}
    for key in kept.keys() & {"message", "result"}:
        kept[key] = kept[key] and _without(kept[key], hidden)
    for key in kept.keys() & {"messages", "tool_calls"}:
        kept[key] = [_without(item, hidden) for item in kept[key]]
    return kept
