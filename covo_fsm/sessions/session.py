"""A conversation, as its records add up."""

import os
from collections import deque
from collections.abc import Collection, Iterable, Sequence
from copy import copy, deepcopy
from typing import Any, Self

import msgspec
from attrs import evolve

from covo_fsm._support.json import dumps, json_copy, loads
from covo_fsm.errors import InvalidHistory, SessionNotFound, StoreError, UsageError
from covo_fsm.messages import AssistantMessage, Message, ToolCall, ToolResult, UserMessage
from covo_fsm.result import Decision, PendingCall, SessionView
from covo_fsm.sessions import state as states
from covo_fsm.sessions.history import History
from covo_fsm.sessions.records import (
    CallRecord,
    HistoryRecord,
    InboxRecord,
    Job,
    JobsRecord,
    LimitsRecord,
    MemoryRecord,
    MessageRecord,
    ModelLimits,
    OpenCall,
    Record,
    StageRecord,
    StateChangeRecord,
    StateRecord,
    UsageRecord,
    decode,
)
from covo_fsm.sessions.store import Journal, Store
from covo_fsm.sessions.writes import one_write
from covo_fsm.spending import Spend

MAX_SESSION_ID = 1024
REMEMBERED_PROMPT_IDS = 1000
AWAITED = "its result is awaited"
UNREADABLE = (msgspec.MsgspecError, ValueError, LookupError, TypeError, RecursionError)


def check_session_id(session_id: object, what: str = "a session id") -> None:
    """Session ids are opaque text, of a bounded length."""
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_SESSION_ID:
        raise UsageError(
            f"{what} is text of 1 to {MAX_SESSION_ID} characters, not {session_id!r:.60}"
        )


