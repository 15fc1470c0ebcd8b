"""Where sessions are kept."""

from typing import TYPE_CHECKING

from covo_fsm._support.lazy import lazy_names
from covo_fsm.sessions.store import Journal, Store
from covo_fsm.stores.memory import MemoryStore

if TYPE_CHECKING:
    from covo_fsm.stores.postgres import PostgresStore
    from covo_fsm.stores.sqlite import SQLiteStore

__all__ = ["Journal", "MemoryStore", "PostgresStore", "SQLiteStore", "Store"]

# A store's database driver is imported when the store is asked for.
__getattr__ = lazy_names(__name__, PostgresStore=".postgres", SQLiteStore=".sqlite")
