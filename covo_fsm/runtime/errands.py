"""Runs with no turns: a signal, `set_stage`, `forget` and `replace_history`."""

from collections.abc import Callable
from typing import Any, ClassVar

from attrs import frozen

from covo_fsm._support.callbacks import awaited
from covo_fsm.errors import IllegalTransition, SessionNotFound, UsageError
from covo_fsm.flows.graph import Graph
from covo_fsm.hooks.chain import Pair, run_guards
from covo_fsm.hooks.contexts import RunContext, SignalContext
from covo_fsm.machine.events import Entry
from covo_fsm.messages import ToolCall
from covo_fsm.rules.keys import key_of
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.governor import with_subagents
from covo_fsm.runtime.left_open import abandon, give_up_on
from covo_fsm.runtime.moves import Move
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.records import MemoryRecord, Record, StageRecord
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.tools import notes

SIGNAL_IDS = ""  # their name in the session's memory; no rule has it


@frozen
class ReplaceHistory:
    """See `Agent.replace_history`."""

    entry: ClassVar[Entry] = "replace_history"
    edit: Callable[[RunContext[Any]], Any]

    async def check(self, config: Config, session: Session) -> None:
        session.require_messages()

    async def do(self, run: Run, recorder: Recorder) -> None:
        with run.stop.interruptible():
            messages = await awaited(self.edit(run.context))
        if messages is not None:
            await recorder.replace(messages)


@frozen
class Signal:
    """See `Agent.signal`."""

    entry: ClassVar[Entry] = "signal"
    name: str
    data: Any
    id: str | None

    async def check(self, config: Config, session: Session) -> None:
        _graph(config)
        check_session_id(self.name, "a signal's name")
        if self.id is not None:
            check_session_id(self.id, "a signal_id")
        _require_exists(session)

    async def do(self, run: Run, recorder: Recorder) -> None:
        if self.id and key_of(self.id) in run.session.memory.get(SIGNAL_IDS, ()):
            return
        await _settle_what_a_crash_left(run, recorder)
        graph, move = _graph(run.config), _SignalMove(run, recorder, self)
        # The signal is judged where an awaited call leads if its outcome stays unknown.
        needs = ""
        for call in _awaited(run.session):
            if dest := graph.after_unknown(move.source, call.name):
                move.state = move.source = dest
                needs = f"the result of {call.name} first, without which the flow goes there"
                break
        leaving = graph.leaving[move.source]
        legal = [name for name, edges in leaving.items() if edges[0].kind == "signal"]
        if self.name not in legal:
            raise IllegalTransition(move.source, self.name, legal, needs)
        guards = graph.guards(move.source, self.name)
        with run.stop.interruptible():
            await run_guards([Pair("flow", tuple(guards), ())], move.context, [])
        run.stop.check()
        if not await graph.move(move, self.name):
            await move.store(None)


class _SignalMove(Move):
    def __init__(self, run: Run, recorder: Recorder, signal: Signal) -> None:
        super().__init__(run, SignalContext(run, signal.name, signal.data), signal.name, "signal")
        self._recorder = recorder
        self._id = signal.id

    async def store(self, dest: str | None) -> None:
        records: list[Record] = []
        if dest:  # only now, since a signal that is refused must cost no call its result
            await _settle_what_would_move(self.run, self._recorder)
            records.append(StageRecord(dest, "final"))
        if self._id:
            records.append(MemoryRecord({SIGNAL_IDS: {key_of(self._id): 1}}))
        # With no move, the model would take for a fact what no edge has accepted.
        await self._recorder.tell(notes.of_signal(self.trigger) if dest else None, lambda: records)


@frozen
class SetStage:
    """See `Agent.set_stage`."""

    entry: ClassVar[Entry] = "set_stage"
    stage: str

    async def check(self, config: Config, session: Session) -> None:
        graph = _graph(config)
        if not isinstance(self.stage, str) or self.stage not in graph.stages:
            raise UsageError(f"there is no stage {self.stage!r:.60}. {graph.listed}")

    async def do(self, run: Run, recorder: Recorder) -> None:
        await _settle_what_would_move(run, recorder)
        move = Move(run, run.context, "set_stage", "set_stage")
        await recorder.save(news=lambda: [StageRecord(self.stage, "final")])
        move.state = self.stage
        await move.announce(None)


@frozen
class Forget:
    """See `Agent.forget`."""

    entry: ClassVar[Entry] = "forget"
    name: str

    async def check(self, config: Config, session: Session) -> None:
        books = [config.rules, *(each.config.rules for each in with_subagents(config.tools.agents))]
        names = {rule.name for rules in books for rule in rules} | set(session.memory)
        names.discard(SIGNAL_IDS)
        if not isinstance(self.name, str) or self.name not in names:
            listed = "; ".join(sorted(names)) or "none"
            raise UsageError(f"there is no rule {self.name!r:.100}. The rules: {listed:.2000}")
        _require_exists(session)

    async def do(self, run: Run, recorder: Recorder) -> None:
        await _settle_what_a_crash_left(run, recorder)
        # A sub-agent's rule has that agent's name before its own.
        names = [each for each in run.session.memory if self.name in (each, each.partition("/")[2])]
        await recorder.save(news=lambda: [MemoryRecord(dict.fromkeys(names))])


def _graph(config: Config) -> Graph:
    if config.flow is None:
        raise UsageError("this agent has no flow: pass flow=")
    return config.flow.graph


def _require_exists(session: Session) -> None:
    if not session.history.messages and session.stage is None:
        raise SessionNotFound(f"there is no session {session.id!r}")


async def _settle_what_a_crash_left(run: Run, recorder: Recorder) -> None:
    """Calls that wait for the application stay, and so do those behind them."""
    session = run.session
    is_paused = any(map(session.pending_in, session.calls.values()))
    for record in list(session.calls.values()):
        if record.may_have_run or not is_paused:
            await abandon(run, recorder, record.id)
    run.stop.check()


def _awaited(session: Session) -> list[ToolCall]:
    deferred = (id for id, record in session.calls.items() if record.state == "deferred")
    jobs = (job.call for job in session.jobs.values() if not job.is_settled)
    return [*map(session.history.open_calls.__getitem__, deferred), *jobs]


async def _settle_what_would_move(run: Run, recorder: Recorder) -> None:
    """The stage is about to change, so a call that might yet take an edge from it is unknown."""
    session, leaving = run.session, _graph(run.config).leaving.get(run.session.stage or "", {})
    for record in list(session.calls.values()):
        if record.state == "deferred" and session.history.open_calls[record.id].name in leaving:
            await abandon(run, recorder, record.id)
    await _settle_what_a_crash_left(run, recorder)
    for job in list(session.jobs.values()):
        if not job.is_settled and job.call.name in leaving:
            await give_up_on(run, recorder, job)
    run.stop.check()
