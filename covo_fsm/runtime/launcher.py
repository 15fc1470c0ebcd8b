"""Starting an agent's runs, and keeping track of those under way."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from attrs import evolve, frozen

from covo_fsm._support.json import json_copy
from covo_fsm.errors import InvalidArguments, RunCancelled, SessionNotFound, UsageError
from covo_fsm.hooks.chain import awaited
from covo_fsm.hooks.contexts import CURRENT_RUN, Host, RunContext, ToolContext
from covo_fsm.machine.events import Entry
from covo_fsm.machine.lifecycle import Handler, Subscription
from covo_fsm.messages import Message, Prompt, ToolCall, UserMessage
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.result import Approve, Decision, Reject
from covo_fsm.runtime.handles import DetachedRun, Run
from covo_fsm.runtime.parts import Parts
from covo_fsm.runtime.registry import Registry
from covo_fsm.runtime.scope import as_run_error
from covo_fsm.runtime.state import Config, RunState
from covo_fsm.sessions.history import History
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store

H = TypeVar("H", bound=Run[Any])

KEPT_FOR_ATTACH = 64  # finished detached runs, for a listener that comes back just too late


@frozen(kw_only=True)
class Order:
    """What a caller asks of one run."""

    entry: Entry
    models: tuple[Provider, ...]
    settings: ModelSettings
    prompt: Prompt | None = None
    prompt_id: str | None = None
    session_id: str | None = None
    history: Sequence[Message] | None = None
    decisions: Mapping[str, Decision] | None = None
    deps: Any = None
    store: Store | None = None
    edit: Callable[..., Any] | None = None


class _Invocation:
    """A call of `invoke_tool`, in its caller's task. Any thread can cut it short."""

    def __init__(self) -> None:
        self.scope = asyncio.timeout(None)
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()
        self._loop = asyncio.get_running_loop()

    async def cancel(self) -> None:
        def expire() -> None:
            if not self.done.done() and not self.scope.expired():
                self.scope.reschedule(0)

        if self._loop.is_running():
            self._loop.call_soon_threadsafe(expire)
            await asyncio.wrap_future(self.done)


class Launcher:
    """The runs and subscribers of one agent."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self.config = config
        self.registry = registry
        self._lock = threading.Lock()
        self._subscriptions: tuple[Subscription, ...] = ()
        self._running: set[Run[Any]] = set()
        self._invoked: dict[RunContext[Any], _Invocation] = {}
        self._detached: dict[str, DetachedRun[Any]] = {}
        self._finished: dict[str, DetachedRun[Any]] = {}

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

    async def launch(self, parts: Parts, order: Order, kind: type[H]) -> H:
        """Take the session, and start the run's task. No event is emitted before this returns."""
        prompt = None if order.prompt is None else _checked_prompt(order.prompt)
        config = self.config if order.store is None else evolve(self.config, store=order.store)
        session = await self._session(order, config.store)
        try:
            if _is_repeated(order, session):
                order, prompt = evolve(order, entry="resume"), None
            if prompt is None and not session.history.messages:
                raise SessionNotFound(f"session {session.id!r} has no messages to go on from")
            run = RunState(config, parts, session, order.deps)
            run.entry, run.prompt, run.prompt_id = order.entry, prompt, order.prompt_id
            run.models, run.settings = order.models, order.settings
            run.model = next(iter(order.models), None)
            if prompt is not None:
                run.require_sendable(prompt)
            run.decisions = _checked_decisions(order.decisions or {}, session, parts)
            if (edit := order.edit) is not None:
                run.edit = lambda run: _edit_history(run, edit)
            with self._lock:
                self.registry.require_open()
                run.lifecycle.add(*self._subscriptions)
                handle = kind(run)
                self._running.add(handle)
                if session.id is not None and order.store is None:
                    self._finished.pop(session.id, None)
                    if isinstance(handle, DetachedRun):
                        self._detached[session.id] = handle
        except BaseException:
            await session.close()
            raise
        handle._start(self._done)
        return handle

    async def _session(self, order: Order, store: Store) -> Session:
        if order.session_id is None:
            if order.prompt is None and not order.history:
                raise UsageError("give a prompt, or a session_id or history to go on from")
            return Session(order.history or ())
        if order.history is not None:
            raise UsageError("history= is for conversations that you keep; drop it or session_id=")
        return await Session.open(store, order.session_id)

    def _done(self, handle: Run[Any]) -> None:
        session_id = handle.session_id
        with self._lock:
            self._running.discard(handle)
            if session_id is not None and self._detached.get(session_id) is handle:
                self._finished[session_id] = self._detached.pop(session_id)
                if len(self._finished) > KEPT_FOR_ATTACH:
                    del self._finished[next(iter(self._finished))]

    async def invoke(self, parts: Parts, name: str, arguments: Any, deps: Any) -> Any:
        """Call one tool, outside any run."""
        host = Host(deps, History(), {})
        given = dict(arguments or {}) if isinstance(arguments, Mapping | None) else arguments
        context = ToolContext(host, ToolCall("invoked", name, given), host.run_id)
        invocation = _Invocation()
        with self._lock:
            self.registry.require_open()
            self._invoked[context] = invocation
        token = CURRENT_RUN.set(context)
        try:
            async with invocation.scope:
                return await parts.toolbox.invoke(context)
        except Exception as error:
            if invocation.scope.expired():
                raise RunCancelled("the agent was closed") from None
            if (denied := as_run_error(error)) is not error:
                raise denied from error
            raise
        finally:
            CURRENT_RUN.reset(token)
            with self._lock:
                self._invoked.pop(context).done.set_result(None)

    def attach(self, session_id: str) -> DetachedRun[Any]:
        """A session's latest run, if that is a detached one."""
        with self._lock:
            handle = self._detached.get(session_id) or self._finished.get(session_id)
        if handle is None:
            raise SessionNotFound(
                f"session {session_id!r} has no run that agent.start() began in this process; "
                "read agent.history() instead"
            )
        return handle

    def forget(self, session_id: str) -> None:
        """Drop what is kept of a session's last run."""
        with self._lock:
            self._finished.pop(session_id, None)

    async def cancel_all(self) -> None:
        """Stop the runs and the calls of `invoke_tool` that are under way, and wait for them."""
        with self._lock:
            running = list(self._running)
            invoked = [each for who, each in self._invoked.items() if who is not CURRENT_RUN.get()]
            self._finished.clear()
        for handle in running:
            handle._run.cancel("the agent was closed")
        for handle in running:
            own = handle._run.context is CURRENT_RUN.get()
            if not own and handle._run.loop.is_running():
                await handle._see_out()
        for invocation in invoked:
            await invocation.cancel()


