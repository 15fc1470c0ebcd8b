"""A whole session as text, to back it up or move it to another store."""

from codecs import BOM_UTF8
from collections.abc import Iterable

from covo_fsm.errors import InvalidFormat, SessionNotFound, StoreError
from covo_fsm.sessions.records import Record, encode
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store

SessionData = str | bytes | Iterable[Record | str | bytes]


async def export_session(store: Store, session_id: str) -> str:
    """A session as JSON Lines: its history, state, open calls, decisions and steering.

    Raises:
        SessionNotFound: The store has no such session.
    """
    check_session_id(session_id)
    if not (lines := await store.read(session_id)):
        raise SessionNotFound(f"there is no session {session_id!r}")
    records = Session.of(lines, session_id).records()
    return "".join(f"{encode(record).decode()}\n" for record in records)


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
    items = [data] if isinstance(data, str | bytes) else data
    lines = [line for item in items for line in _as_bytes(item).split(b"\n") if line.strip()]
    if not lines:
        raise InvalidFormat("there are no records to import")
    try:
        session = Session.of(lines, session_id)
    except StoreError as error:
        raise InvalidFormat(str(error)) from None
    try:
        await session.keep(store, session_id)
    finally:
        await session.close()


def _as_bytes(item: object) -> bytes:
    if isinstance(item, Record):
        return encode(item)
    if not isinstance(item, str | bytes):
        raise InvalidFormat(f"expected records or lines of an export, not {type(item).__name__}")
    line = item.encode(errors="replace") if isinstance(item, str) else item
    return line.removeprefix(BOM_UTF8)
