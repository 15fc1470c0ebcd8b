"""Whole sessions: as text, to back one up or move it, and made from data."""

from codecs import BOM_UTF8
from collections.abc import Iterable, Mapping
from typing import Any

from covo_fsm._support.json import loads
from covo_fsm.errors import InvalidFormat, InvalidHistory, SessionNotFound, StoreError, UsageError
from covo_fsm.messages import Message
from covo_fsm.sessions.chat_form import from_chat_completions
from covo_fsm.sessions.records import Record, encode
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store
from covo_fsm.sessions.writes import one_write

SessionData = str | bytes | Iterable[Record | str | bytes]
LINES = "lines"  # in an export's first record. Any start of a journal would pass for a session.


async def export_session(store: Store, session_id: str) -> str:
    """A session as JSON Lines: its history, state, open calls, decisions and steering.

    Raises:
        SessionNotFound: The store has no such session.
    """
    check_session_id(session_id)
    if not (lines := await store.read(session_id)):
        raise SessionNotFound(f"there is no session {session_id!r}")
    first, *rest = (encode(record).decode() for record in Session.of(lines, session_id).records())
    counted = f'{{"{LINES}":{1 + len(rest)},{first.removeprefix("{")}'
    return "".join(f"{line}\n" for line in (counted, *rest))


async def import_session(store: Store, session_id: str, data: SessionData) -> None:
    """Make a new session, in one write.

    Args:
        store: Where to make it.
        session_id: Its id, which need not be the one that it had.
        data: What `export_session` gave, whole or by lines; or records.

    Raises:
        InvalidFormat: The data is not that of a session.
        UsageError: The store has a session with this id.
    """
    check_session_id(session_id)
    if not isinstance(data, Iterable):
        raise InvalidFormat(f"expected an export's text, or records, not {type(data).__name__}")
    items = [data] if isinstance(data, str | bytes) else data
    lines = [line for item in items for line in _as_bytes(item).splitlines() if line.strip()]
    if not lines:
        raise InvalidFormat("there are no records to import")
    if not lines[0].lstrip().startswith(b"{"):
        raise InvalidFormat(f"expected records as JSON Lines, not {lines[0]!r:.40}")
    try:
        session = Session.of(lines, session_id)
    except StoreError as error:
        raise InvalidFormat(str(error)) from None
    if (due := loads(lines[0]).get(LINES, len(lines))) != len(lines):
        raise InvalidFormat(f"the export had {due!r:.20} lines, and this copy has {len(lines)}")
    await write_new(store, session_id, session.records())


async def create_session(
    store: Store, session_id: str, messages: Iterable[Any], state: Mapping[str, Any] | None
) -> None:
    """See `Agent.create_session`."""
    if isinstance(messages, str | Mapping) or not isinstance(messages, Iterable):
        raise InvalidHistory(f"expected a list of messages, got {type(messages).__name__}")
    if not isinstance(state, Mapping | None):
        raise UsageError(f"state is a dict, not {type(state).__name__}")
    listed = list(messages)
    is_chat = not all(isinstance(each, Message) for each in listed)
    session = Session(from_chat_completions(listed) if is_chat else listed)
    session.state = dict(state or {})
    records = session.records()
    if session.state_error:
        raise session.state_error
    await write_new(store, session_id, records)


async def write_new(store: Store, session_id: str, records: Iterable[Record]) -> None:
    """Write a whole session in one step. Raises `UsageError` if there is one with this id."""
    check_session_id(session_id)
    lines = await one_write(list(records))
    journal = await store.open(session_id)
    try:
        if journal.records:
            raise UsageError(f"session {session_id!r} exists already; delete it first")
        await journal.append(lines, checkpoint=True)
    finally:
        await journal.close()


def _as_bytes(item: object) -> bytes:
    if isinstance(item, Record):
        return encode(item)
    if not isinstance(item, str | bytes):
        raise InvalidFormat(f"expected records or lines of an export, not {type(item).__name__}")
    line = item.encode(errors="replace") if isinstance(item, str) else item
    return line.removeprefix(BOM_UTF8)
