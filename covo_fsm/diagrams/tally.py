"""Whose run each event of a trace belongs to, and what the runs did in their flows."""

from collections import Counter
from collections.abc import Iterable

from covo_fsm.machine import events as e

TOP = ""  # the agent that no other in the trace has called
UNNAMED = "sub-agent"


class Callers:
    """Names each run after the tool that started it. An event names only the parent's run."""

    def __init__(self) -> None:
        self.names: dict[str, str] = {}
        self.parents: dict[str, str] = {}
        self._running: dict[str, dict[str, e.ToolExecutionStart]] = {}

    def see(self, event: e.AgentEvent) -> None:
        """Take in the trace's next event."""
        run = event.run_id
        match event:
            case e.AgentStart(parent_run_id=str(parent)) if parent in self.names:
                self.parents[run] = parent
                self.names[run] = self._only_name(self._calls_above(run))
            case e.AgentStart():
                self.names[run] = TOP
            case e.HistoryAppend() if self.names[run] == UNNAMED and event.message.role == "user":
                prompt, calls = event.message.text, self._calls_above(run)
                asked = (call for call in calls if call.arguments.get("prompt") == prompt)
                self.names[run] = self._only_name(asked)
            case e.ToolExecutionStart():
                self._running.setdefault(run, {})[event.call_id] = event
            case e.ToolExecutionEnd():
                del self._running[run][event.call_id]

    def _calls_above(self, run: str) -> Iterable[e.ToolExecutionStart]:
        return self._running.get(self.parents.get(run, ""), {}).values()

    @staticmethod
    def _only_name(calls: Iterable[e.ToolExecutionStart]) -> str:
        names = {call.name for call in calls}
        return names.pop() if len(names) == 1 else UNNAMED


class Tally:
    """The counts of a trace. Each key begins with an agent's name, as `Callers` gives it.

    Attributes:
        moves: By source, trigger, destination and cause.
        refusals: Denied calls, by stage and tool.
        details: Denied calls of all agents, by what the model was told.
        visited: The stages that a run was in.
    """

    def __init__(self, events: Iterable[e.AgentEvent]) -> None:
        self.moves: Counter[tuple[str, str, str, str, str]] = Counter()
        self.refusals: dict[tuple[str, str | None], Counter[str]] = {}
        self.details: Counter[str] = Counter()
        self.visited: set[tuple[str, str | None]] = set()
        callers = Callers()
        stages: dict[str, str | None] = {}
        for event in events:
            callers.see(event)
            run, agent = event.run_id, callers.names[event.run_id]
            match event:
                case e.AgentStart():
                    stages[run] = event.stage
                case e.StageChange():
                    self.moves[agent, event.source, event.trigger, event.dest, event.cause] += 1
                    stages[run] = event.dest
                case e.ToolSkipped(reason="denied"):
                    self.refusals.setdefault((agent, stages[run]), Counter())[event.name] += 1
                    self.details[event.detail] += 1
            self.visited.add((agent, stages[run]))
