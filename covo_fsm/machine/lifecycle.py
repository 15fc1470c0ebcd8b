"""One run's trip through the machine, and those who listen to it."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from inspect import iscoroutinefunction
from time import time
from typing import Any

from attrs import fields_dict

from covo_fsm.errors import IllegalTransition, UsageError
from covo_fsm.machine.converter import structure
from covo_fsm.machine.dispatch import legal_events, take_now
from covo_fsm.machine.events import EVENT_CLASSES, AgentEvent, TurnContext
from covo_fsm.machine.position import Position
from covo_fsm.machine.table import Row

Handler = Callable[[AgentEvent], object]


def is_async(func: Callable[..., object]) -> bool:
    """Whether a function, or an object's `__call__`, is `async def`."""
    return iscoroutinefunction(func) or iscoroutinefunction(type(func).__call__)


class Subscription:
    """A handler that can be switched off, even while an event is on its way to it."""

    __slots__ = ("active", "handler")

    def __init__(self, handler: Handler) -> None:
        if not callable(handler) or is_async(handler):
            raise UsageError(
                f"a subscriber is a plain function of one event, not {handler!r}; "
                "to await between events, read agent.stream()"
            )
        self.handler = handler
        self.active = True

    def end(self) -> None:
        """Unsubscribe."""
        self.active = False


class Lifecycle(Position):
    """Checks each event against the table, moves, and tells the subscribers, in that order.

    Use it from one thread. What a subscriber raises goes to `on_error` if that is given, and is
    otherwise raised by `emit` once all subscribers have been called.
    """

    def __init__(
        self,
        run_id: str | None = None,
        session_id: str | None = None,
        on_error: Callable[[BaseException], None] | None = None,
    ) -> None:
        super().__init__()
        self.run_id = run_id or os.urandom(16).hex()
        self.session_id = session_id
        self.next_seq = 0
        self._on_error = on_error
        self._subscriptions: tuple[Subscription, ...] = ()
        self._is_telling = False
        self._untold: deque[tuple[AgentEvent, tuple[Subscription, ...]]] = deque()

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` with each later event. Returns the function that unsubscribes."""
        subscription = Subscription(handler)
        self.add(subscription)
        return subscription.end

    def add(self, *subscriptions: Subscription) -> None:
        """Take on subscriptions that were made elsewhere."""
        self._subscriptions = (*(s for s in self._subscriptions if s.active), *subscriptions)

    def inherit(self, caller: "Lifecycle") -> None:
        """Take on those of a calling run's subscribers whose `hears_subagents` is true."""
        own = {id(each.handler) for each in self._subscriptions if each.active}
        for each in caller._subscriptions:
            if getattr(each.handler, "hears_subagents", False) and id(each.handler) not in own:
                self.add(each)

    def emit(self, type: str, data: Mapping[str, Any] | TurnContext | None = None) -> AgentEvent:
        """Emit the event of this type, with `data` as its fields, and return it."""
        if (cls := EVENT_CLASSES.get(type)) is None:
            raise IllegalTransition(self.state, str(type), legal_events(self))
        data = {"turn": data} if isinstance(data, TurnContext) else data
        own = [name for name, field in fields_dict(cls).items() if not field.kw_only]
        if not isinstance(data, Mapping | None) or set(data or ()) - set(own):
            raise UsageError(f"the data of {type} is a mapping with any of {own}: {data!r:.80}")
        event: AgentEvent = structure(dict(data or {}), cls)
        self.fire(event)
        return event

    def fire(self, event: AgentEvent) -> None:
        """Emit a newly made event object."""
        take_now(self, event)

    def flush(self) -> None:
        """Call `flush` on each handler that has one."""
        errors = []
        for flush in self.flushers("flush"):
            try:
                flush()
            except BaseException as error:
                errors.append(error)
        self._report(errors)

    def flushers(self, *names: str) -> list[Callable[[], Any]]:
        """Of each handler, the first of these methods that it has."""
        handlers = [each.handler for each in self._subscriptions if each.active]
        found = (next((getattr(h, n) for n in names if hasattr(h, n)), None) for h in handlers)
        return [method for method in found if method is not None]

    def arrive(self, row: Row, event: Any) -> None:
        """Take note of an event whose edge has been taken, and tell the subscribers."""
        if row.when is not None:
            Position.arrive(self, row, event)
        if row.silent:
            return
        # No one has seen the event yet, so it may still be written to.
        header = event.__dict__
        header["run_id"] = self.run_id
        header["session_id"] = self.session_id
        header["seq"] = self.next_seq
        header["timestamp"] = time()
        self.next_seq += 1
        subscriptions = self._subscriptions
        if self._is_telling:  # a handler emitted this, and all must first have the one before
            self._untold.append((event, subscriptions))
            return
        self._is_telling = True
        errors: tuple[BaseException, ...] = ()
        while True:
            for subscription in subscriptions:
                try:
                    if subscription.active:
                        subscription.handler(event)
                except BaseException as error:
                    errors += (error,)
            if not self._untold:
                break
            event, subscriptions = self._untold.popleft()
        self._is_telling = False
        if errors:
            self._report(errors)

    def _report(self, errors: Iterable[BaseException]) -> None:
        for error in errors:
            if self._on_error is None:
                raise error
            self._on_error(error)
