"""Plays steps on a real agent, and checks the laws after each."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

from covo_fsm import errors
from covo_fsm._support.log import log
from covo_fsm.agent import Agent
from covo_fsm.machine.events import AgentEvent, ToolSkipped
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.testing import session_laws
from covo_fsm.testing.caller import call_agent
from covo_fsm.testing.crashing import Crashed, CrashingStore
from covo_fsm.testing.faults import PLAYING, Injected, Playing
from covo_fsm.testing.kit_tools import kit_tools
from covo_fsm.testing.laws import Law, Violation, unexpected
from covo_fsm.testing.model import Model
from covo_fsm.testing.probes import Probes
from covo_fsm.testing.report import Report
from covo_fsm.testing.run_laws import RUN_LAWS
from covo_fsm.testing.runner import (
    OPENING,
    TIMEOUT,
    check_tasks,
    engine_tasks,
    running_loop,
    stuck,
    within,
)
from covo_fsm.testing.scenario import Step
from covo_fsm.testing.seen import Seen, SessionLog

# What a scenario, or a component that does its job, may end a run with.
EXPECTED = (
    Injected,
    Crashed,
    errors.Deny,
    errors.RunCancelled,
    errors.MaxTurnsExceeded,
    errors.ProviderError,
)


class Unplayable(errors.UsageError):
    """The kit needs more from its user. No component is to blame."""


class _LoggedErrors(logging.Filter):
    """The engine logs what it cannot raise. Here that is a finding, and not output."""

    def __init__(self) -> None:
        self.errors: list[BaseException] = []

    def filter(self, record: logging.LogRecord) -> bool:
        if record.exc_info and (error := record.exc_info[1]) and not isinstance(error, EXPECTED):
            self.errors.append(error)
        return False


class Harness:
    """An agent made from `Agent`'s keyword arguments, with the kit's probes around its parts.

    It takes the options of the checks, and two that choose between the engine's paths.

    Args:
        holds_updates: Whether the kit's hooks keep a reply back until it is accepted.
        wraps_tools: Whether the kit has middleware. Without, it sees only its own tools run.
    """

    def __init__(
        self,
        options: Mapping[str, Any],
        *,
        deps: Any = None,
        run_tools: bool = True,
        arguments: Mapping[str, Mapping[str, Any]] | None = None,
        timeout: float = TIMEOUT,
        holds_updates: bool = False,
        wraps_tools: bool = True,
        report: Report | None = None,
    ) -> None:
        store = options.get("store")
        self._store = CrashingStore(MemoryStore() if store is None else store, _writing)
        self._probes = Probes(run_tools, holds_updates, wraps_tools)
        self._own_tools = list(options.get("tools", ()))
        changes = {"store": self._store, "tools": [*self._own_tools, *kit_tools(False)]}
        self.agent: Agent[Any, Any] = Agent(
            Model(arguments or {}), **{**options, **self._probes.around(options), **changes}
        )
        self.seen: list[Seen] = []
        self.timeout = timeout
        self._report = report or Report()
        self._is_alone = options.keys() <= {"store"}
        self._deps = deps
        self._prefix = f"kit-{os.urandom(6).hex()}-"
        self._sessions: dict[str, SessionLog] = {}  # by name
        self._logged = _LoggedErrors()

    async def open(self) -> None:
        """Open the agent. Tasks that an `init` starts, and theirs, may live until it closes."""

        async def opening() -> None:
            OPENING.set(True)
            await self.agent.__aenter__()

        await within(self.timeout, opening(), "opening the agent")

    async def close(self, last_prompts: bool = True) -> None:
        """Check that no session is ruined. Close the agent, and check that nothing is left."""
        try:
            for name in self._sessions if last_prompts else ():
                await self._require_answer(name)
        except Violation:
            with suppress(Violation):
                await self.close(last_prompts=False)
            raise

        async def closing() -> None:
            try:
                for session in self._sessions.values():
                    PLAYING.pop(session.id, None)
                    await self.agent.delete_session(session.id)
            finally:
                await self.agent.aclose()

        await within(self.timeout, closing(), "closing the agent")
        await check_tasks("after the agent has closed")
        for error in running_loop().unhandled:
            raise unexpected(error)

    async def _require_answer(self, name: str) -> None:
        await self.play([Step(session=name, stream=False)])
        seen = self.seen[-1]
        if seen.result and seen.result.status == "completed":
            session_laws.check_steering_arrived(seen.session)
        elif seen.is_alone or not isinstance(seen.error, errors.Deny | errors.RunCancelled):
            why = errors.describe(seen.error) or "the run paused"
            raise Law.NO_RUIN.broken(f"after these steps, an ordinary prompt fails: {why}")

    async def play(self, steps: Sequence[Step]) -> None:
        """Run steps of different sessions at the same time."""
        log.filters.insert(0, self._logged)  # before the one that masks
        try:
            tasks = [asyncio.create_task(self._play(step, len(steps) > 1)) for step in steps]
            _, waiting = await asyncio.wait(tasks, timeout=self.timeout)
        finally:
            log.removeFilter(self._logged)
        failures = [error for task in tasks if task.done() and (error := task.exception())]
        for error in [*failures, *self._logged.errors]:
            raise error if isinstance(error, Violation | Unplayable) else unexpected(error)
        if waiting:
            raise stuck("a run", self.timeout)
        await check_tasks("after its run has ended", running_loop().background)

    def _agent_for(self, step: Step) -> Agent[Any, Any]:
        changes: dict[str, Any] = {"max_parallel_tools": step.parallel} if step.parallel else {}
        if step.upgraded:
            changes["tools"] = [*self._own_tools, *kit_tools(True)]
        return self.agent.evolve(**changes) if changes else self.agent

    async def _play(self, step: Step, overlaps: bool) -> None:
        session = self._sessions.setdefault(step.session, SessionLog(self._prefix + step.session))
        agent = self._agent_for(step)
        is_transformed = any(hasattr(each, "transform_context") for each in agent.extensions)
        view = await agent.session(session.id)
        seen = Seen(
            step, session, agent, self._is_alone, is_transformed, view.messages, view.pending
        )
        self.seen.append(seen)
        playing = PLAYING[session.id] = Playing(seen, self._store.crashed.add)

        def hear(number: int, event: AgentEvent) -> None:
            if event.session_id == session.id:
                (seen.events, *seen.copies)[number].append(event)
                if number == 1:
                    playing.reach("event")

        with ExitStack() as subscriptions:
            for number in range(3):
                subscriptions.callback(agent.subscribe(partial(hear, number)))
            playing.caller = asyncio.create_task(call_agent(playing, self._deps))
            try:
                seen.result = await playing.caller
            except (Exception, asyncio.CancelledError) as error:
                seen.error = error
        if not overlaps and engine_tasks():
            seen.found.append(Law.NOTHING_LEFT_BEHIND.broken("a task of the run has outlived it"))
        view = await agent.session(session.id)
        seen.stored, seen.pending = view.messages, view.pending
        session.offered += session_laws.offered(seen)
        session.has_lost_writes |= seen.has_lost_writes
        self._report.count(seen.events)
        self._report.hooks.update(c.phase for c in seen.hook_calls if c.probe == "inner")
        self._report.faults.update(fault.kind for fault in step.faults)
        self._judge(seen)

    def _judge(self, seen: Seen) -> None:
        for violation in seen.found:
            raise violation
        error = seen.error
        if isinstance(error, errors.InvalidHistory):
            raise Law.HISTORY.broken(str(error))
        if isinstance(error, errors.SessionBusy):
            raise Law.NOTHING_LEFT_BEHIND.broken("a session is still held after its run")
        if isinstance(error, Exception) and not isinstance(error, EXPECTED):
            raise unexpected(error)
        for law in (*RUN_LAWS, *session_laws.SESSION_LAWS):
            law(seen)
        others = {name: each for name, each in self._sessions.items() if each is not seen.session}
        session_laws.check_apart(seen, others)
        if self._probes.run_tools and "all" in seen.step.replies:
            _require_valid_arguments(seen)


@asynccontextmanager
async def _writing(session_id: str) -> AsyncIterator[None]:
    if playing := PLAYING.get(session_id):
        playing.reach("store")
        await playing.linger()
    yield
    if playing:
        await playing.linger()


def _require_valid_arguments(seen: Seen) -> None:
    """A tool that never runs would pass whatever it did."""
    for event in seen.of_type(ToolSkipped):
        if event.reason == "invalid":
            raise Unplayable(
                f"the kit cannot call {event.name}: pass arguments={{{event.name!r}: {{...}}}}. "
                f"{event.detail}"
            )
