"""What a sequence diagram shows, whatever its format.

It holds names and outcomes, but no prompt, argument, result or error text: diagrams get committed.
"""

from collections.abc import Iterable
from typing import NamedTuple

from covo_fsm.diagrams.graph import ASIDES, Move, counted, shown
from covo_fsm.errors import UsageError
from covo_fsm.machine import events as e

LANES = ("model", "agent", "tools")
ROUTES = {
    "message_start": ("agent", "model"),
    "message_update": ("model", "agent"),
    "message_end": ("model", "agent"),
    "tool_execution_start": ("agent", "tools"),
    "tool_execution_update": ("tools", "agent"),
    "tool_execution_end": ("tools", "agent"),
}
# Mermaid refuses more than 50,000 characters by default.
MOST_ROWS = 300


class Row(NamedTuple):
    """An arrow between two lanes or, where they are the same, a note on one."""

    source: str
    dest: str
    text: str

    @property
    def is_answer(self) -> bool:
        """Whether it comes back to the agent."""
        return self.source != "agent"


def build_rows(full: bool, moves: Iterable[Move]) -> tuple[Row, ...]:
    """A row for each event. The updates of one message, or one call, share a row."""
    firsts: list[e.AgentEvent] = []
    counts: list[int] = []
    updating: dict[tuple[str, str | None], int] = {}
    for event, _, _ in moves:
        if event.type in ASIDES and not full:
            continue
        of_call = isinstance(event, e.ToolExecutionUpdate | e.ToolExecutionEnd)
        scope = (event.run_id, getattr(event, "call_id", None) if of_call else None)
        if isinstance(event, e.MessageUpdate | e.ToolExecutionUpdate):
            if (index := updating.setdefault(scope, len(firsts))) < len(firsts):
                counts[index] += 1
                continue
        elif isinstance(event, e.Closing):
            updating.pop(scope, None)
        if len(firsts) == MOST_ROWS:
            raise UsageError(
                f"a sequence diagram holds at most {MOST_ROWS} rows; "
                "draw fewer runs, or mark the trace on the state diagram"
            )
        firsts.append(event)
        counts.append(1)
    runs = list(dict.fromkeys(event.run_id for event in firsts))
    rows = []
    for event, count in zip(firsts, counts, strict=True):
        run = f"run {runs.index(event.run_id) + 1}: " if len(runs) > 1 else ""
        text = run + shown(_summary(event))
        route = ROUTES.get(event.type, ("agent", "agent"))
        rows.append(Row(*route, counted(text, count) if count > 1 else text))
    return tuple(rows)


def _summary(event: e.AgentEvent) -> str:
    words: list[str] = [event.type]
    if isinstance(event, e.Closing):
        words.append(event.status)
    match event:
        case e.AgentStart():
            words.append(event.entry)
        case e.TurnStart():
            words += [str(event.turn.number), event.turn.purpose]
        case e.MessageStart():
            words.append(event.model)
        case e.ToolExecutionStart() | e.ToolExecutionUpdate() | e.ToolExecutionEnd():
            words += [event.name, f"({event.call_id})"]
        case e.ToolSkipped():
            words += [event.reason, event.name, f"({event.call_id})"]
        case e.HistoryAppend():
            words.append(event.message.role)
        case e.Custom():
            words.append(event.name)
    return " ".join(filter(None, words))
