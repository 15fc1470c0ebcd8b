"""Changes to the history. They go one at a time: guard, write, event."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from covo_fsm._support.threads import wait_out
from covo_fsm.errors import InvalidHistory, UsageError
from covo_fsm.hooks.contexts import PersistContext, RunContext
from covo_fsm.machine.events import HistoryAppend, HistoryReplace
from covo_fsm.messages import Message, ToolResult
from covo_fsm.runtime.results import WITHHELD
from covo_fsm.runtime.scope import Scope, as_run_error

if TYPE_CHECKING:
    from covo_fsm.runtime.state import RunState


class _Append(Scope):
    __slots__ = ("prompt_id", "reached_store")
    context: PersistContext[Any]
    prompt_id: str | None
    reached_store: bool

    async def guard(self, name: str) -> None:
        with self.run.stop.patient():
            await self._run_guards(name)

    async def write(self, event: HistoryAppend) -> HistoryAppend:
        message = self.context._message
        if message.role == "user" or (message is not event.message and message.role == "tool"):
            self.run.require_sendable(message)  # a hook may have changed it since it was checked
        self.reached_store = True
        await self.run.session.append(message, self.run.run_id, self.prompt_id)
        self.context._status = "completed"
        return event if message is event.message else HistoryAppend(message)


class _Replace(Scope):
    __slots__ = ()

    async def write(self, event: HistoryReplace) -> HistoryReplace:
        await self.run.session.replace(event.messages)
        self.run.history = self.run.session.history
        return event


async def append(
    run: "RunState",
    message: Message,
    guarded: bool = True,
    if_unwritten: Callable[[], None] | None = None,
    prompt_id: str | None = None,
) -> Message | None:
    """Store a message, and return it as stored. If that fails, stop the run and return `None`.

    A refused tool result would leave its call open, so a neutral one stands in for it.
    """
    scope = _Append(run, PersistContext(run, message), None, None if guarded else {})
    scope.prompt_id, scope.reached_store = prompt_id, False
    try:
        await _wait_for_turn(run)
        try:
            await scope.open(HistoryAppend(message))
        finally:
            run.writing.release()
    except BaseException as error:
        run.stop.request(as_run_error(error))
        if scope.reached_store and if_unwritten:
            if_unwritten()
        if guarded and not scope.reached_store and isinstance(message, ToolResult):
            neutral = ToolResult(message.call_id, message.name, WITHHELD, is_error=True)
            return await append(run, neutral, guarded=False)
        return None
    if run.session.state_error:
        run.stop.request(run.session.state_error)
    return scope.context._message


async def _wait_for_turn(run: "RunState") -> None:
    while True:
        try:
            await run.writing.acquire()
            return
        except asyncio.CancelledError as error:  # from outside; the message must be stored even so
            run.stop.request(error)


async def replace(run: "RunState", messages: Sequence[Message]) -> None:
    """Replace the whole history."""
    if not isinstance(messages, list | tuple):
        raise InvalidHistory(f"expected a list of messages, got {type(messages).__name__}")
    if run.writing.locked():
        raise UsageError("the history cannot be replaced while a message is being stored")

    async def write() -> None:
        async with run.writing:
            event = HistoryReplace(tuple(messages))
            await run.lifecycle.fire_hooked(event, _Replace(run, RunContext(run)))

    # The caller is a hook, which a stop may cancel; the write and its event must not be parted.
    task = run.loop.create_task(write())
    await wait_out(task)
    try:
        await asyncio.sleep(0)  # where a cancellation that was put off strikes
    finally:
        error = task.exception()
    if error is not None:
        raise error
