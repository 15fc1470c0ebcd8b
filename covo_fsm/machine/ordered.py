"""The library's async machine, made to run its conditions and callbacks in order.

The stock `AsyncMachine` runs them in new tasks and in no order, swallows cancellations, and logs
each move. This one runs them in the caller's task. No model is ever added to it, so it keeps no
run alive and needs no lock.
"""

from collections.abc import Callable, Iterable
from typing import Any

from transitions.extensions import asyncio as library


class _Done:
    """An awaitable with nothing to wait for. Most of the library's lists of callbacks are empty."""

    __await__ = staticmethod(().__iter__)


DONE: Any = _Done()


class OrderedTransition(library.AsyncTransition):
    """As the stock one, which also logs each move at INFO."""

    async def _change_state(self, event_data: Any) -> None:  # type: ignore[override]
        machine = event_data.machine
        source, dest = event_data.state, machine.states[self.dest]
        if source.on_exit:
            await machine.callbacks(source.on_exit, event_data)
        event_data.model.state, event_data.state = self.dest, dest
        if dest.on_enter:
            await machine.callbacks(dest.on_enter, event_data)


class OrderedEvent(library.AsyncEvent):
    """Its `trigger` returns whether an edge was taken, and lets any exception through."""

    async def _trigger(self, event_data: Any) -> bool:  # type: ignore[override]
        state = event_data.model.state
        event_data.state = self.machine.states[state]
        if state in self.transitions:
            await self._process(event_data)
        return bool(event_data.result) or self.refuse(event_data)

    def refuse(self, event_data: Any) -> bool:
        """What `trigger` gives if no edge was taken."""
        return False


class OrderedMachine(library.AsyncMachine):
    """Each condition and callback gets the library's `EventData`."""

    event_cls: Any = OrderedEvent
    transition_cls: Any = OrderedTransition

    def __init__(self, states: list[str]) -> None:
        super().__init__(None, states, states[0], auto_transitions=False, send_event=True)

    def process_context(self, func: Callable[[], Any], model: object) -> Any:
        """Run it in the caller's task."""
        return func()

    def cancel_running_transitions(self, model: object, msg: str | None = None) -> Any:
        """Cancel none: the calls of one turn take their edges side by side."""
        return DONE

    @staticmethod
    async def await_all(callables: Iterable[Callable[[], Any]]) -> list[Any]:
        """Check conditions in order, up to the first that is false."""
        for check in callables:
            verdict = check()
            if verdict is False or (verdict is not True and not await verdict):
                return [False]
        return []

    def callbacks(self, funcs: Any, event_data: Any) -> Any:
        """Call them in order."""
        return self._call_in_order(funcs, event_data) if funcs else DONE

    async def _call_in_order(self, funcs: Iterable[Any], event_data: Any) -> None:
        for func in funcs:
            await self.callback(func, event_data)
