"""Plays steps on a real agent, and checks the laws after each."""

import asyncio
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from covo_fsm import errors
from covo_fsm._support.log import log
from covo_fsm.agent import Agent
from covo_fsm.hooks.contexts import RunContext, current_run
from covo_fsm.machine.events import AgentEnd, AgentEvent, ToolSkipped
from covo_fsm.messages import Message, UserMessage
from covo_fsm.result import Approve, Decision, Reject
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.testing import laws
from covo_fsm.testing.crashing import Crashed, CrashingStore
from covo_fsm.testing.laws import Seen, Violation, broken, marker, unexpected
from covo_fsm.testing.probes import Injected, Playing, Probes
from covo_fsm.testing.runner import OPENING, TIMEOUT, check_tasks, running_loop, stuck, within
from covo_fsm.testing.scenario import Step
from covo_fsm.testing.scripted import ScriptedProvider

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
    """An agent made from `Agent`'s keyword arguments, with the kit's probes around its parts."""

    def __init__(
        self,
        options: Mapping[str, Any],
        *,
        deps: Any = None,
        run_tools: bool = True,
        arguments: Mapping[str, Mapping[str, Any]] | None = None,
        timeout: float = TIMEOUT,
    ) -> None:
        self.probes = probes = Probes(run_tools, arguments or {})
        store = options.get("store")
        self.store = CrashingStore(MemoryStore() if store is None else store)
        around = {
            "store": self.store,
            "hooks": [probes.outer, *options.get("hooks", ())],
            "middleware": [probes.outer_middleware, *options.get("middleware", ())],
            "extensions": [*options.get("extensions", ()), probes],
        }
        self.agent: Agent[Any, Any] = Agent(ScriptedProvider(probes.reply), **{**options, **around})
        self.seen: list[Seen] = []
        self.points = 0, 0  # the events and hook calls of the latest run
        self._deps = deps
        self.timeout = timeout
        self._prefix = f"kit-{os.urandom(6).hex()}-"
        self._sessions: dict[str, str] = {}  # ids by name
        self._steered: dict[str, list[str]] = {}
        self._logged = _LoggedErrors()

    async def open(self) -> None:
        """Open the agent. Tasks that an `init` starts, and theirs, may live until it closes."""

        async def opening() -> None:
            OPENING.set(True)
            await self.agent.__aenter__()

        await within(self.timeout, opening(), "opening the agent")

    async def close(self) -> None:
        """Close the agent, and check that nothing of it is left."""

        async def closing() -> None:
            try:
                for session_id in self._sessions.values():
                    await self.agent.delete_session(session_id)
            finally:
                await self.agent.aclose()

        await within(self.timeout, closing(), "closing the agent")
        await check_tasks("after the agent has closed")
        for error in running_loop().unhandled:
            raise unexpected(error)

    async def play(self, steps: Sequence[Step]) -> None:
        """Run steps of different sessions at the same time."""
        log.filters.insert(0, self._logged)  # before the one that masks
        try:
            tasks = [asyncio.create_task(self._play(step)) for step in steps]
            _, waiting = await asyncio.wait(tasks, timeout=self.timeout)
        finally:
            log.removeFilter(self._logged)
        failures = [error for task in tasks if task.done() and (error := task.exception())]
        for error in [*failures, *self._logged.errors]:
            raise error if isinstance(error, Violation | Unplayable) else unexpected(error)
        if waiting:
            raise stuck("a run", self.timeout)
        await check_tasks("after its run has ended", running_loop().background)

    async def _play(self, step: Step) -> None:
        session_id = self._sessions[step.session] = self._prefix + step.session
        seen = Seen(await self.agent.history(session_id))
        playing = Playing(step, marker(session_id), seen, list(step.replies))
        self.probes.playing[session_id] = playing
        leave = asyncio.Event()
        caller = asyncio.create_task(self._act(step, session_id, seen.before, leave))

        def bring_fault(event: AgentEvent) -> None:
            if step.fault and step.fault.at == event.seq:
                self._bring(step.fault.kind, playing, caller, leave)

        unsubscribers = [
            self.agent.subscribe(lambda e, h=handler: e.session_id == session_id and h(e))  # type: ignore[misc]
            for handler in (seen.events.append, bring_fault, seen.second_copy.append)
        ]
        await asyncio.wait([caller])
        for unsubscribe in unsubscribers:
            unsubscribe()
        self.seen.append(seen)
        self.points = len(seen.events), playing.hook_calls
        self._judge(playing, caller)
        stored = await self.agent.history(session_id)
        laws.check_history(seen, stored)
        laws.check_apart(seen, {k: id for k, id in self._sessions.items() if id != session_id})
        texts = [message.text for message in stored]
        if any(texts.count(text) > 1 for text in self._steered.get(session_id, ())):
            raise Violation("steering was delivered twice")
        if self.probes.run_tools and "all" in step.replies:
            _require_valid_arguments(seen)

    async def _act(
        self, step: Step, session_id: str, history: Sequence[Message], leave: asyncio.Event
    ) -> None:
        agent, deps = self.agent, self._deps
        if step.action == "compact" and history:
            await agent.replace_history(session_id, _last_step, deps=deps)
            return
        prompt = f"Hello, {marker(session_id)}" if step.action == "prompt" or not history else None
        decisions: dict[str, Decision] | None = None
        if step.action in ("approve", "reject") and history:
            decision = Approve(by="kit") if step.action == "approve" else Reject("no", by="kit")
            decisions = {call.id: decision for call in await agent.pending(session_id)}
        async with agent.stream(
            prompt, session_id=session_id, decisions=decisions, deps=deps
        ) as run:
            async for _ in run:
                if leave.is_set():
                    break

    def _bring(
        self, kind: str, playing: Playing, caller: "asyncio.Task[None]", leave: asyncio.Event
    ) -> None:
        context = current_run()
        assert context is not None and context.session_id is not None
        if kind == "cancel":
            caller.cancel()
        elif kind == "leave":
            leave.set()
        elif kind == "crash":
            self.store.crashed.add(context.session_id)
            context.stop(Crashed("the kit has crashed this run"))
        elif kind == "steer":
            steered = self._steered.setdefault(context.session_id, [])
            with suppress(errors.RunEnded):
                context.steer(text := f"Steering {len(steered)}, {playing.marker}")
                steered.append(text)
        elif kind == "listen":
            context.subscribe(playing.seen.snapshots.append)
        elif kind == "subscriber":
            playing.injected = Injected("raised by the kit in a subscriber")
            raise playing.injected

    def _judge(self, playing: Playing, caller: "asyncio.Task[None]") -> None:
        seen, fault = playing.seen, playing.step.fault
        error = None if caller.cancelled() else caller.exception()
        for violation in playing.found:
            raise violation
        if isinstance(error, errors.InvalidHistory):
            raise broken(5, str(error))
        if isinstance(error, errors.SessionBusy):
            raise broken(9, "a session is still held after its run")
        if error is not None and not isinstance(error, EXPECTED):
            raise unexpected(error)
        laws.check_events(seen)
        laws.check_pairs(seen)
        for request in seen.requests:
            laws.check_request(request)
        cancelled = bool(fault and fault.kind == "cancel" and fault.at < len(seen.events))
        if caller.cancelled() != cancelled:
            raise broken(
                9, "CancelledError was lost" if cancelled else "CancelledError came unasked"
            )
        if playing.injected and error is None:
            raise broken(4, f"the caller never got the exception {playing.injected}")
        end = seen.events[-1] if seen.events else None
        if (
            isinstance(end, AgentEnd)
            and end.status in ("failed", "denied")
            and not (error or fault)
        ):
            raise broken(7, f"a run that ended {end.status} looked like a success to its caller")


def _require_valid_arguments(seen: Seen) -> None:
    """A tool that never runs would pass whatever it did."""
    for event in seen.events:
        if isinstance(event, ToolSkipped) and event.reason == "invalid":
            raise Unplayable(
                f"the kit cannot call {event.name}: pass arguments={{{event.name!r}: {{...}}}}. "
                f"{event.detail}"
            )


def _last_step(context: RunContext[Any]) -> list[Message]:
    messages = context.messages
    start = max(index for index, message in enumerate(messages) if message.role != "tool")
    return [UserMessage("A summary."), *messages[start:]]
