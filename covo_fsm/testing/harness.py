"""Plays steps on a real agent, and checks the laws after each."""

import asyncio
import os
import subprocess
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from covo_fsm import errors
from covo_fsm.agent import Agent
from covo_fsm.machine.events import AgentEvent, ToolSkipped
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.testing import session_laws
from covo_fsm.testing.caller import call_agent
from covo_fsm.testing.choosing import SubAgents, first_choice, joined
from covo_fsm.testing.crashing import Crashed, CrashingStore
from covo_fsm.testing.faults import PLAYING, Injected, Playing
from covo_fsm.testing.gauges import Gauges, left_in
from covo_fsm.testing.going_back import branch, rewinds_exactly
from covo_fsm.testing.insides import Overwrites, walk
from covo_fsm.testing.kit_tools import kit_tools
from covo_fsm.testing.laws import Law, Violation, is_deliberate, unexpected
from covo_fsm.testing.leftovers import (
    check_processes,
    check_threads,
    check_timers,
    no_files_left,
    noting_processes,
)
from covo_fsm.testing.listening import listening, noting_stops
from covo_fsm.testing.model import KIT_TOOLS, SESSIONLESS, Model, Unplayable
from covo_fsm.testing.outcome_laws import OUTCOME_LAWS, check_results_arrived
from covo_fsm.testing.own_options import options_stay_in_their_run, own_options
from covo_fsm.testing.probes import Probes
from covo_fsm.testing.run_laws import RUN_LAWS
from covo_fsm.testing.runner import (
    MOMENT,
    OPENING,
    TIMEOUT,
    WIND_DOWN,
    check_tasks,
    engine_tasks,
    running_loop,
    spin,
    stuck,
    within,
)
from covo_fsm.testing.scenario import Step
from covo_fsm.testing.seen import COUNT, Seen, SessionLog
from covo_fsm.testing.stand_ins import misses_data, needs_real_results
from covo_fsm.testing.switches import forbid_model_requests
from covo_fsm.testing.watchdog import Interrupted

# What a scenario, or a component that does its job, may end a run with.
EXPECTED = (
    Injected,
    Crashed,
    errors.Deny,
    errors.RunCancelled,
    errors.MaxTurnsExceeded,
    errors.ProviderError,
)
LAWS = (
    *RUN_LAWS,
    *session_laws.SESSION_LAWS,
    *OUTCOME_LAWS,
    options_stay_in_their_run,
    rewinds_exactly,
)


