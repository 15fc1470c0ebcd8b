"""A conversation, and the journal records that it is written as and read from."""

import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
from attrs import evolve, frozen

from covo_fsm._support.json import MAX_DEPTH, bounded, dumps, json_copy, loads
from covo_fsm.errors import CovoError, InvalidFormat, InvalidHistory, StoreError, UsageError
from covo_fsm.machine.converter import structure, unstructure
from covo_fsm.messages import AssistantMessage, Message, ToolResult, UserMessage
from covo_fsm.result import Approve, Decision, PendingCall, Reject, Resumption
from covo_fsm.sessions.history import History
from covo_fsm.sessions.store import Journal, Store

RECORD_FORMAT = 1
MAX_SESSION_ID = 1024
REMEMBERED_PROMPT_IDS = 1000


@frozen
class OpenCall:
    """What is on record about a call that has no result.

    Law 8 rests on this: only while `pending` is set is it certain that the call is not running.
    """

    id: str
    run_id: str  # of the run that stored the call
    pending: str | None = None
    approval: Approve | None = None
    rejection: Reject | None = None
    interrupted: bool = False  # it may have run before it became pending
    inner: Resumption | None = None  # it has run in part, and calls of its own are pending

    @property
    def decision(self) -> Decision | None:
        return self.rejection or self.approval


def check_session_id(session_id: object, what: str = "a session id") -> None:
    """Session ids are opaque text, of a bounded length."""
    if not isinstance(session_id, str) or not 0 < len(session_id) <= MAX_SESSION_ID:
        raise UsageError(
            f"{what} is text of 1 to {MAX_SESSION_ID} characters, not {session_id!r:.60}"
        )


def _record(kind: str, data: Any, **more: Any) -> bytes:
    given = {key: value for key, value in more.items() if value}
    return dumps({"v": RECORD_FORMAT, "kind": kind, **given, "data": data})


def _storable(value: Any, cls: Any) -> Any:
    """A value as a record's data. One that could not be read back would ruin its session."""
    data = unstructure(value, brief=True)
    try:
        structure(data, cls)
    except InvalidFormat as error:
        raise UsageError(f"cannot store a {type(value).__name__}: {error}") from None
    return data


