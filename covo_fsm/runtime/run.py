"""What all states of one run share, and what any thread may ask of it."""

import asyncio
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from attrs import field, frozen

from covo_fsm._support.json import bounded, json_copy
from covo_fsm.errors import RunCancelled, UsageError
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.hooks.host import Host
from covo_fsm.machine.events import Custom, Entry, ToolExecutionUpdate
from covo_fsm.machine.lifecycle import Handler, Lifecycle, Subscription
from covo_fsm.messages import Prompt, ToolResult, UserMessage
from covo_fsm.result import Decision
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.feeds import Feed
from covo_fsm.runtime.governor import governor_of
from covo_fsm.runtime.steering import Steering
from covo_fsm.runtime.stop import Stop
from covo_fsm.sessions.records import OpenCall
from covo_fsm.sessions.session import Session


class Errand(Protocol):
    """What a run with no turns does. See `errands.py`."""

    @property
    def entry(self) -> Entry:
        """The run's entry."""

    async def check(self, config: Config, session: Session) -> None:
        """Raise, before the run begins, if it cannot be done."""

    async def do(self, run: Any, recorder: Any) -> None:
        """Do it."""


class Delivery(NamedTuple):
    """The decision on a deferred call, and what the model is to be told of it."""

    decision: Decision
    result: ToolResult


@frozen
class RunInput:
    """What a caller brings to one run, checked."""

    entry: Entry
    deps: Any = None
    prompt: UserMessage | None = None
    prompt_id: str = ""
    decided: tuple[OpenCall, ...] = ()  # the open calls, as the caller's decisions leave them
    results: Mapping[str, Delivery] = field(factory=dict)  # of deferred calls, by id
    errand: Errand | None = None


class Run(Host):
    """One run, which lives on one event loop. Each of its parts owns one kind of state.

    Attributes:
        config: How to run, in the stage that the session is in. A turn reads it once.
        governor: The flow and the rules, if there are any.
        session: The conversation.
        lifecycle: The place in the machine, and the subscribers.
        stop: Why the run ends early, if it does.
        steering: Input that arrives meanwhile.
        values: By the id of its call, a value that may become the output.
        feed: How far behind the reader of the events is.
    """

    def __init__(
        self, config: Config, session: Session, given: RunInput, feed: Feed, agent_id: int
    ) -> None:
        super().__init__(session, given.deps, agent_id)
        self.entry = given.entry
        self.config = self._given_config = config.bound_by(self.passed_down)
        self.governor = governor_of(self, self.config)
        self.values: dict[str, Any] = {}
        self.has_choosers = bool(config.choosers)
        self._chosen: list[Any] | None = None
        self.enter_stage()
        self.context = RunContext(self)
        self.loop = asyncio.get_running_loop()
        self.stop = Stop(self.loop)
        self.lifecycle = Lifecycle(self.run_id, session.id, on_error=self.stop.request)
        self.steering = Steering(session.inbox, is_open=given.errand is None)
        self.feed = feed
        self._thread = threading.get_ident()

    def enter_stage(self) -> None:
        """Take on the prompt, tools, model and settings of the session's stage."""
        before = self.config.models
        if self.governor:
            self.config = self.governor.config.in_stage(self.session.stage)
        if self.model is None or self.config.models != before:
            self.model = next(iter(self.config.models), None)

    async def choose_tools(self) -> None:
        """Take on the tools that are chosen for the next turn."""
        with self.stop.interruptible():
            chosen = await self._given_config.chosen_tools(self.context)
        if chosen != self._chosen:
            self._chosen, self.config = chosen, self._given_config.with_chosen(chosen)
            if self.governor:
                self.governor.config = self.config
            else:  # a sub-agent among them may have rules
                self.governor = governor_of(self, self.config)
            self.enter_stage()

    @property
    def phase(self) -> Any:
        return getattr(self.lifecycle.hooks, "context", None)

    @property
    def is_stopping(self) -> bool:
        return self.stop.cause is not None

    @property
    def is_shutting_down(self) -> bool:
        return isinstance(self.stop.cause, asyncio.CancelledError) or super().is_shutting_down

    def cancelled_from_outside(self, cancellation: BaseException) -> None:
        self.stop.request(cancellation)

    async def ready(self) -> None:
        """Before more work: give the reader its turn, in which it may leave; then heed any stop."""
        if self.feed.is_behind:
            with self.stop.interruptible():
                await self.feed.catch_up()
        elif self.feed.has_reader:
            await asyncio.sleep(0)  # enough for a reader that keeps up; any other is not awaited
        self.stop.check()

    # From any thread.

    def on_loop(self, func: Callable[..., object], *args: Any) -> None:
        """Call a function on the run's loop: now, if this is its thread."""
        if threading.get_ident() == self._thread:
            func(*args)
        else:
            with suppress(RuntimeError):  # the loop has closed, so the run is over
                self.loop.call_soon_threadsafe(func, *args)

    def emit(self, name: str, data: Any) -> None:
        if not isinstance(name, str):
            raise UsageError(f"an event's name is text, not {name!r:.60}")
        event = Custom(name, bounded(json_copy(data)))
        if threading.get_ident() == self._thread:
            self.lifecycle.fire(event)
        else:
            self.on_loop(self._fire_unless_late, event)

    def update(self, call_id: str, name: str, data: Any) -> None:
        event = ToolExecutionUpdate(call_id, name, bounded(json_copy(data)))
        self.on_loop(self._fire_unless_late, event)

    def _fire_unless_late(self, event: Custom | ToolExecutionUpdate) -> None:
        if isinstance(event, Custom):
            wanted = self.lifecycle.depth > 0
        else:
            wanted = event.call_id in self.lifecycle.running and not self.feed.is_flooded
        if wanted:
            self.lifecycle.fire(event)

    def steer(self, prompt: Prompt) -> None:
        message = UserMessage(prompt)
        self.config.require_sendable(message)
        if self.is_stopping:
            self.steering.shut()
        self.steering.add(message)

    def abort(self, error: BaseException) -> None:
        self.on_loop(self._stop, error)

    def cancel(self, why: str) -> None:
        """Stop the run as cancelled."""
        self.abort(RunCancelled(why))

    def _stop(self, error: BaseException) -> None:
        if not self.has_ended:  # later, a stop only hurries the last hooks
            self.stop.record(error)
        self.stop.interrupt()

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        subscription = Subscription(handler)
        self.on_loop(self.join, subscription)
        return subscription.end

    def join(self, subscription: Subscription) -> None:
        """Add a listener to the run under way, and give it the extensions' snapshots first."""
        try:
            for event in self.config.snapshots(self.context):
                subscription.handler(event)
        except BaseException as error:
            self.stop.request(error)
        self.lifecycle.add(subscription)
