"""The parts that the page's script reads: rows, steps, and the text that they share."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from attrs import Factory, asdict, define

from covo_fsm import Message, ToolCall, Usage
from covo_fsm.tracing.notes import Request, changes
from covo_fsm.tracing.page.notes import Note, label, message_notes, preview
from covo_fsm.tracing.page.requests import changes_in, parts_of

Kind = Literal["run", "turn", "message", "tool", "note"]


@define(eq=False)
class Span:
    """A row. Times are seconds on the page's clock, which stands still between runs.

    Attributes:
        first: Its first step.
        first_output: When a model began to reply, or a tool's function was called.
        notes: Indexes of the page's notes.
        request: An index of the page's requests.
    """

    kind: Kind
    name: str
    start: float
    first: int
    end: float | None = None
    first_output: float | None = None
    status: str = "unfinished"
    preview: str = ""
    facts: dict[str, str] = Factory(dict)
    notes: list[int] = Factory(list)
    request: int | None = None
    children: list["Span"] = Factory(list)

    def tell(self, facts: dict[str, Any]) -> None:
        """Add the facts that have a value."""
        self.facts |= {name: label(str(value)) for name, value in facts.items() if value}

    def rows(self, depth: int = 0) -> Iterator[tuple["Span", int]]:
        """This row and all below it, each with its depth."""
        yield self, depth
        for child in self.children:
            yield from child.rows(depth + 1)


class Sheet:
    """What all runs of a page write to.

    Attributes:
        now: The time of the event in hand.
        calls: Each call that any run has asked for, by id, with the arguments last shown.
    """

    def __init__(self) -> None:
        self.now = 0.0
        self.usage = Usage()
        self.runs: list[Span] = []
        self.steps: list[dict[str, Any]] = []
        self.calls: dict[str, ToolCall] = {}
        self._notes: dict[Note, int] = {}  # a result is in two events, and in the file once
        self._in_order: list[Note] = []
        self._requests: list[dict[str, Any]] = []
        self._latest: dict[object, tuple[int, Request]] = {}

    def open(self, parent: Span | None, kind: Kind, name: str, text: str = "") -> Span:
        """Begin a row."""
        span = Span(kind, label(name), self.now, len(self.steps), preview=preview(text))
        (parent.children if parent else self.runs).append(span)
        return span

    def instant(self, parent: Span, name: str, text: str, notes: list[int]) -> Span:
        """Add a row that takes no time."""
        span = self.open(parent, "note", name, text)
        span.end, span.status, span.notes = span.start, "completed", list(notes)
        return span

    def keep(self, notes: Iterable[Note]) -> list[int]:
        """The indexes of these notes."""
        places = []
        for note in notes:
            places.append(self._notes.setdefault(note, len(self._notes)))
            if len(self._notes) > len(self._in_order):
                self._in_order.append(note)
        return places

    def restate(self, span: Span, before: list[int], stored: list[int]) -> None:
        """Show a message as it was stored, and after that whatever the persist hooks replaced."""
        if replaced := [note for note in before if note not in stored]:
            notes = [self._in_order[n] for n in replaced]
            old = (note._replace(title=f"{note.title}, before hooks") for note in notes)
            span.notes = [n for n in span.notes if n not in before] + stored + self.keep(old)
            span.tell({"Stored": "changed by a hook"})

    def add_request(self, span: Span, conversation: object, request: Request) -> None:
        """Give a row its request, by what has changed since the conversation's last one."""
        base, last = self._latest.get(conversation, (None, None))
        items = changes(last.messages if last else (), request.messages)
        kept = sum(item[1] - item[0] for item in items if isinstance(item, list))
        dropped = len(last.messages) - kept if last else 0
        counts = {"as before": kept, "new": len(request.messages) - kept, "gone": dropped}
        changed = list(changes_in(last, request))
        span.tell({"Changed": last and ", ".join(note.title.lower() for note in changed)})
        is_same = base is not None and not changed
        parts = self._requests[base or 0]["parts"] if is_same else self.keep(parts_of(request))
        span.request = len(self._requests)
        self._latest[conversation] = span.request, request
        self._requests.append(
            {
                "base": base,
                "summary": ", ".join(f"{n:,} {what}" for what, n in counts.items() if n > 0),
                "changed": self.keep(changed),
                "parts": parts,
                "messages": list(map(self._item, items)),
            }
        )

    def _item(self, item: list[int] | Message) -> dict[str, Any]:
        if isinstance(item, list):
            return {"kept": item}
        return {"notes": self.keep(message_notes(item))}

    def data(self) -> dict[str, Any]:
        """All of it as JSON data, with the rows in order."""
        rows = [row for run in self.runs for row in run.rows()]
        places = {span: place for place, (span, _) in enumerate(rows)}
        styles = [note.style for note in self._notes]
        spans = []
        for span, depth in rows:
            if span.kind != "note":  # which may be a history, whose order matters
                span.notes = sorted(dict.fromkeys(span.notes), key=lambda n: styles[n] != "error")
            own = asdict(span, recurse=False, filter=lambda field, _: field.name != "children")
            spans.append(own | {"index": places[span], "depth": depth})
        return {
            "tokens": {"input": self.usage.input_tokens, "output": self.usage.output_tokens},
            "spans": spans,
            "steps": [step | {"span": places[step["span"]]} for step in self.steps],
            "requests": self._requests,
            "notes": [note.shown() for note in self._notes],
        }
