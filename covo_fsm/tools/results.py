"""What a tool returns, as the model gets it."""

from typing import Any

from covo_fsm._support.json import dumps, outline
from covo_fsm.errors import ToolError
from covo_fsm.messages import File, Image

MAX_RESULT_CHARACTERS = 32 * 2**20


def render(value: Any) -> tuple[str, tuple[Image | File, ...]]:
    """A tool's value as the model gets it: text, and any images or files."""
    text, attachments = _rendered(value)
    if len(text) > MAX_RESULT_CHARACTERS:  # stored, it would fail every later request
        raise ToolError(
            f"The call ran, but its result is over the limit of {MAX_RESULT_CHARACTERS} characters."
        )
    return text, attachments


def _rendered(value: Any) -> tuple[str, tuple[Image | File, ...]]:
    if isinstance(value, str):
        return value, ()
    parts = value if isinstance(value, list | tuple) else (value,)
    if attachments := tuple(part for part in parts if isinstance(part, Image | File)):
        texts = (_rendered(part)[0] for part in parts if not isinstance(part, Image | File))
        return "\n".join(texts), attachments
    try:
        return dumps(value).decode(), ()
    except (TypeError, ValueError, OverflowError, RecursionError):  # the call has had its effect
        return outline(value), ()
