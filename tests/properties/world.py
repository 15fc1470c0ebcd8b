"""An agent whose model, tools, hooks, store and subscribers all misbehave on cue.

Each place where the engine calls out is a numbered point, and a plan gives faults by number.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from itertools import count
from types import SimpleNamespace

from attrs import define, field

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Approve,
    Deny,
    ProviderError,
    Reject,
    RunEnded,
    ToolContext,
    ToolError,
    Usage,
    tool,
)
from covo_fsm.hooks.lifecycle import PHASE_METHODS
from covo_fsm.model import Delta, Finish
from tests.runtime.support import Boom, Hook, SlowStore, spin

SECRET = "hunter2"
FAULTS = ("error", "deny", "approval", "cancel", "cancel twice", "stop", "emit", "steer")
CALLS = ("async", "sync", "raises", "complains", "asks", "unknown", "mistyped", "cut")
ENDINGS = ("stop", "length", "filter", "refusal", "silence", "retryable", "fatal", "empty")
ENTRIES = ("prompt", "continue", "approve", "reject")
HOOKS = 2


@define
class Trip:
    """All that was seen of one run."""

    began_with: list
    entry: str
    ended_with: list = field(factory=list)
    heard: list = field(factory=lambda: [[], [], []])  # the middle subscriber has the faults
    read: list = field(factory=list)
    hooks: list = field(factory=list)  # (context, phase, which hook, "in" or "out", status)
    requests: list = field(factory=list)  # (request, events by then)
    raised: list = field(factory=list)  # (point, error)
    stopped_at: int | None = None  # how many events there were at the first stop
    cancelled: bool = False
    result: object = None
    error: BaseException | None = None
    tasks_left: set = field(factory=set)

    @property
    def events(self):
        return self.heard[0]


class World:
    """`replies` is a list of (calls, ending). When it is used up, the model just answers."""

    def __init__(self, replies, faults, parallel=32, checks=True):
        self.replies, self.faults = iter(replies), faults
        self.points, self.trips = [], []
        self.keys = count()
        self.ran, self.unapproved, self.forbidden = Counter(), [], set()
        self.steered, self.context, self.open_streams = [], None, 0
        store = SlowStore()
        store.before, store.after = lambda: self.pause_at("store"), lambda: spin(3)
        phases = [phase for phase in PHASE_METHODS if checks or phase != "check_response"]
        self.agent = Agent(
            self,
            tools=self._tools(),
            hooks=[Hook(**{p: self._hook(p, n) for p in phases}) for n in range(HOOKS)],
            extensions=[self._extension(n) for n in range(HOOKS)],
            store=store,
            max_parallel_tools=parallel,
        )
        for number in range(3):
            self.agent.subscribe(lambda event, number=number: self._hear(event, number))

    def reach(self, point):
        fault, trip = self.faults.get(len(self.points)), self.trips[-1]
        self.points.append(point)
        error = None
        if fault == "error":
            error = Boom(SECRET)
        elif fault == "deny" and point.startswith(("before_", "check_")):
            error = Deny("no")
        elif fault == "approval" and point.startswith("before_tool"):
            error = ApprovalRequired()
        elif fault in ("cancel", "cancel twice"):
            trip.cancelled |= self.caller.cancel()
            if fault == "cancel twice":
                loop = asyncio.get_running_loop()
                loop.call_soon(loop.call_soon, self.caller.cancel)
        elif fault in ("stop", "emit", "steer") and trip.events and not self._over():
            self._act(fault, trip)
        if error:
            trip.raised.append((point, error))
            if fault == "error" and point.startswith(("after_", "subscriber")):
                self._note_stop(trip)
            raise error

    def _over(self):
        return self.trips[-1].events[-1].type == "agent_end"

    def _act(self, fault, trip):
        if fault == "emit":
            self.context.emit("note")
        elif fault == "stop":
            trip.raised.append(("stop", error := Boom(SECRET)))
            self._note_stop(trip)
            self.context.stop(error)
        else:
            with suppress(RunEnded):
                self.context.steer(text := f"steer {next(self.keys)}")
                self.steered.append(text)

    def _note_stop(self, trip):
        if trip.stopped_at is None:
            trip.stopped_at = len(trip.events)

    async def pause_at(self, point):
        self.reach(point)
        await spin(4)  # long enough for a cancellation to land here

    def _hear(self, event, number):
        self.trips[-1].heard[number].append(event)
        if number == 1:
            self.reach("subscriber")

    def _hook(self, phase, number):
        def note(context, step):
            self.context = context
            self.trips[-1].hooks.append((context, phase, number, step, context.status))

        def plain(context):
            note(context, "in")
            self.reach(phase)
            note(context, "out")

        async def waiting(context):
            note(context, "in")
            await self.pause_at(phase)
            note(context, "out")

        return waiting if number else plain

    def _extension(self, number):
        return SimpleNamespace(
            name=f"extension {number}",
            before_hooks=lambda: [self._hook("before_tool", number)],
            after_hooks=lambda: [self._hook("after_tool", number)],
        )

    def _tools(self):
        def plain(key: int, context: ToolContext):
            self.ran[key] += 1
            context.update("half")
            return f"result {key}"

        async def waits(key: int, context: ToolContext):
            value = plain(key, context)
            await self.pause_at("tool")
            return value

        async def raises(key: int, context: ToolContext):
            plain(key, context)
            raise Boom(SECRET)

        async def complains(key: int, context: ToolContext):
            raise ToolError(plain(key, context))

        async def asks(key: int, context: ToolContext):
            if self.trips[-1].entry not in ("approve", "continue") or not context.approved:
                self.unapproved.append(key)
            return await waits(key, context)

        named = {"sync": plain, "async": waits, "mistyped": waits, "cut": waits}
        tools = [tool(func, name=name) for name, func in named.items()]
        return [*tools, raises, complains, tool(asks, needs_approval=True)]

    async def stream(self, request):
        """The model. The text of a reply that must never be stored begins with "bad"."""
        trip = self.trips[-1]
        trip.requests.append((request, list(trip.events)))
        calls, ending = next(self.replies, ((), "stop"))
        self.open_streams += 1
        try:
            yield Usage(1, 1)
            if ending == "empty":
                calls = ()
            else:
                yield Delta("text", f"{'good' if ending == 'stop' else 'bad'} {next(self.keys)}.")
            for index, name in enumerate(calls):
                key = next(self.keys)
                if ending != "stop" or name in ("mistyped", "cut"):
                    self.forbidden.add(key)
                tail = {"mistyped": ".5}", "cut": ""}.get(name, "}")
                yield Delta("tool_call", f'{{"key": {key}{tail}', index, "same id", name)
            await self.pause_at("model")
            if ending in ("retryable", "fatal"):
                raise ProviderError("down", retryable=ending == "retryable", retry_after=0)
            if ending != "silence":
                yield Finish("stop" if ending == "empty" else ending)
        finally:
            self.open_streams -= 1

    async def go(self, entry, leave_after=None):
        """Make one run. With `leave_after`, stream it, and leave after that many events."""
        trip = Trip(
            await self.agent.history("s"), entry if await self.agent.history("s") else "prompt"
        )
        self.trips.append(trip)
        tasks = asyncio.all_tasks()
        self.caller = asyncio.create_task(self._call(trip, leave_after))
        try:
            trip.result = await self.caller
        except (Exception, asyncio.CancelledError) as error:
            trip.error = error
        trip.tasks_left = asyncio.all_tasks() - tasks
        trip.ended_with = await self.agent.history("s")
        return trip

    async def _call(self, trip, leave_after):
        agent, prompt, decisions = self.agent, None, None
        if trip.entry == "prompt":
            prompt = f"prompt {len(self.trips)}"
        elif trip.entry != "continue":
            decision = Approve() if trip.entry == "approve" else Reject()
            decisions = {call.id: decision for call in await agent.pending("s")}
        if leave_after is None and prompt:
            return await agent.run(prompt, session_id="s")
        if leave_after is None:
            return await (
                agent.continue_run("s") if decisions is None else agent.resume("s", decisions)
            )
        async with agent.stream(prompt, session_id="s", decisions=decisions) as run:
            async for event in run:
                trip.read.append(event)
                if len(trip.read) > leave_after:
                    self._note_stop(trip)
                    return None
            return await run.result()
