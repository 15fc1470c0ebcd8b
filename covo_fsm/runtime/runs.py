"""One agent's runs: starting them, and keeping track of those under way."""

import asyncio
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from covo_fsm._support.callbacks import awaited
from covo_fsm.errors import RunCancelled, SessionNotFound, UsageError
from covo_fsm.hooks.contexts import CURRENT_RUN, RunContext, ToolContext
from covo_fsm.hooks.host import Host
from covo_fsm.machine.lifecycle import Handler, Subscription
from covo_fsm.messages import ToolCall
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.handles import DetachedRun, Handle
from covo_fsm.runtime.invoking import invoke
from covo_fsm.runtime.loop import AgentLoop
from covo_fsm.runtime.run import RunInput
from covo_fsm.runtime.scope import as_run_error
from covo_fsm.sessions.records import OpenCall
from covo_fsm.sessions.session import Session
from covo_fsm.sessions.store import Store
from covo_fsm.tools.threads import wait_for_threads_of

H = TypeVar("H", bound=Handle[Any])

KEPT_FOR_ATTACH = 64  # finished detached runs, for a listener that comes back just too late

_everyones: "WeakValueDictionary[int, Runs]" = WeakValueDictionary()


class _Invocation:
    """A call of `invoke_tool`, in its caller's task. Any thread can cut it short."""

    def __init__(self, host: Host) -> None:
        self.scope = asyncio.timeout(None)
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()
        self._host = host
        self._loop = asyncio.get_running_loop()

    async def close(self) -> None:
        def expire() -> None:
            if not self.done.done() and not self.scope.expired():
                self.scope.reschedule(0)

        self._host.is_closing = True
        if self._loop.is_running():
            self._loop.call_soon_threadsafe(expire)
            await asyncio.wrap_future(self.done)


class Runs:
    """The runs and subscribers of one agent, whose sessions are in `store`."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._lock = threading.Lock()
        self._is_closed = False
        self._subscriptions: tuple[Subscription, ...] = ()
        self._running: set[Handle[Any]] = set()
        self._invoked: dict[RunContext[Any], _Invocation] = {}
        self._detached: dict[str, DetachedRun[Any]] = {}
        self._finished: dict[str, DetachedRun[Any]] = {}
        _everyones[id(self)] = self

    def is_busy(self) -> bool:
        """Whether anything is under way."""
        return bool(self._running or self._invoked)

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Add a subscriber to every run, those under way too."""
        subscription = Subscription(handler)
        with self._lock:
            self._subscriptions += (subscription,)
            runs = [handle._run for handle in self._running]
        for run in runs:
            run.on_loop(run.join, subscription)

        def unsubscribe() -> None:
            subscription.end()
            with self._lock:
                self._subscriptions = tuple(each for each in self._subscriptions if each.active)

        return unsubscribe

    def start(
        self, kind: type[H], config: Config, session: Session, given: RunInput, attachable: bool
    ) -> H:
        """Start a run's task on a session that is held. No event is emitted before this returns."""
        handle = kind(lambda feed: AgentLoop(config, session, given, feed, id(self)))
        with self._lock:
            self._require_open()
            handle._run.lifecycle.add(*self._subscriptions)
            if isinstance(caller := getattr(CURRENT_RUN.get(), "_host", None), AgentLoop):
                handle._run.lifecycle.inherit(caller.lifecycle)
            self._running.add(handle)
            if session.id is not None and attachable:
                self._finished.pop(session.id, None)
                if isinstance(handle, DetachedRun):
                    self._detached[session.id] = handle
        handle._start(self._done)
        return handle

    def _require_open(self) -> None:
        if self._is_closed:
            raise UsageError("this agent is closed")

    def _done(self, handle: Handle[Any]) -> None:
        session_id = handle.session_id
        with self._lock:
            self._running.discard(handle)
            if session_id is not None and self._detached.get(session_id) is handle:
                self._finished[session_id] = self._detached.pop(session_id)
                if len(self._finished) > KEPT_FOR_ATTACH:
                    del self._finished[next(iter(self._finished))]

    async def invoke(self, config: Config, call: ToolCall, deps: Any) -> Any:
        """Call one tool, outside any run."""
        host = Host(Session(), deps, id(self))
        context = ToolContext(host, call, OpenCall(call.id, "started", host.run_id))
        invocation = _Invocation(host)
        with self._lock:
            self._require_open()
            self._invoked[context] = invocation
        token = CURRENT_RUN.set(context)
        try:
            async with invocation.scope:
                return await invoke(config, context)
        except Exception as error:
            if invocation.scope.expired():
                raise RunCancelled("the agent was closed") from None
            if (denied := as_run_error(error)) is not error:
                raise denied from error
            raise
        finally:
            CURRENT_RUN.reset(token)
            host.has_ended = True
            with self._lock:
                self._invoked.pop(context).done.set_result(None)

    def attach(self, session_id: str) -> DetachedRun[Any]:
        """A session's latest run, if that is a detached one."""
        with self._lock:
            handle = self._detached.get(session_id) or self._finished.get(session_id)
        if handle is None:
            raise SessionNotFound(
                f"session {session_id!r} has no run that this agent's start() began; "
                "read agent.history() instead"
            )
        return handle

    async def forget(self, session_id: str, of_subagents: Iterable["Runs"]) -> None:
        """Have each agent on this store drop a session's last run, and subscribers their copies."""
        everyones = (ref() for ref in _everyones.valuerefs())
        on_this_store = [each for each in everyones if each and each.store is self.store]
        for runs in on_this_store:
            with runs._lock:
                runs._finished.pop(session_id, None)
        heard = (each for runs in (*on_this_store, *of_subagents) for each in runs._subscriptions)
        for handler in {id(each.handler): each.handler for each in heard}.values():
            if erase := getattr(handler, "erase_session", None):
                await awaited(erase(session_id))

    async def close(self) -> None:
        """Take no more. Stop what is under way, and wait for it and for its tools' threads."""
        own = CURRENT_RUN.get()
        with self._lock:
            self._is_closed = True
            running = list(self._running)
            invoked = [each for context, each in self._invoked.items() if context is not own]
            self._finished.clear()
        for handle in running:
            handle._run.is_closing = handle._run.context is not own
            handle._run.cancel("the agent was closed")
        for handle in running:
            if handle._run.context is not own and handle._run.loop.is_running():
                await handle._see_out()
        await asyncio.gather(*(invocation.close() for invocation in invoked))
        await wait_for_threads_of(id(self))