def _checked_prompt(prompt: Prompt) -> UserMessage:
    message = UserMessage(prompt)
    if not any(message.parts):
        raise UsageError("the prompt is empty; to go on with no new input, use continue_run")
    return message


def _is_repeated(order: Order, session: Session) -> bool:
    """Whether this very prompt is the session's latest."""
    if order.prompt_id is None:
        return False
    check_session_id(order.prompt_id, "a prompt_id")
    if order.prompt is None or order.session_id is None:
        raise UsageError("prompt_id needs a prompt, and a session_id")
    if order.prompt_id not in session.prompt_ids:
        return False
    if order.prompt_id != session.prompt_ids[-1]:  # the session's answer is to another question
        raise UsageError(f"prompt {order.prompt_id!r} was taken before, and later ones followed it")
    return True


def _checked_decisions(
    decisions: Mapping[str, Decision], session: Session, parts: Parts
) -> dict[str, Decision]:
    """All of the decisions are sound, or none is acted on."""
    if not isinstance(decisions, Mapping):
        raise UsageError("decisions maps each call's id to Approve() or Reject()")
    pending = {call.id: call for call in session.pending} if decisions else {}
    checked = dict(decisions)
    for id, decision in decisions.items():
        if id not in pending:
            raise UsageError(
                f"call {id!r} is not pending in session {session.id!r}: it is unknown, or has "
                f"been decided. Pending: {', '.join(map(repr, pending)) or 'none'}"
            )
        if not isinstance(decision, Approve | Reject):
            raise UsageError(f"the decision on {id!r} is {decision!r:.40}, not Approve or Reject")
        tool = parts.toolbox.tools.get(name := session.tool_of(id))
        if tool is None and isinstance(decision, Approve):
            raise UsageError(f"this agent has no tool {name!r}, so it cannot run call {id!r}")
        if isinstance(decision, Approve) and decision.arguments is not None:
            arguments = json_copy(decision.arguments)
            checked[id] = evolve(decision, arguments=arguments)
            if not isinstance(arguments, dict):
                raise InvalidArguments(f"the edited arguments of {id!r} must be a dict")
            if tool and id in session.calls:  # an inner call's are checked by its own agent
                tool.parse(arguments)
    return checked


async def _edit_history(run: RunState, edit: Callable[..., Any]) -> None:
    with run.stop.interruptible():
        messages = await awaited(edit(run.context))
    if messages is not None:
        await run.replace_history(messages)
