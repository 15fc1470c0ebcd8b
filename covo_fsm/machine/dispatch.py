"""The table as one `transitions` machine, which all runs share.

The library takes each edge: it checks the conditions, calls `before`, changes the state and calls
`after`. A row's rule and guards are the conditions, its write is `before`, and its event and
after-hooks are `after`. Each of them is a name, which the machine looks up in `STEPS`.
An edge that changes no state and has no hook in this run, such as a token's update, is only
checked against the table.
"""

from collections.abc import Awaitable, Callable, Container, Iterable
from functools import partial
from typing import Any, Protocol, cast

from transitions.extensions import asyncio as library

from covo_fsm.errors import IllegalTransition
from covo_fsm.machine.events import EVENT_CLASSES
from covo_fsm.machine.ordered import DONE, OrderedEvent, OrderedMachine, OrderedTransition
from covo_fsm.machine.position import Position
from covo_fsm.machine.table import SCOPES, TABLE, Phase, Row


class Hooks(Protocol):
    """Gives an edge's guards, write and callbacks their meaning for one firing."""

    @property
    def hooked(self) -> Container[Phase]:
        """The phases that have any hook behind them."""
        ...

    async def guard(self, phase: Phase) -> bool:
        """Run the before-hooks, and return `True`. Raise to refuse the transition."""
        ...

    async def write(self, event: Any) -> Any:
        """Store what the event tells of, and return the event to emit."""

    async def callback(self, phase: Phase) -> None:
        """Run the after-hooks."""


# A trigger is fired with two arguments: the event, and its `Hooks` or `None`.


def _rule(name: str) -> Callable[[Any], Any]:
    rule = getattr(Position, name)
    return lambda fired: rule(fired.model, fired.args[0])


def _guard(phase: Phase) -> Callable[[Any], Any]:
    def guard(fired: Any) -> Any:
        hooks = fired.args[1]
        return hooks.guard(phase) if hooks and phase in hooks.hooked else True

    return guard


def _callback(phase: Phase) -> Callable[[Any], Any]:
    def callback(fired: Any) -> Any:
        hooks = fired.args[1]
        return hooks.callback(phase) if hooks and phase in hooks.hooked else None

    return callback


async def _write(fired: Any) -> None:
    event, hooks = fired.args
    if hooks:
        fired.args = await hooks.write(event), hooks


def _emit(fired: Any) -> None:
    fired.model.hooks = fired.args[1]
    fired.model.arrive(fired.transition.row, fired.args[0])


STEPS: dict[Any, Callable[[Any], Any]] = {
    **{row.when: _rule(row.when) for row in TABLE if row.when},
    **{phase.guard: _guard(phase) for row in TABLE for phase in row.opens},
    **{phase.callback: _callback(phase) for row in TABLE for phase in row.closes},
    "write": _write,
    "emit": _emit,
}


class _Condition(library.AsyncCondition):
    def check(self, event_data: Any) -> Any:
        """The verdict itself, where it needs no waiting."""
        step = STEPS.get(self.func)
        return step(event_data) if step and self.target else super().check(event_data)


class Edge(OrderedTransition):
    """A transition, and the row that it was made from."""

    condition_cls = _Condition

    def __init__(self, *args: Any, row: Row) -> None:
        super().__init__(*args)
        self.row = row
        self.rule = getattr(Position, row.when) if row.when else None
        self.phases = row.opens + row.closes
        self._own_steps = len(self.conditions) + len(self.before) + len(self.after)

    def needs_dispatch(self, hooked: Container[Phase]) -> bool:
        """Whether it changes the state, has a hook, or has had a step added to it."""
        steps = len(self.conditions) + len(self.before) + len(self.after)
        if self.dest is not None or steps != self._own_steps:
            return True
        return bool(hooked) and any(phase in hooked for phase in self.phases)


