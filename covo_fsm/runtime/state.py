"""All that one run knows, and what contexts and handles may ask of it."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from attrs import frozen

from covo_fsm._support.json import bounded, json_copy
from covo_fsm.errors import CovoError, RunCancelled, RunEnded, UsageError
from covo_fsm.hooks.chain import awaited, status_of
from covo_fsm.hooks.contexts import Host, RunContext
from covo_fsm.machine.events import Custom, Entry, ToolExecutionUpdate
from covo_fsm.machine.lifecycle import Handler, Lifecycle, Subscription
from covo_fsm.messages import AssistantMessage, Message, Prompt, UserMessage
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.result import Decision, RunResult, Status
from covo_fsm.runtime import persist
from covo_fsm.runtime.parts import Parts
from covo_fsm.runtime.stop import Stop
from covo_fsm.sessions.session import Session
from covo_fsm.sessions.store import Store
from covo_fsm.tools.output import OutputShape

MAX_STEERING = 1000


@frozen
class Config:
    """What all runs of an agent share, besides its parts."""

    store: Store
    max_turns: int
    max_retries: int
    max_corrections: int
    max_parallel_tools: int
    output: OutputShape | None
    validate_output: Callable[[Any], object] | None

    def __attrs_post_init__(self) -> None:
        least = {"max_turns": 1, "max_retries": 0, "max_corrections": 0, "max_parallel_tools": 1}
        for name, bound in least.items():
            if not isinstance(value := getattr(self, name), int) or value < bound:
                raise UsageError(f"{name} must be an integer of at least {bound}, not {value!r}")


class RunState(Host):
    """One run. It lives on one event loop; the last group of methods serves any thread."""

    entry: Entry
    prompt: UserMessage | None = None
    prompt_id: str | None = None
    decisions: Mapping[str, Decision] = {}
    edit: "Callable[[RunState], Awaitable[None]] | None" = None
    settings = ModelSettings()
    models: tuple[Provider, ...] = ()  # in the order of failover

    def __init__(self, config: Config, parts: Parts, session: Session, deps: Any) -> None:
        super().__init__(deps, session.history, session.state)
        self.config = config
        self.parts = parts
        self.session = session
        self.session_id = session.id
        self.context = RunContext(self)
        self.loop = asyncio.get_running_loop()
        self.stop = Stop(self.loop)
        self.lifecycle = Lifecycle(self.run_id, session.id, on_error=self.stop.request)
        self.writing = asyncio.Lock()
        self.corrections: list[Message] = []  # rejected replies and why: sent, and never stored
        self.rejections = 0
        self.reformatting = False  # the last answer did not fit the output type
        self.pauses = 0  # unfinished replies in a row
        self.answered = False
        self.result: RunResult[Any] | None = None
        self.steered_earlier = len(session.inbox)
        # A reader of the events sets these. `reader_is_behind` is looked at once a token.
        self.reader_is_behind = self.reader_is_flooded = False
        self.wait_for_reader: Callable[[], Awaitable[None]] | None = None
        self._output: Any = None
        self._thread = threading.get_ident()
        self._steering_lock = threading.Lock()
        self._takes_steering = True

    @property
    def is_stopping(self) -> bool:
        return self.stop.cause is not None

    async def ready(self) -> None:
        """Before more work: give the reader its turn, in which it may leave; then heed any stop."""
        if self.reader_is_behind and self.wait_for_reader is not None:
            with self.stop.interruptible():
                await self.wait_for_reader()
        elif self.wait_for_reader is not None:
            await asyncio.sleep(0)  # enough for a reader that keeps up; any other is not awaited
        self.stop.check()

    def conclude(self, message: Message) -> None:
        """Take a stored message as the answer, if it is one."""
        if isinstance(message, AssistantMessage) and not message.unfinished:
            self.answered, self._output = True, self.output_of(message)

    def output_of(self, message: AssistantMessage) -> Any:
        """An answer as the caller gets it. Raises `InvalidOutput`."""
        shape = self.config.output
        return message.text if shape is None else shape.parse(message.text)

    def require_sendable(self, message: Message) -> None:
        """Raise `UnsupportedContent` now: once stored, the message would fail every request."""
        for model in self.models:
            if accept := getattr(model, "accept", None):
                accept(message)

    def settle(self, status: Status) -> RunResult[Any]:
        """Fix the run's result."""
        session = self.session
        messages = tuple(session.history.messages)
        self.result = RunResult(
            status, self.run_id, session.id, messages, self.usage, session.pending, self._output
        )
        return self.result

    async def release(self) -> None:
        """After the last event: let the session go, and flush the subscribers."""
        self.refuse_steering()
        try:
            await self.session.close()
        except BaseException as error:
            self.stop.record(error)
        for flush in self.lifecycle.flushers("aflush", "flush") if self.result else ():
            try:
                with self.stop.patient():
                    await awaited(flush())
            except BaseException as error:
                self.stop.record(error)
        if (cause := self.stop.cause) is not None:
            result = self.result or self.settle(status_of(cause))
            if isinstance(cause, CovoError):
                cause.result = result

    def refuse_steering(self, if_idle: bool = False) -> bool:
        """Take no more steering; with `if_idle`, only if none waits. Returns whether it did so."""
        with self._steering_lock:
            if not (if_idle and self.session.inbox):
                self._takes_steering = False
            return not self._takes_steering

    def replace_history(self, messages: Sequence[Message]) -> Any:
        return persist.replace(self, messages)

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
        self.on_loop(
            self._fire_unless_late, ToolExecutionUpdate(call_id, name, bounded(json_copy(data)))
        )

    def _fire_unless_late(self, event: Custom | ToolExecutionUpdate) -> None:
        lifecycle = self.lifecycle
        if isinstance(event, Custom):
            wanted = lifecycle.depth > 0
        else:  # `update` cannot wait for a reader, so past a limit progress goes untold
            wanted = event.call_id in lifecycle.running and not self.reader_is_flooded
        if wanted:
            lifecycle.fire(event)

    def steer(self, prompt: Prompt) -> None:
        message = UserMessage(prompt)
        self.require_sendable(message)
        with self._steering_lock:
            if not self._takes_steering or self.stop.cause is not None or self.edit is not None:
                raise RunEnded("the run takes no more input; send it as the next prompt")
            if len(self.session.inbox) >= MAX_STEERING:
                raise UsageError(f"{MAX_STEERING} steering messages are waiting already")
            self.session.inbox.append(message)

    def abort(self, error: BaseException) -> None:
        self.on_loop(self._stop, error)

    def cancel(self, why: str) -> None:
        """Stop the run as cancelled."""
        self.on_loop(self._stop, RunCancelled(why))

    def _stop(self, error: BaseException) -> None:
        if self.result is None:  # later, a stop only hurries the last hooks
            self.stop.record(error)
        self.stop.interrupt()

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        subscription = Subscription(handler)
        self.on_loop(self.join, subscription)
        return subscription.end

    def join(self, subscription: Subscription) -> None:
        """Add a listener to the run under way, and give it the snapshots first."""
        try:
            for event in self.snapshots():
                subscription.handler(event)
        except BaseException as error:
            self.stop.request(error)
        self.lifecycle.add(subscription)

    def snapshots(self) -> list[Custom]:
        """The extensions' current state, for one listener."""
        return self.parts.snapshot_events(self.context)
