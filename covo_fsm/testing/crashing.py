"""A store whose writer can die at any moment, as far as the store can tell."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager

from covo_fsm.errors import StoreError
from covo_fsm.sessions.store import Journal, Store


class Crashed(StoreError):
    """The write of a process that is dead."""


class CrashingStore:
    """Wraps a store. The journals of the sessions in `crashed` write nothing more.

    Each write is made within `writing(session_id)`.
    """

    def __init__(
        self, store: Store, writing: Callable[[str], AbstractAsyncContextManager[None]]
    ) -> None:
        self.writing = writing
        self.crashed: set[str] = set()
        self._store = store

    async def open(self, session_id: str) -> "_Journal":
        self.crashed.discard(session_id)
        return _Journal(await self._store.open(session_id), session_id, self)

    async def read(self, session_id: str, *, superseded: bool = False) -> Sequence[bytes]:
        return await self._store.read(session_id, superseded=superseded)

    async def delete(self, session_id: str) -> None:
        await self._store.delete(session_id)

    async def sessions(self) -> list[str]:
        return await self._store.sessions()

    async def aclose(self) -> None:
        if aclose := getattr(self._store, "aclose", None):
            await aclose()


class _Journal:
    def __init__(self, journal: Journal, session_id: str, store: CrashingStore) -> None:
        self.records = journal.records
        self.close = journal.close
        self._journal = journal
        self._session_id = session_id
        self._store = store

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        async with self._store.writing(self._session_id):
            if self._session_id in self._store.crashed:
                raise Crashed("the kit has crashed this run")
            await self._journal.append(records, checkpoint=checkpoint)
