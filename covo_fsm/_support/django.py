"""Keeping Django's sync code on the thread that it belongs to.

A connection, with its transaction, belongs to one thread, and Django closes only those of a
request's thread. `sync_to_async`, and so the async ORM, finds that thread through asgiref, which
has no public way to ask for it. Nothing here imports Django before the application has.
"""

import sys
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import ExitStack, suppress
from contextvars import copy_context
from typing import Any

Start = Callable[[Callable[[], None]], object]


def is_in_use() -> bool:
    """Whether this process has loaded Django's settings."""
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    return settings is not None and settings.configured


def close_connections() -> None:
    """Close the connections of this thread, which is about to end."""
    if is_in_use():
        from django.db import connections

        connections.close_all()


def offer_to_request(job: Callable[[], None]) -> bool:
    """Give a job to the thread that `sync_to_async` would use, if a caller still has one."""
    if not is_in_use():
        return False
    from asgiref.sync import AsyncToSync, SyncToAsync

    executor = getattr(AsyncToSync.executors, "current", None)
    if executor is None and (context := SyncToAsync.thread_sensitive_context.get(None)):
        executor = SyncToAsync.context_to_thread_executor.get(context)
    if isinstance(executor, _LentThread):
        executor.start(job)
        return True
    is_own_thread = hasattr(SyncToAsync.threadlocal, "main_event_loop")  # a view's `asyncio.run`
    if executor is not None and not is_own_thread:
        with suppress(RuntimeError):  # the request is over
            executor.submit(job)
            return True
    return False


def lend_thread(start: Start) -> None:
    """From now on, this task and those that it makes do `sync_to_async` calls through `start`."""
    from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext

    _adopt_locals()
    with suppress(AttributeError):
        del AsyncToSync.executors.current  # an outer `async_to_sync`, which would come first
    context = ThreadSensitiveContext()
    SyncToAsync.thread_sensitive_context.set(context)
    SyncToAsync.context_to_thread_executor[context] = _LentThread(start)


def call_in_request(func: Callable[[], Any]) -> Any:
    """Call a tool on its caller's thread."""
    if not is_in_use():
        return func()
    _adopt_locals()
    return _with_savepoints(func)


def _adopt_locals() -> None:
    """asgiref hides the active time zone, language and so on from a thread that it did not pick."""
    from asgiref.sync import _restore_context

    _restore_context(copy_context())


def _with_savepoints(func: Callable[[], Any]) -> Any:
    """A run goes on after a tool's failed query, so that must not doom the caller's transaction."""
    from django.db import DatabaseError, connections, transaction

    with ExitStack() as savepoints:
        for db in connections.all(initialized_only=True):
            if db.atomic_blocks and not db.atomic_blocks[-1]._from_testcase:
                savepoints.enter_context(transaction.atomic(db.alias))
        try:
            return func()
        except BaseException as error:
            if not isinstance(error, DatabaseError):  # its writes stand, as with no transaction
                with suppress(DatabaseError):
                    savepoints.close()
            raise


class _LentThread(Executor):
    def __init__(self, start: Start) -> None:
        self.start = start

    def submit(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        from asgiref.sync import SyncToAsync

        future: Future[Any] = Future()

        def job() -> None:
            if not future.set_running_or_notify_cancel():
                return
            # asgiref notes our loop here, and would run the thread's later `async_to_sync` on it.
            notes = vars(SyncToAsync.threadlocal)
            before = dict(notes)
            try:
                future.set_result(_with_savepoints(lambda: func(*args, **kwargs)))
            except BaseException as error:
                future.set_exception(error)
            notes.clear()
            notes.update(before)

        self.start(job)
        return future
