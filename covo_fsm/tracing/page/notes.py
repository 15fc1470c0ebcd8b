"""What an event has to say, as titled blocks of text that are safe to show."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

import covo_fsm as covo
from covo_fsm._support.json import dumps
from covo_fsm._support.terminal import printable
from covo_fsm.machine import Closing
from covo_fsm.tracing.external_calls import LLM_CALL, TOOL_CALL

LONGEST_LABEL = 200


class Note(NamedTuple):
    """A block of text in the details."""

    title: str
    text: str
    style: Literal["prose", "thinking", "code", "error", "diff"] = "prose"

    def shown(self) -> "Note":
        """With the characters that are invisible, or that reorder text, spelled out."""
        text = printable(self.text.replace("\r\n", "\n"), keep="\n\t")
        return Note(label(self.title), text, self.style)


def label(text: str) -> str:
    """Text as one short line."""
    return printable(text[:LONGEST_LABEL]) + "…" * (len(text) > LONGEST_LABEL)


def preview(text: str) -> str:
    """The start of a text, as one line."""
    return label(" ".join(text[:LONGEST_LABEL].split()))


def cost_of(spent: Sequence[covo.Spend]) -> str:
    """The dollars for some requests. It is empty if no price is known, or can be looked up."""
    try:
        costs = [each.cost for each in spent if each.usage.total_tokens or each.dollars]
    except ModuleNotFoundError:  # the `prices` extra is not installed
        return ""
    if not (known := [cost for cost in costs if cost is not None]):
        return ""
    total = sum(known)
    digits = 2 if total >= 1 else 4 if total >= 0.001 else 6
    return "≥ " * (len(known) < len(costs)) + f"${total:,.{digits}f}"


def data_note(title: str, value: Any) -> Note:
    """JSON data, laid out here because a browser would round its large integers."""
    text = value if isinstance(value, str) else msgspec.json.format(dumps(value)).decode()
    return Note(title, text, "code")


def usage_facts(usage: covo.Usage) -> dict[str, str]:
    """The token counts that are not zero."""
    counts = {
        "Input tokens": usage.input_tokens,
        "Output tokens": usage.output_tokens,
        "Cached tokens": usage.cached_tokens,
        "Cache writes": usage.cache_write_tokens,
        "Reasoning tokens": usage.reasoning_tokens,
    }
    return {name: f"{count:,}" for name, count in counts.items() if count}


def call_note(title: str, call: covo.ToolCall) -> Note:
    """A call's arguments, or what was wrong with them."""
    if call.malformed:
        return Note(title, call.malformed, "error")
    return data_note(title, call.arguments)


def event_notes(event: covo.AgentEvent) -> Iterator[Note]:
    """All the text that an event carries."""
    if isinstance(event, Closing) and event.error:
        yield Note("Error", event.error, "error")
    match event:
        case covo.MessageUpdate():
            yield Note(f"Delta: {event.kind}", event.delta, "code")
        case covo.MessageEnd() if event.aside:
            yield Note("Aside", event.aside)
        case covo.MessageEnd() | covo.HistoryAppend():
            yield from message_notes(event.message)
        case covo.HistoryReplace():
            for message in event.messages:
                yield from message_notes(message)
        case covo.ToolExecutionStart():
            yield data_note("Arguments", event.arguments)
        case covo.ToolExecutionUpdate():
            yield data_note("Progress", event.data)
        case covo.ToolExecutionEnd(result=covo.ToolResult() as result):
            yield from message_notes(result)
        case covo.ToolSkipped():
            is_refused = event.reason in ("denied", "invalid")
            yield Note("Reason", event.detail or event.reason, "error" if is_refused else "prose")
        case covo.Custom(data=dict() as call) if event.name in (LLM_CALL, TOOL_CALL):
            if call.get("error") is not None:
                yield Note("Error", str(call["error"]), "error")
            for key in ("input", "output", "arguments", "result"):
                if call.get(key) is not None:
                    yield data_note(key.title(), call[key])
        case covo.Custom():
            yield data_note("Data", event.data)


def message_notes(message: covo.Message) -> Iterator[Note]:
    """All the text of a message."""
    if message.role == "user":
        for part in message.parts:
            yield Note("Prompt", part) if isinstance(part, str) else _attachment_note(part)
    elif message.role == "tool":
        yield Note("Result", message.text, "error" if message.is_error else "code")
        yield from map(_attachment_note, message.attachments)
        if message.decided_by:
            yield Note("Decided by", message.decided_by)
    else:
        if message.thinking:
            yield Note("Thinking", message.thinking, "thinking")
        if message.text:
            yield Note("Text", message.text)
        yield from (Note("Source", f"{each.title} {each.url}") for each in message.citations)
        yield from (call_note(f"Call: {call.name}", call) for call in message.tool_calls)


def _attachment_note(part: covo.Image | covo.File) -> Note:
    source = part.url or (part.data and f"{len(part.data):,} bytes") or None
    return Note(part.kind.title(), ", ".join(filter(None, [part.name, part.media_type, source])))