class Session:
    """History, state and open calls. Each change is written first, and only then made.

    With no journal, nothing is written.
    """

    def __init__(self, history: Iterable[Message] = ()) -> None:
        self.id: str | None = None
        self.journal: Journal | None = None
        self.history = History(history)
        self.calls = {id: OpenCall(id, os.urandom(16).hex()) for id in self.history.open_calls}
        # Ids that were ever pending. If one came back, a late decision could hit a new call.
        self._asked: set[str] = set()
        self.state: dict[str, Any] = {}
        self.inbox: list[UserMessage] = []  # steering that is accepted, and not yet in the history
        self.prompt_ids: deque[str] = deque(maxlen=REMEMBERED_PROMPT_IDS)
        self.state_error: UsageError | None = None
        self._stored_state = b"{}"
        self._stored_inbox: list[UserMessage] = []

    @classmethod
    async def open(cls, store: Store, session_id: str) -> "Session":
        """Hold a session for a run."""
        check_session_id(session_id)
        journal = await store.open(session_id)
        try:
            session = cls._fold(session_id, journal.records)
        except BaseException:
            await journal.close()
            raise
        session.journal = journal
        return session

    @classmethod
    async def read(cls, store: Store, session_id: str) -> "Session":
        """Look at a session without holding it."""
        check_session_id(session_id)
        return cls._fold(session_id, await store.read(session_id))

    @classmethod
    def _fold(cls, session_id: str, records: Sequence[bytes]) -> "Session":
        session = cls()
        session.id = session_id
        for number, text in enumerate(records, 1):
            try:
                session._apply(loads(text))
            except (CovoError, msgspec.MsgspecError, ValueError, LookupError, TypeError) as error:
                raise StoreError(
                    f"cannot read record {number} of session {session_id!r}: {error}"
                ) from None
            except RecursionError:
                raise StoreError(f"record {number} of {session_id!r} is nested too deep") from None
        session._stored_state, session._stored_inbox = dumps(session.state), list(session.inbox)
        return session

    def _apply(self, record: dict[str, Any]) -> None:
        if record["v"] != RECORD_FORMAT:
            raise StoreError(f"it has format {record['v']!r:.20}; upgrade covo-fsm to read it")
        kind, data = record["kind"], record["data"]
        if "prompt_ids" in record:
            self.prompt_ids += structure(record["prompt_ids"], tuple[str, ...])
        if kind == "message":
            self._add(structure(data, Message), str(record.get("run", "")))
        elif kind == "history":
            self.history = History(structure(data, tuple[Message, ...]))
            self.calls = {id: OpenCall(id, "") for id in self.history.open_calls}
            self._asked = set(structure(record.get("asked", ()), tuple[str, ...]))
            self.history.call_ids |= self._asked
        elif kind == "call":
            call: OpenCall = structure(data, OpenCall)
            if call.id not in self.calls:
                raise StoreError(f"{call.id!r} is not an open call")
            self._note(call)
        elif kind == "state":
            self.state = structure(data, dict[str, Any])
        elif kind == "inbox":
            self.inbox = list(structure(data, tuple[UserMessage, ...]))
        else:
            raise StoreError(f"its kind, {kind!r:.20}, is unknown")

    def _add(self, message: Message, run_id: str) -> None:
        self.history.append(message)
        if type(message) is ToolResult:
            del self.calls[message.call_id]
        elif isinstance(message, AssistantMessage):
            self.calls = {call.id: OpenCall(call.id, run_id) for call in message.tool_calls}

    @property
    def pending(self) -> tuple[PendingCall, ...]:
        """The calls that wait for a decision."""
        return tuple(call for record in self.calls.values() for call in self._pending_in(record))

    def _pending_in(self, record: OpenCall) -> list[PendingCall]:
        if record.pending is None:
            return []
        if record.inner is not None:
            return [evolve(call, id=f"{record.id}/{call.id}") for call in record.inner.calls]
        call = self.history.open_calls[record.id]
        return [PendingCall(call.id, call.name, json_copy(call.arguments), record.pending)]

    @property
    def decisions(self) -> dict[str, Decision]:
        """The decisions on record, by the ids in `pending`."""
        found = {id: call.decision for id, call in self.calls.items() if call.decision}
        for id, call in self.calls.items():
            if call.inner is not None:
                found |= {f"{id}/{inner}": each for inner, each in call.inner.decisions.items()}
        return found

    def tool_of(self, pending_id: str) -> str:
        """The name of the tool that runs if this pending call is approved."""
        calls = self.history.open_calls
        return (
            calls.get(pending_id)
            or next(c for id, c in calls.items() if pending_id.startswith(f"{id}/"))
        ).name

    async def decide(self, decisions: Mapping[str, Decision]) -> None:
        """Put decisions on record, given by the ids in `pending`."""
        changed = []
        for record in self.calls.values():
            mine = {c.id: decisions[c.id] for c in self._pending_in(record) if c.id in decisions}
            if mine and (inner := record.inner):
                new = {id.removeprefix(f"{record.id}/"): each for id, each in mine.items()}
                changed.append(evolve(record, inner=evolve(inner, decisions=inner.decisions | new)))
            elif isinstance(decision := mine.get(record.id), Approve):
                changed.append(evolve(record, approval=decision, rejection=None))
            elif decision is not None:
                changed.append(evolve(record, approval=None, rejection=decision))
        await self.update(*changed)

    async def append(self, message: Message, run_id: str, prompt_id: str | None = None) -> None:
        """Add a message."""
        # "" is a prompt without an id. It is noted only to show that the last id is outdated.
        follows_an_id = prompt_id == "" and self.prompt_ids and self.prompt_ids[-1]
        ids = [prompt_id or ""] if prompt_id or follows_an_id else []
        if self.journal is not None:
            # Only a reply with calls needs its run on record: it makes their idempotency keys.
            run = run_id if getattr(message, "tool_calls", None) else None
            await self.save(
                _record("message", _storable(message, Message), run=run, prompt_ids=ids)
            )
        self._add(message, run_id)
        self.prompt_ids += ids

    async def update(self, *calls: OpenCall) -> None:
        """Put news of open calls on record."""
        if self.journal is not None:
            await self.save(*(_record("call", _storable(call, OpenCall)) for call in calls))
        for call in calls:
            self._note(call)

    def _note(self, call: OpenCall) -> None:
        self.calls[call.id] = call
        self._asked.add(call.id)

    async def replace(self, messages: Sequence[Message]) -> None:
        """Replace the history. Calls that are open must stay so."""
        history = History(messages)
        if not messages:
            raise InvalidHistory("a new history needs a message; to erase all, delete the session")
        if history.open_calls != self.history.open_calls:
            raise InvalidHistory("a new history must leave open exactly the calls that are open")
        if self.journal is not None:
            await self._checkpoint(history)
        history.call_ids |= self.history.call_ids  # within one run, an id is a call's key
        self.history = history

    async def keep(self, store: Store) -> None:
        """Give a conversation without a session an id, and store all of it."""
        session_id = os.urandom(16).hex()
        self.journal = await store.open(session_id)
        await self._checkpoint(self.history)
        self.id = session_id

    async def _checkpoint(self, history: History) -> None:
        carried = {"asked": sorted(self._asked), "prompt_ids": list(self.prompt_ids)}
        messages = _record("history", [_storable(m, Message) for m in history.messages], **carried)
        calls = (_record("call", unstructure(call, brief=True)) for call in self.calls.values())
        await self.save(messages, *calls, checkpoint=True)

    async def save(self, *records: bytes, checkpoint: bool = False) -> None:
        """Commit records, together with any change to the state or the inbox."""
        if self.journal is None:
            return
        batch, state, inbox = list(records), self._encoded_state(), list(self.inbox)
        if checkpoint or state != self._stored_state:
            batch.append(_record("state", msgspec.Raw(state)))
        if checkpoint or inbox != self._stored_inbox:
            batch.append(_record("inbox", [unstructure(message, brief=True) for message in inbox]))
        if batch:
            await self.journal.append(batch, checkpoint=checkpoint)
        self._stored_state, self._stored_inbox = state, inbox

    def _encoded_state(self) -> bytes:
        """Bad state must not cost the message that is written with it, so it is only noted."""
        try:
            encoded = dumps(self.state)
            if encoded == self._stored_state or bounded(loads(encoded)) == self.state:
                return encoded
            key = next(k for k, v in self.state.items() if loads(dumps({k: v})) != {k: v})
            culprit = f"context.state[{key!r}]"
        except (TypeError, ValueError, RecursionError, msgspec.MsgspecError, StopIteration):
            culprit = "context.state"
        self.state_error = self.state_error or UsageError(
            f"{culprit} is not JSON data: use text keys, and dict, list, str, int, float or None"
            f", at most {MAX_DEPTH} levels deep"
        )
        return self._stored_state

    async def close(self) -> None:
        """Let the session go."""
        if self.journal is not None:
            await self.journal.close()
