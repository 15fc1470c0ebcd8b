"""Getting a session from its store, without reading again what this process has read before.

In a long journal, the last record of each write has a random mark. A journal only grows between
checkpoints, so where a mark is still in its place, all before it is as it was.
"""

import inspect
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from functools import cache
from typing import Any, NamedTuple

from covo_fsm._support.process import PerProcess
from covo_fsm._support.threads import off_loop_if
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store
from covo_fsm.sessions.writes import mark_of

# A session weighs its records' bytes, and this much more for each message.
MESSAGE_WEIGHT = 1024
MOST_WEIGHT = 128 * 2**20  # of all that are kept
MOST_BYTES_ON_LOOP = 128 * 1024  # more is decoded on a thread


async def open_session(store: Store, session_id: str) -> Session:
    """Hold a session for a run."""
    check_session_id(session_id)
    reading = _Reading(store, session_id, "open")
    journal = await store.open(session_id, **reading.options)
    try:
        session = await reading.session(journal.records)
    except BaseException:
        await journal.close()
        raise
    session.write_to(journal, is_scratch=getattr(store, "is_scratch", False))
    return session


async def read_session(store: Store, session_id: str) -> Session:
    """Look at a session without holding it."""
    check_session_id(session_id)
    reading = _Reading(store, session_id, "read")
    return await reading.session(await store.read(session_id, **reading.options))


def forget_session(store: Store, session_id: str) -> None:
    """Let go of what is kept of a session."""
    _recent.value.take((id(store), session_id))


class _Known(NamedTuple):
    """What a journal's first records add up to, with their `number` and the last one's mark."""

    session: Session
    number: int = 0
    mark: bytes = b""

    @property
    def weight(self) -> int:
        return self.session.size + MESSAGE_WEIGHT * len(self.session.history.messages)

    def is_start_of(self, lines: Sequence[bytes], skipped: int) -> bool:
        place = self.number - 1 - skipped
        return 0 <= place < len(lines) and mark_of(lines[place]) == self.mark


class _Reading:
    """One look at a journal. `options` tell the store what it may leave out."""

    def __init__(self, store: Store, session_id: str, method: str) -> None:
        self._store = store
        self._id = session_id
        self._key = id(store), session_id
        known = _recent.value.sessions.get(self._key)
        can_skip = known is not None and _takes_skip(type(store), method)
        self.options: dict[str, Any] = {"skip": known.number - 1} if known and can_skip else {}

    async def session(self, lines: Sequence[bytes]) -> Session:
        skipped = self.options.get("skip", 0)
        known = _recent.value.take(self._key)
        if known and known.is_start_of(lines, skipped):
            lines = lines[known.number - skipped :]
        else:
            known = _Known(Session(id=self._id))
            lines = await self._store.read(self._id) if skipped else lines
        if lines:
            known = await _read_on(known, lines)
        if not known.mark or known.weight > MOST_WEIGHT:
            return known.session
        own = copy(known.session)
        _recent.value.keep(self._store, self._key, known)
        return own


async def _read_on(known: _Known, lines: Sequence[bytes]) -> _Known:
    size = sum(map(len, lines))
    await off_loop_if(size > MOST_BYTES_ON_LOOP, lambda: known.session.read_on(lines, known.number))
    return _Known(known.session, known.number + len(lines), mark_of(lines[-1]))


@cache
def _takes_skip(kind: type, method: str) -> bool:
    """It must say so by name: a store that passes `**options` on may change the records."""
    function = getattr(kind, method, None)
    if not inspect.isfunction(function):
        return False
    return "skip" in inspect.signature(function, follow_wrapped=False).parameters


class _Recent:
    """The sessions that were read last, oldest first. One that is being read on is taken out."""

    def __init__(self) -> None:
        self.sessions: OrderedDict[tuple[int, str], _Known] = OrderedDict()
        self._weight = 0
        self._stores: set[int] = set()
        self._lock = threading.RLock()  # a store may be collected while this is held

    def take(self, key: tuple[int, str]) -> _Known | None:
        with self._lock:
            if known := self.sessions.pop(key, None):
                self._weight -= known.weight
            return known

    def keep(self, store: Store, key: tuple[int, str], known: _Known) -> None:
        with self._lock:
            if id(store) not in self._stores:
                with suppress(TypeError):  # then its sessions stay until others need the room
                    weakref.finalize(store, self._drop_all_of, id(store)).atexit = False
                    self._stores.add(id(store))
            self.take(key)
            self.sessions[key] = known
            self._weight += known.weight
            while self._weight > MOST_WEIGHT:
                self.take(next(iter(self.sessions)))

    def _drop_all_of(self, store_id: int) -> None:
        with self._lock:
            self._stores.discard(store_id)
            for key in list(self.sessions):
                if key[0] == store_id:
                    self.take(key)


_recent = PerProcess(_Recent)
