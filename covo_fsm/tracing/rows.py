"""One run's rows in `runs`, `model_calls` and `tool_calls`, worked out from its events."""

from covo_fsm import EventType, Usage
from covo_fsm._support.json import well_formed
from covo_fsm.tracing.external_calls import LLM_CALL, TOOL_CALL, usage_in
from covo_fsm.tracing.notes import Data
from covo_fsm.tracing.tables import UNFINISHED, Row

PROMPT_START = 200
# The two tables of calls begin alike.
STATUS, ERROR, STARTED, DURATION, FIRST_TOKEN, TOKENS = 4, 5, 6, 7, 9, 10


def _text(value: object) -> str | None:
    return None if value is None else well_formed(str(value))


class Rows:
    """`model_calls` and `tool_calls` hold the rows that the latest events have made or changed."""

    def __init__(self, run_id: str, start: Data, session_id: str | None, owner: str | None) -> None:
        """`session_id` is for a run that has none of its own."""
        self.run_id = well_formed(run_id)
        self.owner = owner
        self._session_id = session_id
        self.model_calls: list[Row] = []
        self.tool_calls: list[Row] = []
        self._start = self._last = start
        self._prompt: str | None = None
        self._turn = self._input = self._output = 0
        self._attempt: Row | None = None
        self._running: dict[str, Row] = {}

    @property
    def ended(self) -> bool:
        """Whether the run's last event has come."""
        return bool(self._last["type"] == "agent_end")

    @property
    def run(self) -> Row:
        """The run's own row."""
        start, last = self._start, self._last
        return [
            self.run_id,
            _text(self._session_id if last["session_id"] is None else last["session_id"]),
            _text(start["parent_run_id"] or start.get("within")),
            *map(_text, (start["entry"], self._prompt)),
            *((last["status"], _text(last["error"])) if self.ended else (UNFINISHED, None)),
            start["timestamp"],
            last["timestamp"] - start["timestamp"],
            self._turn,
            self._input,
            self._output,
            None,  # the history of version 1
            self.owner,
        ]

    def add(self, events: list[Data]) -> None:
        """Take the run's next events."""
        self.model_calls = [self._attempt] if self._attempt else []
        self.tool_calls = list(self._running.values())
        for event in events:
            if note := _NOTES.get(event["type"]):
                note(self, event)
        self._last = events[-1]

    def _row(self, event: Data, name: object) -> Row:
        place = self.run_id, event["seq"], self._turn
        return [*place, _text(name), UNFINISHED, None, event["timestamp"], None]

    def _end(self, row: Row, event: Data) -> None:
        row[STATUS], row[ERROR] = event["status"], _text(event["error"])
        row[DURATION] = event["timestamp"] - row[STARTED]

    def _count(self, row: Row, usage: Usage) -> None:
        self._input += usage.input_tokens
        self._output += usage.output_tokens
        row[TOKENS:] = (
            usage.input_tokens,
            usage.output_tokens,
            usage.cached_tokens,
            usage.cache_write_tokens,
            usage.reasoning_tokens,
        )

    def _turn_start(self, event: Data) -> None:
        if not event["turn"].purpose:
            self._turn += 1

    def _message_start(self, event: Data) -> None:
        self._attempt = [*self._row(event, event["model"]), event["attempt"], None, 0, 0, 0, 0, 0]
        self.model_calls.append(self._attempt)

    def _message_update(self, event: Data) -> None:
        if self._attempt and self._attempt[FIRST_TOKEN] is None:
            self._attempt[FIRST_TOKEN] = event["timestamp"] - self._attempt[STARTED]

    def _message_end(self, event: Data) -> None:
        assert self._attempt is not None
        self._end(self._attempt, event)
        self._count(self._attempt, event["usage"])
        self._attempt = None

    def _tool_execution_start(self, event: Data) -> None:
        row = [*self._row(event, event["name"]), _text(event["call_id"])]
        self._running[event["call_id"]] = row
        self.tool_calls.append(row)

    def _tool_execution_end(self, event: Data) -> None:
        self._end(self._running.pop(event["call_id"]), event)

    def _tool_skipped(self, event: Data) -> None:
        self._tool_execution_start(event)
        row = self._running.pop(event["call_id"])
        row[STATUS], row[ERROR] = event["reason"], _text(event["detail"])

    def _history_append(self, event: Data) -> None:
        if self._prompt is None and "content" in event.get("message", ()):
            content = event["message"]["content"]
            parts = content if isinstance(content, list) else [content]
            self._prompt = " ".join(p for p in parts if isinstance(p, str))[:PROMPT_START]

    def _custom(self, event: Data) -> None:
        data = event["data"]
        if event["name"] not in (LLM_CALL, TOOL_CALL) or not isinstance(data, dict):
            return
        row = self._row(event, data.get("name"))
        row[ERROR] = _text(data.get("error"))
        row[STATUS] = "completed" if row[ERROR] is None else "failed"
        if isinstance(duration := data.get("duration"), int | float):
            row[STARTED], row[DURATION] = row[STARTED] - duration, duration
        if event["name"] == LLM_CALL:
            row += (None, None)
            self._count(row, usage_in(data))
            self.model_calls.append(row)
        else:
            self.tool_calls.append([*row, None])

    def _agent_end(self, event: Data) -> None:
        # The run's total also has what was counted with `add_usage`.
        self._input = max(self._input, event["usage"].input_tokens)
        self._output = max(self._output, event["usage"].output_tokens)


_NOTES = {kind.value: note for kind in EventType if (note := getattr(Rows, f"_{kind.value}", None))}