class Harness:
    """An agent with the kit's probes around its parts.

    It takes the options of the checks, and two that choose between the engine's paths.

    Args:
        make_options: Gives `Agent`'s keyword arguments, with new parts for each restart.
        holds_updates: Whether the kit's hooks keep a reply back until it is accepted.
        wraps_tools: Whether the kit has middleware. Without, it sees only its own tools run.

    Attributes:
        known_gauges: The levels that must be back in the end. With `None`, it learns which.
        at_last: The levels just before it closed, with those of the latest session's state.
        own_tools: The names of the user's tools.
    """

    agent: Agent[Any, Any]

    def __init__(
        self,
        make_options: Callable[[], Mapping[str, Any]],
        *,
        deps: Any = None,
        run_tools: bool = True,
        arguments: Mapping[str, Mapping[str, Any]] | None = None,
        timeout: float = TIMEOUT,
        holds_updates: bool = False,
        wraps_tools: bool = True,
    ) -> None:
        self.seen: list[Seen] = []
        self.timeout = timeout
        self.known_gauges: set[str] | None = set()
        self.gauges = Gauges({}, deps)
        self.at_last: Counter[str] = Counter()
        self.own_tools: list[str] = []
        self.probes = Probes(run_tools, holds_updates, wraps_tools, list(arguments or ()))
        self._make_options = make_options
        self._model = Model(arguments or {})
        self._deps = deps
        self._store: CrashingStore | None = None
        self._sessions: dict[str, SessionLog] = {}  # by name
        self._has_jumped = False  # to a stage, past the steps that would have led there
        self._stops: list[BaseException] = []  # what `context.stop` was given
        self._is_open = False
        self._subagents = SubAgents(self._model)
        self._processes: list[subprocess.Popen[Any]] = []

    async def open(self) -> None:
        """Make the agent and open it. Tasks that an `init` starts may live until it closes."""
        threads = set(threading.enumerate())
        self._options = options = self._make_options()
        store = options.get("store")
        self._store = self._store or CrashingStore(
            MemoryStore() if store is None else store, _writing
        )
        self.is_alone = options.keys() <= {"store"}
        changes = self.probes.around(options)
        changes |= {"store": self._store, "tools": self._tools(upgraded=False)}
        if not self.is_alone:
            changes["hooks"].insert(0, self._subagents)
        try:
            self.agent = Agent(self._model, **{**options, **changes})
        except errors.UsageError as error:
            raise unexpected(error) from error
        flow = self.agent.config.flow
        if flow and any(stage.models for stage in flow.stages.values()):
            self.agent.forced_model = self._model
        # Only an extension is told when to let go of what it holds.
        self._can_dispose = bool(options.get("extensions"))
        self._threads = threads if self._can_dispose else set(threading.enumerate())

        async def opening() -> None:
            OPENING.set(True)
            self._subagents.take(self.agent.tools.agents)
            try:
                await self.agent.__aenter__()
            except BaseException:
                await self._subagents.give_back()
                raise

        with ExitStack() as files:
            files.enter_context(forbid_model_requests())
            if self._can_dispose:
                files.enter_context(noting_processes(self._processes))
            if options.keys() == {"extensions"}:
                files.enter_context(no_files_left())
            running_loop().watchdog.patience = self.timeout
            await within(self.timeout, opening(), "opening the agent", hurrying=True)
            self._files, self._is_open = files.pop_all(), True
        tools = [*await first_choice(self.agent, self._deps), *self.agent.tools]
        self._known_tools = {tool.name: tool for tool in tools}
        self.own_tools = [name for name in self._known_tools if name not in KIT_TOOLS]
        self._run_ids: list[str] = []
        self.gauges = Gauges(options, self._deps)
        self._classes = {type(thing) for _, thing in walk(self.gauges.parts)}

    def _tools(self, upgraded: bool) -> Any:
        return joined(self._options.get("tools", ()), kit_tools(upgraded))

    async def close(self, last_prompts: bool = True) -> None:
        """Check that no session is ruined. Close the agent, and check that nothing is left."""
        try:
            for name in self._sessions if last_prompts else ():
                await self._require_answer(name)
            if last_prompts and not any(seen.has_lost_writes for seen in self.seen):
                await self._require_gauges_back()
                self.gauges.require_runs_forgotten(self._run_ids)
        except Violation:
            with suppress(Violation):
                await self.close(last_prompts=False)
            raise
        self.at_last = self.gauges.read(self.seen[-1].state if self.seen else None)
        await self._shut(list(self._sessions.values()))

    async def _shut(self, finished: Sequence[SessionLog] = ()) -> None:
        async def closing() -> None:
            try:
                for session in finished:
                    PLAYING.pop(session.id, None)
                    await self.agent.delete_session(session.id)
            finally:
                try:
                    await self.agent.aclose()
                finally:
                    await self._subagents.give_back()

        self._is_open, was_open = False, self._is_open
        with self._files:
            await within(self.timeout, closing(), "closing the agent", hurrying=True)
            if was_open:
                await check_tasks("after the agent has closed")
                check_timers()
                check_processes(self._processes)
                check_threads(self._threads, may_keep_pool=not self._can_dispose)
        for error in running_loop().unhandled:
            self._require_expected(error)

    async def _require_answer(self, name: str) -> None:
        await self.play([Step(session=name, stream=False)])
        seen = self.seen[-1]
        if seen.result and seen.result.status == "completed":
            session_laws.check_steering_arrived(seen.session)
            check_results_arrived(seen.session)
            return
        how = f"after these steps, an ordinary prompt fails: {errors.describe(seen.error)}"
        if isinstance(seen.error, errors.Deny | errors.RunCancelled) and not seen.is_alone:
            for path in left_in(seen.state, self.known_gauges or set()):
                raise Law.NO_RUIN.broken(f"{how}; {path} is put back only when all goes well")
        elif not (seen.error and self._is_excused(seen.error)):
            raise Law.NO_RUIN.broken(how)

    async def _require_gauges_back(self) -> None:
        """Work in the background gets the time to put them back."""
        loop = running_loop()
        deadline = loop.time() + WIND_DOWN
        while self.known_gauges and (leak := self.gauges.leak(self.known_gauges)):
            if loop.time() > deadline or not self._can_dispose:
                raise leak
            loop.end_next_sleep()
            await asyncio.sleep(MOMENT)

    async def play(self, steps: Sequence[Step]) -> None:
        """Run steps of different sessions at the same time."""
        if any(step.restart for step in steps):
            await self._shut()
            await self.open()
        found: list[BaseException] = []
        with (
            listening(found.append, is_strict=not self.is_alone),
            noting_stops(self._stops),
            Overwrites(found.append).watching(self._classes),
        ):
            tasks = [asyncio.create_task(self._play(step, len(steps) > 1)) for step in steps]
            waiting, progress = set(tasks), -1
            while waiting and progress < (progress := self.probes.calls):
                _, waiting = await asyncio.wait(waiting, timeout=self.timeout)
        failures = [error for task in tasks if task.done() and (error := task.exception())]
        for error in [*failures, *found]:
            self._require_expected(error)
        if waiting:
            raise stuck("a run", self.timeout)
        if not (self._can_dispose or self._subagents.to_dispose):
            await check_tasks("after its run has ended", running_loop().background)

    def _require_expected(self, error: BaseException) -> None:
        if isinstance(error, Violation | Unplayable):
            raise error
        if not isinstance(error, EXPECTED) and not self._is_excused(error):
            raise unexpected(error)

    def _is_excused(self, error: BaseException) -> bool:
        """Whether it is meant, or lacks data because the kit has skipped a tool or a stage."""
        refuses_input = self._model.has_sent_odd_arguments and error in self.probes.of_tools
        if error in self._stops or (refuses_input and is_deliberate(error)):
            return True
        is_starved = self.probes.has_stood_in and needs_real_results(error, self.agent.config.flow)
        return misses_data(error) and (self._has_jumped or is_starved)

    def _agent_for(self, step: Step) -> Agent[Any, Any]:
        changes: dict[str, Any] = {"max_parallel_tools": step.parallel} if step.parallel else {}
        if step.upgraded:
            changes["tools"] = self._tools(upgraded=True)
        return self.agent.evolve(**changes) if changes else self.agent

    async def _play(self, step: Step, overlaps: bool) -> None:
        agent = self._agent_for(step)
        if step.session is None:  # no law is checked, since none can be seen
            await agent.run(SESSIONLESS, deps=self._deps)
            return
        new_id = f"kit-{os.urandom(6).hex()}"
        session = self._sessions.setdefault(step.session, SessionLog(new_id, marker=new_id))
        if step.action in ("fork", "copy"):
            PLAYING.pop(session.id, None)
            await branch(agent, session, step)
        if step.stage and agent.config.flow:
            self._has_jumped = True
            PLAYING.pop(session.id, None)
            with suppress(errors.Deny):
                await agent.set_stage(session.id, step.stage, deps=self._deps)
        is_transformed = any(hasattr(each, "transform_context") for each in agent.extensions)
        view = await agent.session(session.id)
        tools = self._known_tools | {tool.name: tool for tool in agent.tools}
        seen = Seen(step, session, agent, self.is_alone, is_transformed, view, tools)
        self.seen.append(seen)
        if step.restart and seen.before:  # as a page that is loaded again asks for them
            seen.snapshots += await agent.snapshots(session.id, deps=self._deps)
        await self._run(seen)
        if not overlaps and engine_tasks():
            seen.found.append(Law.NOTHING_LEFT_BEHIND.broken("a task of the run has outlived it"))
        view = await agent.session(session.id)
        seen.stored, seen.pending, seen.state = view.messages, view.pending, view.state
        seen.spent = view.spent
        self._run_ids += [event.run_id for event in seen.events[:1]]
        session.offered += session_laws.offered(seen)
        session.may_lack_steering |= seen.has_lost_writes
        if self.known_gauges is None and not seen.pending:
            self.gauges.settle(seen.state, seen.went_well)
        self._judge(seen)

    async def _run(self, seen: Seen) -> None:
        assert self._store is not None
        note = self.gauges.note if self.known_gauges is None else None
        playing = PLAYING[seen.session.id] = Playing(seen, self._store.crashed.add, note)

        def hear(number: int, event: AgentEvent) -> None:
            if event.session_id == seen.session.id:
                (seen.events, *seen.copies)[number].append(event)
                if number == 1:
                    playing.reach("event", str(event.type), event)

        with ExitStack() as subscriptions:
            for number in range(3):
                subscriptions.callback(seen.agent.subscribe(partial(hear, number)))
            subscriptions.enter_context(running_loop().at_each_turn(playing.wait))
            options = own_options(seen, self._tools(seen.step.upgraded)) | {"deps": self._deps}
            playing.caller = asyncio.create_task(call_agent(playing, options))
            try:
                seen.result = await playing.caller
            except (Exception, asyncio.CancelledError, Interrupted) as error:
                seen.error = error

    def _judge(self, seen: Seen) -> None:
        for violation in seen.found:
            raise violation
        error = seen.error
        if isinstance(error, errors.InvalidHistory):
            raise Law.HISTORY.broken(str(error))
        if isinstance(error, errors.SessionBusy):
            raise Law.NOTHING_LEFT_BEHIND.broken("a session is still held after its run")
        if isinstance(error, Exception):
            self._require_expected(error)
        for law in LAWS:
            law(seen)
        others = {name: each for name, each in self._sessions.items() if each is not seen.session}
        session_laws.check_apart(seen, others)
        if self.probes.run_tools and list(seen.step.replies) == ["all"]:
            _require_valid_arguments(seen)


@asynccontextmanager
async def _writing(session_id: str) -> AsyncIterator[None]:
    if (playing := PLAYING.get(session_id)) is None:
        await spin(2)  # so that a fork can be cancelled here
        yield
        return
    seen, count = playing.seen, playing.context.state.get(COUNT)
    playing.reach("store")
    await playing.linger()
    yield
    await playing.linger()
    seen.counts[len(seen.events)], seen.session.stored_count = seen.session.stored_count, count


def _require_valid_arguments(seen: Seen) -> None:
    """A tool that never runs would pass whatever it did."""
    for event in seen.of_type(ToolSkipped):
        if event.reason == "invalid" and event.detail.startswith("Invalid arguments"):
            raise Unplayable(
                f"the kit cannot call {event.name}: pass arguments={{{event.name!r}: {{...}}}}. "
                f"{event.detail}"
            )
