"""A run's changes to its session. They go one at a time: guard, write, event."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any

from covo_fsm._support.threads import uninterrupted
from covo_fsm.errors import Deny, InvalidHistory, UsageError
from covo_fsm.hooks.chain import Hook, pay_back, run_guards, status_of
from covo_fsm.hooks.contexts import PersistContext, RunContext
from covo_fsm.machine.dispatch import take
from covo_fsm.machine.events import HistoryAppend, HistoryReplace
from covo_fsm.machine.table import PERSIST, Phase
from covo_fsm.messages import AssistantMessage, Message, ToolResult, UserMessage
from covo_fsm.result import Status
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.scope import Scope, as_run_error
from covo_fsm.sessions.records import OpenCall, Record
from covo_fsm.tools.notes import WITHHELD

Also = Callable[[Message], Sequence[Record]]  # more for the write, given what is stored


class _Append(Scope):
    """The `history_append` edge of one message."""

    __slots__ = ("also", "details", "message", "reached_store")
    context: PersistContext[Any]

    def __init__(
        self,
        run: Run,
        message: Message,
        guarded: bool = True,
        also: Also | None = None,
        **details: Any,
    ) -> None:
        super().__init__(run, PersistContext(run, message), None, None if guarded else {})
        self.message = message
        self.also = also
        self.details = details
        self.reached_store = False

    async def guard(self, phase: Phase) -> bool:
        with self.run.stop.patient():
            await self._run_guards(phase)
        return True

    async def write(self, event: HistoryAppend) -> HistoryAppend:
        message = self.context._message
        if message.role == "user" or (message is not event.message and message.role == "tool"):
            self.run.config.require_sendable(message)  # a hook may have changed it since the check
        self.reached_store = True
        also = self.also(message) if self.also else ()
        await self.run.session.append(message, also=also, **self.details)
        self.context._status = "completed"
        return event if message is event.message else HistoryAppend(message)


class _Replace(Scope):
    __slots__ = ("change",)

    def __init__(self, run: Run, change: Callable[[], Awaitable[None]]) -> None:
        super().__init__(run, RunContext(run))
        self.change = change

    async def write(self, event: HistoryReplace) -> HistoryReplace:
        await self.change()
        return HistoryReplace(tuple(self.run.session.history.messages))


class Recorder:
    """The only writer of a run's session.

    A method that stores a message returns it as the persist hooks left it. If it could not be
    stored, the method stops the run and returns `None`.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._lock = asyncio.Lock()

    async def prompt(self, prompt: UserMessage, prompt_id: str) -> None:
        """Store the run's prompt."""
        await self._append(_Append(self._run, prompt, prompt_id=prompt_id))

    async def steering(self, count: int) -> None:
        """Move messages from the inbox to the history. While a call is open, they stay."""
        session = self._run.session
        for _ in range(0 if session.calls else count):
            append = _Append(self._run, session.inbox.pop(0))  # first, so that one commit moves it
            if not await self._append(append) and append.reached_store:
                session.inbox.insert(0, append.message)  # type: ignore[arg-type]

    async def reply(
        self, reply: AssistantMessage, waiting: Collection[str]
    ) -> AssistantMessage | None:
        """Store a reply. Its calls count as started, except those that are `waiting`."""
        run = self._run
        origin: Any = {"run_id": run.run_id, "had_deps": run.deps is not None, "waiting": waiting}
        stored = await self._append(_Append(run, reply, **origin if reply.tool_calls else {}))
        return stored if isinstance(stored, AssistantMessage) else None

    async def result(self, result: ToolResult, also: Also | None = None) -> ToolResult | None:
        """Store a result. A refused one would leave its call open, so a neutral one stands in."""
        append = _Append(self._run, result, also=also)
        stored = await self._append(append)
        if not stored and not append.reached_store:
            neutral = ToolResult(result.call_id, result.name, WITHHELD, is_error=True)
            stored = await self._append(_Append(self._run, neutral, guarded=False, also=also))
        return stored if isinstance(stored, ToolResult) else None

    async def _append(self, append: _Append) -> Message | None:
        await self._take_turn()
        try:
            await append.open(HistoryAppend(append.message))
        except BaseException as error:
            self._run.stop.request(as_run_error(error))
            return None
        finally:
            self._end_turn()
        return append.context._message

    async def tell(self, note: UserMessage | None, news: Callable[[], Sequence[Record]]) -> None:
        """Commit `news`, with a note that the model gets in its next request. Raises on failure."""
        inbox = self._run.session.inbox
        if note:
            if note in inbox:  # so that it stays short
                inbox.remove(note)
            inbox.append(note)
        try:
            await self.save(news=news)
        except BaseException:
            if note:
                inbox.remove(note)
            raise

    async def as_stored(self, message: Message, status: Status = "completed") -> Message | None:
        """What the persist hooks make of a message that is kept elsewhere than in the history.

        If they accept it, their after-halves see this `status`.
        """
        context, owed = PersistContext(self._run, message), list[Hook]()
        try:
            await run_guards(self._run.config.chain.phases.get(PERSIST, ()), context, owed)
            context._ended(status, None)
        except Exception as refusal:
            context._ended(status_of(refusal), refusal)
            self._run.stop.request(as_run_error(refusal))
        await pay_back(owed, context, self._run.stop.request)
        return None if context.error else context.message

    async def save(self, *calls: OpenCall, news: Callable[[], Sequence[Record]] = tuple) -> None:
        """Commit any change to the state, with open calls and other `news`.

        A failure stops the run as well as being raised, or it could pass for that of a tool.
        """
        await self._take_turn()
        try:
            await self._run.session.update(*calls, also=news())
        except Exception as error:
            if not isinstance(error, Deny):  # a rule's answer, from `news`
                self._run.stop.request(error)
            raise
        finally:
            self._end_turn()

    async def replace(self, messages: Sequence[Message]) -> None:
        """Replace the whole history."""
        if not isinstance(messages, list | tuple):
            raise InvalidHistory(f"expected a list of messages, got {type(messages).__name__}")
        await self._replace(partial(self._run.session.replace, tuple(messages)))

    async def become(self, records: Sequence[Record]) -> None:
        """Replace the whole session."""
        await self._replace(partial(self._run.session.become, records))

    async def _replace(self, change: Callable[[], Awaitable[None]]) -> None:
        if self._lock.locked():
            raise UsageError("the history cannot be replaced while a message is being stored")

        async def write() -> None:
            async with self._lock:
                await take(self._run.lifecycle, HistoryReplace(), _Replace(self._run, change))

        # The caller is a hook, which a stop may cancel; the write and its event must not be parted.
        await uninterrupted(write())

    async def _take_turn(self) -> None:
        while True:
            try:
                await self._lock.acquire()
                return
            except asyncio.CancelledError as error:  # from outside; the write must be made even so
                self._run.stop.request(error)

    def _end_turn(self) -> None:
        self._lock.release()
        if error := self._run.session.state_error:
            self._run.stop.request(error)
