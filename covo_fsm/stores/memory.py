"""Sessions in this process's memory."""

import threading
from collections import OrderedDict
from collections.abc import Sequence

from attrs import define

from covo_fsm._support.log import log
from covo_fsm.errors import SessionBusy, StoreError, UsageError

RESERVE_BYTES = 256 * 2**20  # beyond `max_bytes`, for the runs that are under way
WARNING_SHARE = 0.8
ADVICE = "delete or compact sessions, raise max_bytes, or use SQLiteStore"


class MemoryStore:
    """The default store. It never drops a session.

    `max_bytes` bounds its records. It logs a warning as it nears that. At the bound it frees what
    checkpoints have superseded, and then refuses new runs. Those under way go on, in a reserve.
    """

    def __init__(self, max_bytes: int = 256 * 2**20) -> None:
        if not isinstance(max_bytes, int | float) or max_bytes < 1:
            raise UsageError(f"max_bytes is a number of at least 1, not {max_bytes!r:.80}")
        self.max_bytes = max_bytes
        self._current = _Records()
        self._superseded = _Records()
        self._held: dict[str, _MemoryJournal] = {}
        self._has_warned = False
        self._lock = threading.Lock()

    async def open(self, session_id: str, *, skip: int = 0) -> "_MemoryJournal":
        """Hold a session."""
        with self._lock:
            self._require_free(session_id)
            journal = _MemoryJournal(self, session_id, self._current.of(session_id, skip))
            self._held[session_id] = journal
        return journal

    async def read(
        self, session_id: str, *, superseded: bool = False, skip: int = 0
    ) -> Sequence[bytes]:
        """A session's records."""
        with self._lock:
            if superseded:
                return (self._superseded.of(session_id) + self._current.of(session_id))[skip:]
            return self._current.of(session_id, skip)

    async def delete(self, session_id: str) -> None:
        """Erase a session."""
        with self._lock:
            self._require_free(session_id)
            self._current.remove(session_id)
            self._superseded.remove(session_id)

    async def sessions(self) -> list[str]:
        """The ids of all sessions."""
        with self._lock:
            return sorted(self._current.by_session)

    def _require_free(self, session_id: str) -> None:
        if session_id in self._held:
            raise SessionBusy(f"session {session_id!r} has a run in progress")

    def _add(
        self, session_id: str, records: Sequence[bytes], checkpoint: bool, limit: float
    ) -> None:
        current, superseded, size = self._current, self._superseded, _size(records)
        freed = _size(current.of(session_id)) if checkpoint else 0
        if current.size + size - freed > limit:
            raise StoreError(
                f"the MemoryStore is too full for {size} more bytes "
                f"(it holds {current.size}, and max_bytes is {self.max_bytes}): {ADVICE}"
            )
        self._warn_if_nearly_full(current.size + superseded.size, size)
        if freed:
            superseded.add(session_id, current.remove(session_id))
        current.add(session_id, records)
        while superseded.by_session and current.size + superseded.size > self.max_bytes:
            superseded.remove(next(iter(superseded.by_session)))

    def _warn_if_nearly_full(self, used: int, added: int) -> None:
        if used < self.max_bytes / 2:  # so that a store which hovers at the mark warns once
            self._has_warned = False
        if used + added >= self.max_bytes * WARNING_SHARE and not self._has_warned:
            self._has_warned = True
            log.warning(
                "the MemoryStore is nearly full, and will refuse new runs at %s bytes: %s",
                self.max_bytes,
                ADVICE,
            )


def _size(records: Sequence[bytes]) -> int:
    return sum(map(len, records))


class _Records:
    """The records of many sessions, oldest session first, and their total size."""

    def __init__(self) -> None:
        self.by_session: OrderedDict[str, list[bytes]] = OrderedDict()
        self.size = 0

    def of(self, session_id: str, skip: int = 0) -> list[bytes]:
        return self.by_session.get(session_id, [])[skip:]

    def add(self, session_id: str, records: Sequence[bytes]) -> None:
        self.by_session.setdefault(session_id, []).extend(records)
        self.size += _size(records)

    def remove(self, session_id: str) -> list[bytes]:
        records = self.by_session.pop(session_id, [])
        self.size -= _size(records)
        return records


@define(eq=False)
class _MemoryJournal:
    store: MemoryStore
    session_id: str
    records: Sequence[bytes]
    has_written: bool = False

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        store = self.store
        with store._lock:
            if store._held.get(self.session_id) is not self:
                raise StoreError(f"session {self.session_id!r} is no longer held by this run")
            if not records:
                return
            # A run writes its prompt or decisions before it acts, so refusing those loses nothing.
            # A checkpoint shrinks a session, or keeps a run that had none and has paused.
            reserve = RESERVE_BYTES if self.has_written or checkpoint else 0
            store._add(self.session_id, records, checkpoint, store.max_bytes + reserve)
            self.has_written = True

    async def close(self) -> None:
        with self.store._lock:
            if self.store._held.get(self.session_id) is self:
                del self.store._held[self.session_id]
