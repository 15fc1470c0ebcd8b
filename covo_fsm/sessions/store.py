"""The contract between the engine and a store.

A session is an append-only list of records. To a store, a record is opaque UTF-8 text with no NUL.
"""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable


class Journal(Protocol):
    """One session, held for writing until it is closed."""

    @property
    def records(self) -> Sequence[bytes]:
        """What the session held when it was opened, from its last checkpoint on."""
        ...

    async def append(self, records: Sequence[bytes], *, checkpoint: bool = False) -> None:
        """Store all of the records durably, or none. A checkpoint supersedes what came before.

        Raises `StoreError` if that fails, or if the session is no longer held.
        """

    async def close(self) -> None:
        """Let the session go. A second call does nothing."""


@runtime_checkable
class Store(Protocol):
    """Keeps sessions. It may also have `async def aclose()`, to let go of idle resources.

    Its `open` and `read` may take `skip: int = 0`, and leave out so many records at the start.
    """

    async def open(self, session_id: str) -> Journal:
        """Hold a session, new or old. Raises `SessionBusy` while another journal holds it."""
        ...

    async def read(self, session_id: str, *, superseded: bool = False) -> Sequence[bytes]:
        """A session's records from its last checkpoint on, or with `superseded` all of them.

        The session need not be free.
        """
        ...

    async def delete(self, session_id: str) -> None:
        """Erase a session, if it exists. Raises `SessionBusy` while it is held."""

    async def sessions(self) -> list[str]:
        """The ids of the sessions that have records, sorted."""
        ...
