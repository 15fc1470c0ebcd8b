"""A reply that is a list of blocks, kept so that it can go back as it came.

A layout has each block in its place. Text and calls are only marked: they live in the message,
where a hook may have changed them. All else, such as signed thinking, is kept whole.
"""

from collections.abc import Iterator
from typing import Any

from covo_fsm.messages import AssistantMessage, ToolCall

Block = dict[str, Any]
Layout = list[dict[str, Any]]
Piece = tuple[str | ToolCall | None, Block]  # a block's text or call, if any, and its other fields


def text_mark(length: int, rest: Block) -> dict[str, Any]:
    """The place of some text, with the block's other fields."""
    return {"text": length, "block": rest}


def call_mark(rest: Block) -> dict[str, Any]:
    """The place of the next call, with the block's other fields."""
    return {"call": True, "block": rest}


def kept_whole(block: Block) -> dict[str, Any]:
    """A block that is neither."""
    return {"block": block}


def without(block: Block, *keys: str) -> Block:
    """A block less some fields, and less those that are null."""
    return {key: value for key, value in block.items() if key not in keys and value is not None}


def laid_out(message: AssistantMessage, layout: Layout | None) -> Iterator[Piece]:
    """A message's blocks, in order."""
    layout = layout or []
    text, calls = message.text, iter(message.tool_calls)
    edited = sum(entry.get("text", 0) for entry in layout) != len(text)
    if edited and not any("text" in entry for entry in layout):
        first_call = next((n for n, entry in enumerate(layout) if "call" in entry), len(layout))
        layout = [*layout[:first_call], text_mark(0, {}), *layout[first_call:]]
    start = 0
    for entry in layout:
        if "text" in entry:
            end = len(text) if edited else start + entry["text"]
            yield (
                text[start:end],
                without(entry["block"], "citations") if edited else entry["block"],
            )
            start = end
        elif "call" not in entry:
            yield None, entry["block"]
        elif call := next(calls, None):
            yield call, entry["block"]
    for call in calls:
        yield call, {}
