"""Where sessions are kept."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covo_fsm.sessions.store import Journal, Store
from covo_fsm.stores.memory import MemoryStore

if TYPE_CHECKING:
    from covo_fsm.stores.postgres import PostgresStore
    from covo_fsm.stores.sqlite import SQLiteStore

__all__ = ["Journal", "MemoryStore", "PostgresStore", "SQLiteStore", "Store"]

_MODULES = {"PostgresStore": "postgres", "SQLiteStore": "sqlite"}


def __getattr__(name: str) -> Any:
    """A store's database driver is imported when the store is asked for."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