class Trigger(OrderedEvent):
    """All edges of one name. `await trigger(model, event, hooks)` takes one, or raises."""

    def edge(self, position: Position, event: Any) -> Edge:
        """The edge that the table gives this event. Raises `IllegalTransition`."""
        edges: Iterable[Edge] = self.transitions.get(position.state, ())  # type: ignore[assignment]
        for edge in edges:
            if edge.rule is None or edge.rule(position, event):
                return edge
        needs = ", or ".join((edge.rule.__doc__ or "").lower().rstrip(".") for edge in edges)
        raise IllegalTransition(position.state, self.name, legal_events(position), needs)

    def refuse(self, event_data: Any) -> bool:
        """Raise `IllegalTransition`."""
        position = event_data.model
        self.edge(position, event_data.args[0])  # which raises, if the table was the cause
        needs = "a condition that was added to the machine"
        raise IllegalTransition(position.state, self.name, legal_events(position), needs)


class _Machine(OrderedMachine):
    event_cls = Trigger
    transition_cls = Edge

    def callbacks(self, funcs: Any, event_data: Any) -> Any:
        """Call them in order. Most have nothing to wait for, and then this needs no coroutine."""
        if not funcs:
            return DONE
        rest = iter(funcs)
        for func in rest:
            step = STEPS.get(func)
            if waiting := step(event_data) if step else self.callback(func, event_data):
                return self._after(waiting, list(rest), event_data)
        return DONE

    async def _after(self, waiting: Awaitable[None], funcs: list[Any], event_data: Any) -> None:
        await waiting
        await self.callbacks(funcs, event_data)


def _build() -> library.AsyncMachine:
    machine = _Machine(list(SCOPES))
    for row in TABLE:
        machine.add_transition(
            row.trigger,
            list(row.sources),
            row.dest,
            conditions=[row.when, *row.guards] if row.when else list(row.guards),
            before=["write"] if row.writes else [],
            after=["emit", *row.callbacks],
            row=row,
        )
    return machine


MACHINE = _build()
TRIGGERS = cast("dict[str, Trigger]", MACHINE.events)


_MOVES = frozenset(row.trigger for row in TABLE if row.dest)


def take(position: Position, event: Any, hooks: Hooks) -> Awaitable[object]:
    """Take an `event`'s edge, with the guards, the write and the after-hooks of its `hooks`."""
    trigger = TRIGGERS[event.type]
    if event.type in _MOVES or (edge := trigger.edge(position, event)).needs_dispatch(hooks.hooked):
        return trigger.trigger(position, event, hooks)
    if edge.row.writes:
        return _write_and_arrive(position, edge.row, event, hooks)
    position.hooks = hooks
    position.arrive(edge.row, event)
    return DONE  # type: ignore[no-any-return]


async def _write_and_arrive(position: Position, row: Row, event: Any, hooks: Hooks) -> None:
    event = await hooks.write(event)
    position.hooks = hooks
    position.arrive(row, event)


def take_now(position: Position, event: Any) -> None:
    """Take an event's edge with no hooks, which leaves nothing to wait for."""
    trigger = TRIGGERS[event.type]
    edge = trigger.edge(position, event)
    if not edge.needs_dispatch(()):
        position.arrive(edge.row, event)
        return
    for _ in trigger.trigger(position, event, None).__await__():
        raise RuntimeError(f"a callback that was added to {event.type} must not wait")


def taker(position: Position, event: Any) -> Callable[[Any], None]:
    """`take_now` for many events like this one, such as a reply's updates, in this state."""
    edge = TRIGGERS[event.type].edge(position, event)
    if edge.rule or edge.needs_dispatch(()):
        return partial(take_now, position)
    return partial(position.arrive, edge.row)


def legal_events(position: Position) -> list[str]:
    """The events that may come next, given suitable data."""
    legal = []
    for name, cls in EVENT_CLASSES.items():
        examples: list[Any] = [cls()]
        if hasattr(examples[0], "call_id"):
            examples += [cls(call_id=id) for id in position.waiting | position.running]  # type: ignore[call-arg]
        edges: Any = TRIGGERS[name].transitions.get(position.state, ())
        if any(not edge.rule or edge.rule(position, e) for edge in edges for e in examples):
            legal.append(str(name))
    return legal
