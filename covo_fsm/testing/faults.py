"""A step under way. Each place where the engine calls out is a point, at which a fault may come."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from covo_fsm.errors import ApprovalRequired, Deny, RunCancelled, RunEnded
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.testing.crashing import Crashed
from covo_fsm.testing.runner import spin
from covo_fsm.testing.scenario import Kind, Place, can_strike
from covo_fsm.testing.seen import SECRET, Point, Seen

IN_WORDS: Mapping[Kind, str] = {
    "cancel": "the caller was cancelled",
    "cancel_twice": "the caller was cancelled twice",
    "leave": "the caller left the stream",
    "subscriber": "a subscriber raised",
    "crash": "the process died",
    "steer": "steering arrived",
    "listen": "a listener joined",
    "emit": "a custom event was emitted",
    "deny": "another guard denied",
    "ask": "another guard asked for approval",
    "error": "an exception was raised",
    "stop": "the run was stopped as cancelled",
    "abort": "the run was stopped as failed",
}


class Injected(Exception):
    """An error that the kit raises on purpose."""


class Playing:
    """Brings a step's faults, and notes in `seen` what each must lead to.

    Args:
        look: Is shown the session's state at each point.

    Attributes:
        caller: The task that waits for the run.
        context: The run, once its first hook has been called.
        leave_after: The `seq` of the last event that the consumer is to read.
    """

    caller: "asyncio.Task[Any]"
    context: RunContext[Any]

    def __init__(
        self, seen: Seen, crash: Callable[[str], None], look: Callable[[Any], None] | None
    ) -> None:
        self.seen = seen
        self.replies = list(seen.step.replies)
        self.leave_after: int | None = None
        self._faults = [(fault.where, fault.at, fault.kind) for fault in seen.step.faults]
        self._crash = crash
        self._look = look
        self._latest = ("", "")  # the name and subject of the latest event or hook call
        self._lingers = any(fault.where != "wait" for fault in seen.step.faults)

    def reach(self, place: Place, name: str = "", about: object = None) -> None:
        """Count a point, and bring the faults due there. It is `about` an event or a context."""
        point = Point(place, *((name, _subject(about)) if about else self._latest))
        if name:
            self._latest = point[1:]
        points = self.seen.points[place]
        points.append(point)
        if self._look:
            self._look(self.context.state)
        for where, at, kind in self._faults:
            if where == place and at == len(points) - 1 and can_strike(kind, place, name):
                self.seen.struck.append((kind, point))
                self._bring(kind, place, name if place == "hook" else "")

    def wait(self) -> None:
        """Count a moment at which all of the run is waiting."""
        if self.seen.hook_calls and not self.caller.done():
            self.reach("wait")

    async def linger(self) -> None:
        """Give a fault, from here or from a call beside this one, the time to strike here."""
        if self._lingers:
            await spin()

    def note_stop(self) -> None:
        """From now on, nothing may start."""
        if self.seen.stopped_at is None:
            self.seen.stopped_at = len(self.seen.events)

    @property
    def _is_over(self) -> bool:
        return bool(self.seen.events) and self.seen.events[-1].type == "agent_end"

    def _bring(self, kind: Kind, place: Place, phase: str) -> None:
        seen, context = self.seen, self.context
        match kind:
            case "error" | "subscriber":
                raise self._error(place, phase)
            case "deny":
                raise Deny("refused by the kit")
            case "ask":
                raise ApprovalRequired("the kit asks")
            case "cancel" | "cancel_twice":
                seen.was_cancelled |= self.caller.cancel()
                if kind == "cancel_twice":  # the second comes as the run winds down
                    loop = asyncio.get_running_loop()
                    loop.call_soon(lambda: loop.call_soon(self.caller.cancel))
            case "leave":
                self.leave_after = len(seen.events) - 1
            case "stop":  # it strikes where the run next waits
                self._stop(RunCancelled("stopped by the kit"))
            case "abort":
                self._stop(Injected(f"{SECRET}, with which the kit stopped the run"))
            case "crash":
                self._crash(seen.session.id)
                seen.has_lost_writes = True
                self._stop(Crashed("the kit has crashed this run"))
            case "listen":
                context.subscribe(seen.snapshots.append)
            case "emit" if seen.events and not self._is_over:
                context.emit("kit_note")
            case "steer" if seen.events:
                steered = seen.session.steered
                with suppress(RunEnded):
                    context.steer(text := f"Steering {len(steered)}, {seen.session.marker}")
                    steered.append(text)

    def _error(self, place: Place, phase: str) -> Injected:
        error = Injected(f"{SECRET}, raised by the kit in {phase or f'the {place}'}")
        self.seen.has_lost_writes |= place == "store"
        # A user's hook or middleware may have asked for a write, and may outlive its failure.
        if place != "tool" and (place != "store" or self.seen.is_alone):
            self.seen.causes.append(error)
        if place == "event" or phase.startswith("after_"):
            self.note_stop()
        return error

    def _stop(self, error: Exception) -> None:
        if not self._is_over:
            self.seen.causes.append(error)
            self.note_stop()
        self.context.stop(error)


def _subject(about: object) -> str:
    """The tool or the kind of message that an event or a context is about."""
    if message := getattr(about, "message", None):
        return {"user": "a prompt", "assistant": "a reply", "tool": "a result"}[message.role]
    return getattr(about, "name", None) or ""


# By session id, which no two harnesses share. A run that a component starts by itself has none.
PLAYING: dict[str | None, Playing] = {}