class Session:
    """One conversation. With no journal, nothing of it is written.

    The history, open calls, jobs, stage and memory change only by records, which are written first.
    `state`, `inbox`, `limits` and `spent` are changed in place, and are written with the next one.
    """

    def __init__(self, messages: Iterable[Message] = (), id: str | None = None) -> None:
        self.id = id
        self.history = History(messages)
        self.calls = {id: OpenCall(id, "started", _new_id()) for id in self.history.open_calls}
        self.jobs: dict[str, Job] = {}
        self.spent: list[Spend] = []
        self.prompt_ids: deque[str] = deque(maxlen=REMEMBERED_PROMPT_IDS)
        self.state: dict[str, Any] = {}
        self.inbox: list[UserMessage] = []  # steering that is accepted, and not yet in the history
        self.limits: dict[str, ModelLimits] = {}  # by model
        self.stage: str | None = None
        self.memory: dict[str, dict[str, Any]] = {}  # of rules, by name and then by key
        self.size = 0  # of its journal since the last checkpoint, in bytes
        self.is_scratch = False  # whether its id lasts only as long as a call of a sub-agent
        self.state_error: UsageError | None = None
        # Ids that were ever pending. If one came back, a late decision could hit a new call.
        self.asked: set[str] = set()
        self._journal: Journal | None = None
        self._first: list[Record] = []  # to go before whatever is written next
        self._stored = b"{}", InboxRecord(()), LimitsRecord(())
        self._spent_stored = 0

    # Reading

    @classmethod
    def of(cls, lines: Iterable[bytes | str], session_id: str) -> Self:
        """What some encoded records add up to. Raises `StoreError`."""
        session = cls(id=session_id)
        session.read_on(lines)
        return session

    def read_on(self, lines: Iterable[bytes | str], already_read: int = 0) -> None:
        """Add encoded records to those that it was read from. Raises `StoreError`."""
        for number, line in enumerate(lines, already_read + 1):
            try:
                self._apply(decode(line))
                self.size += len(line)
            except UNREADABLE as error:
                problem = "it is nested too deep" if type(error) is RecursionError else error
                where = f"record {number} of session {self.id!r}"
                raise StoreError(f"cannot read {where}: {problem}") from None
        places = range(len(self.history.messages))
        for model, limits in list(self.limits.items()):  # what is dropped can be found again
            if not all(place in places for place in limits.stripped + limits.withheld):
                del self.limits[model]
        self._stored = dumps(self.state), *self._inbox_and_limits()
        self._spent_stored = len(self.spent)

    def __copy__(self) -> Self:
        """A session as it was read, to be changed apart from this one."""
        other = object.__new__(type(self))
        vars(other).update({name: copy(value) for name, value in vars(self).items()})
        other.state = loads(self._stored[0])
        other.memory = {rule: values.copy() for rule, values in self.memory.items()}
        if self.calls or self.jobs:  # tools are given what is in these
            other.calls, other.jobs = deepcopy((self.calls, self.jobs))
        return other

    def _apply(self, record: Record) -> None:
        match record:
            case MessageRecord(message, run_id, had_deps, prompt_ids, spent):
                self.history.append(message)
                self.spent += spent
                self.prompt_ids += prompt_ids
                if type(message) is ToolResult:
                    del self.calls[message.call_id]
                elif isinstance(message, AssistantMessage):
                    ids = self.history.open_calls
                    self.calls = {id: OpenCall(id, "started", run_id, had_deps) for id in ids}
            case CallRecord(call):
                if call.id not in self.calls:
                    raise InvalidHistory(f"{call.id!r} is not an open call")
                self.calls[call.id] = call
                if call.state not in ("waiting", "held", "started"):
                    self.asked.add(call.id)
            case HistoryRecord(messages, asked, prompt_ids):
                self.history = History(messages)
                self.history.call_ids.update(asked)
                self.calls = {id: OpenCall(id, "started") for id in self.history.open_calls}
                self.prompt_ids += prompt_ids
                self.asked = set(asked)
            case StateRecord(state):
                self.state = state
            case StateChangeRecord(changes):
                states.apply(changes, self.state)
            case InboxRecord(inbox):
                self.inbox = list(inbox)
            case LimitsRecord(limits):
                self.limits = {each.model: each for each in limits}
            case StageRecord(stage):
                self.stage = stage or None
            case MemoryRecord(news):
                for rule, values in news.items():
                    self._remember(rule, values)
            case JobsRecord(jobs):
                self.jobs = {id: job for id, job in (self.jobs | jobs).items() if job}
            case UsageRecord(requests):
                self.spent += requests

    def _remember(self, rule: str, values: dict[str, Any] | None) -> None:
        known = self.memory.setdefault(rule, {})
        for key, value in (values or {}).items():
            known[key] = value
            if value is None:
                del known[key]
        if values is None or not known:
            del self.memory[rule]

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for a decision or a result."""
        awaited = (_pending(job.call, job.record) for job in self.jobs.values())
        return (*awaited, *(each for call in self.calls.values() for each in self.pending_in(call)))

    def pending_in(self, record: OpenCall) -> list[PendingCall]:
        """An open call, if it is pending; or the pending calls of a tool that has paused."""
        if record.state == "paused" and record.inner:
            return [evolve(call, id=f"{record.id}/{call.id}") for call in record.inner.calls]
        if record.state not in ("pending", "approved", "rejected", "deferred"):
            return []
        return [_pending(self.history.open_calls[record.id], record)]

    @property
    def decisions(self) -> dict[str, Decision]:
        """The decisions on record, by the ids in `pending`."""
        return decisions_in(self.calls.values())

    @property
    def has_unsaved_state(self) -> bool:
        """Whether the next commit would write a change to `state`, or find it not to be JSON."""
        is_stored = self._journal is not None
        return is_stored and (self._snapshot() != self._stored[0] or bool(self.state_error))

    def require_messages(self) -> None:
        """Raise unless there is a conversation to go on from."""
        if self.history.messages:
            return
        if self.id is None:
            raise UsageError("give a prompt, or a session_id or history to go on from")
        raise SessionNotFound(f"session {self.id!r} has no messages to go on from")

    def view(self) -> SessionView:
        """What applications see of the session."""
        prompt_ids = tuple(filter(None, self.prompt_ids))
        messages = tuple(self.history.messages)
        spent = tuple(self.spent)
        return SessionView(messages, self.state, self.pending, prompt_ids, self.stage, spent)

    # Writing

    def write_to(self, journal: Journal, is_scratch: bool) -> None:
        """From now on, write to the journal that it was read from."""
        self._journal, self.is_scratch = journal, is_scratch

    def begin_in(self, stage: str) -> None:
        """Give the session its first stage, unless it has one. That alone is not written."""
        if self.stage is None:
            self.stage, self._first = stage, [StageRecord(stage)]

    async def append(
        self,
        message: Message,
        *,
        prompt_id: str | None = None,
        run_id: str = "",
        had_deps: bool = False,
        waiting: Collection[str] = (),
        also: Iterable[Record] = (),
    ) -> None:
        """Add a message.

        Args:
            prompt_id: Of a prompt; "" if it has none.
            run_id: Of a reply with calls: the run that made it.
            had_deps: Whether that run has `deps`.
            waiting: The calls that will not start without another write.
            also: Records for the same write.
        """
        # A prompt without an id is noted only to show that the last id is outdated.
        follows_an_id = prompt_id == "" and self.prompt_ids and self.prompt_ids[-1]
        ids = (prompt_id or "",) if prompt_id or follows_an_id else ()
        calls = [CallRecord(OpenCall(id, "waiting", run_id, had_deps)) for id in waiting]
        await self.commit(MessageRecord(message, run_id, had_deps, ids), *calls, *also)

    async def update(self, *calls: OpenCall, also: Iterable[Record] = ()) -> None:
        """Put news of open calls on record."""
        news = [CallRecord(call) for call in calls if call != self.calls[call.id]]
        await self.commit(*news, *also)

    async def commit(self, *records: Record) -> None:
        """Write records in one step with all that has been changed in place. Then apply them."""
        if self._journal is not None:
            now = self._snapshot(), *self._inbox_and_limits()
            changed = [] if now == self._stored else self._changes_to(*now)
            spent = tuple(self.spent[self._spent_stored :])
            if written := [*(_with_spent(records, spent) if spent else records), *changed]:
                lines = await one_write((*self._first, *written), self.size)
                await self._journal.append(lines)
                self._first, self.size = [], self.size + sum(map(len, lines))
            self._spent_stored += len(spent)
            self._stored = now
        for record in records:
            self._apply(record)

    def _changes_to(self, state: bytes, *others: Record) -> list[Record]:
        records = [record for record in others if record not in self._stored]
        if state != self._stored[0]:
            changes = states.changes_between(self._stored[0], state)
            records.append(StateChangeRecord(changes) if changes else StateRecord(loads(state)))
        return records

    async def replace(self, messages: Sequence[Message]) -> None:
        """Replace the history. Calls that are open must stay so."""
        history = History(messages)
        if not messages:
            raise InvalidHistory("a new history needs a message; to erase all, delete the session")
        if history.open_calls != self.history.open_calls:
            raise InvalidHistory("a new history must leave open exactly the calls that are open")
        limits = {name: self._moved(each, messages) for name, each in self.limits.items()}
        outdated = ("",) if self._loses_last_exchange(messages) else ()
        await self._checkpoint(history, limits, outdated)
        history.call_ids |= self.history.call_ids  # within one run, an id is a call's key
        self.history, self.limits = history, limits
        self.prompt_ids += outdated

    def _loses_last_exchange(self, messages: Sequence[Message]) -> bool:
        """If so, the latest `prompt_id` must not get the answer that is then the last."""
        old = self.history.messages
        if not (self.prompt_ids and self.prompt_ids[-1]) or len(messages) >= len(old):
            return False
        prompt = next((each for each in reversed(old) if each.role == "user"), None)
        return messages[-1] is not old[-1] and all(each is not prompt for each in messages)

    def _moved(self, limits: ModelLimits, messages: Sequence[Message]) -> ModelLimits:
        """The limits, with each message that a new history keeps at its new place."""

        def moved(places: Iterable[int]) -> tuple[int, ...]:
            marked = list(map(self.history.messages.__getitem__, places))
            return tuple(place for place, message in enumerate(messages) if message in marked)

        stripped, withheld = moved(limits.stripped), moved(limits.withheld)
        return evolve(limits, found_at=len(messages), stripped=stripped, withheld=withheld)

    async def become(self, records: Sequence[Record]) -> None:
        """Replace the whole session with what these records add up to, in one write."""
        assert self._journal is not None and self.id is not None
        lines = await one_write(records)
        other = self.of(lines, self.id)
        await self._journal.append(lines, checkpoint=True)
        vars(self).update(vars(other) | {"_journal": self._journal})

    async def keep(self, store: Store) -> None:
        """Hold a new session in a store, and write all of this conversation to it."""
        session_id = _new_id()
        self._journal = await store.open(session_id)
        await self._checkpoint(self.history, self.limits)
        self.id = session_id

    async def _checkpoint(
        self, history: History, limits: dict[str, ModelLimits], prompt_ids: tuple[str, ...] = ()
    ) -> None:
        if self._journal is not None:
            now = self._snapshot(), *self._inbox_and_limits(limits)
            spent = len(self.spent)
            lines = await one_write(self._restated(history, *now, prompt_ids))
            await self._journal.append(lines, checkpoint=True)
            self._stored, self._first, self._spent_stored = now, [], spent
            self.size = sum(map(len, lines))

    def records(self) -> list[Record]:
        """The fewest records that add up to this session."""
        return self._restated(self.history, self._snapshot(), *self._inbox_and_limits())

    def _restated(
        self,
        history: History,
        state: bytes,
        inbox: InboxRecord,
        limits: LimitsRecord,
        prompt_ids: tuple[str, ...] = (),
    ) -> list[Record]:
        others = (
            inbox,
            limits,
            StageRecord(self.stage or ""),
            MemoryRecord(dict(self.memory)),
            JobsRecord(dict(self.jobs)),
            UsageRecord(tuple(self.spent)),
        )
        carried = tuple(sorted(self.asked)), (*self.prompt_ids, *prompt_ids)
        return [
            HistoryRecord(tuple(history.messages), *carried),
            *map(CallRecord, self.calls.values()),
            StateRecord(loads(state)),
            *(record for record in others if record.data),
        ]

    def _inbox_and_limits(
        self, limits: dict[str, ModelLimits] | None = None
    ) -> tuple[InboxRecord, LimitsRecord]:
        return InboxRecord(tuple(self.inbox)), LimitsRecord(tuple((limits or self.limits).values()))

    def _snapshot(self) -> bytes:
        """Bad state must not cost the message that is written with it, so it is only noted."""
        try:
            return states.snapshot(self.state, self._stored[0])
        except UsageError as error:
            self.state_error = self.state_error or error
            return self._stored[0]

    async def close(self) -> None:
        """Let the session go."""
        if self._journal is not None:
            await self._journal.close()


def _with_spent(records: Sequence[Record], spent: tuple[Spend, ...]) -> list[Record]:
    if records and isinstance(records[0], MessageRecord):
        return [evolve(records[0], spent=spent), *records[1:]]
    return [*records, UsageRecord(spent)]


def _pending(call: ToolCall, record: OpenCall) -> PendingCall:
    shown = json_copy(call.arguments if record.arguments is None else record.arguments)
    if record.state == "deferred":
        return PendingCall(call.id, call.name, shown, AWAITED, "result", json_copy(record.data))
    return PendingCall(call.id, call.name, shown, record.reason)


def decisions_in(calls: Iterable[OpenCall]) -> dict[str, Decision]:
    """The decisions on some open calls, and on the calls inside them, by the ids in `pending`."""
    found: dict[str, Decision] = {}
    for call in calls:
        if call.decision:
            found[call.id] = call.decision
        if call.inner:
            found |= {f"{call.id}/{id}": each for id, each in call.inner.decisions.items()}
    return found


def _new_id() -> str:
    return os.urandom(16).hex()
