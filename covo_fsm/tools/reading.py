"""A call as a model wrote it, read as the one thing that it can mean."""

from collections.abc import Sequence

from covo_fsm._support.json import parse_bounded
from covo_fsm.messages import ToolCall
from covo_fsm.model import ToolSpec


def read_call(id: str, name: str, text: str, offered: Sequence[ToolSpec]) -> ToolCall:
    """The call of `name` whose arguments are this JSON text. It is `malformed` if they are not."""
    try:
        arguments = parse_bounded(text) if text.strip() else {}
    except ValueError as error:
        return ToolCall(id, name, {}, f"not valid JSON ({error})")
    if not isinstance(arguments, dict):
        return ToolCall(id, name, {}, "expected a JSON object")
    return ToolCall(id, name, arguments)
