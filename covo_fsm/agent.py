"""`Agent`: the facade that applications use."""

import copy
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, Self, Unpack

import attrs
from typing_extensions import TypeVar

from covo_fsm._support.log import log
from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow
from covo_fsm.hooks.contexts import Deps, RunContext
from covo_fsm.hooks.extensions import Extension, Middleware
from covo_fsm.hooks.host import Host
from covo_fsm.hooks.lifecycle import LifecycleHook
from covo_fsm.machine.events import Custom
from covo_fsm.machine.lifecycle import Handler
from covo_fsm.messages import Message, Prompt, ToolCall
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.options import InputOptions, Model, RunOptions, StreamOptions, config_fields
from covo_fsm.result import Decision, Output, PendingCall, RunResult, SessionView
from covo_fsm.rules import Rule
from covo_fsm.runtime.bridge import Bridge, call_sync, sync_twin
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.decisions import decided_calls
from covo_fsm.runtime.errands import Forget, ReplaceHistory, SetStage, Signal
from covo_fsm.runtime.handles import DetachedRun, Handle, StreamedRun
from covo_fsm.runtime.opening import Opener
from covo_fsm.runtime.run import Errand
from covo_fsm.runtime.runs import Runs
from covo_fsm.runtime.starting import checked_input, take_session
from covo_fsm.runtime.subagent import AgentTool
from covo_fsm.runtime.sync_handles import SyncDetachedRun, SyncStreamedRun
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store
from covo_fsm.sessions.transfer import SessionData, export_session, import_session
from covo_fsm.tools.collection import Tools
from covo_fsm.tools.definition import Tool, ToolOptions
from covo_fsm.tools.reading import read_call
from covo_fsm.tools.threads import note_interrupt

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T", default=str)
H = TypeVar("H", bound=Handle[Any])
Edit = Callable[[RunContext[Deps]], Sequence[Message] | Awaitable[Sequence[Message] | None] | None]


class Agent(Generic[Deps, Output]):
    """A model, tools and hooks. Safe to share between runs, threads and event loops.

    Each call that waits has a `_sync` twin, which also works inside a running event loop.

    Args:
        model: A provider, a "VENDOR:MODEL" string, or a list of those to fail over through.
        system_prompt: Text, or a function of the context that is called each turn.
        tools: Tools, or plain functions to make into tools.
        extensions: Objects that add tools, hooks and more. They open and close with the agent.
        hooks: Lifecycle hooks, whose guards run in this order.
        middleware: Functions of `(context, call_next)` around every tool. The first is outermost.
        flow: The stages that a conversation goes through, and the tools that lead between them.
        rules: What may be called when, from `covo_fsm.rules`. They bind sub-agents too.
        store: Where sessions are kept. By default, in this process's memory.
        settings: The options of each model request.
        output_type: The type of the answer.
        validate_output: A function of the answer, which raises `Deny` to have it corrected.
        max_turns: How often one run may ask the model.
        max_retries: How often a failed request is sent again.
        max_corrections: How often in a row the model may correct a rejected or empty reply.
        max_parallel_tools: How many calls of one reply may overlap. 1 runs them all in order.
        tool_timeout: Seconds, for tools with no timeout of their own.
        tools_on_calling_thread: Whether a `_sync` call runs sync tools on its own thread.

    Attributes:
        config: Those arguments, checked and frozen, without what the extensions add.
        forced_model: If set, every run asks this model. `covo_fsm.testing.use_model` sets it.
        known_as: The first name that `as_tool` gave it. Callers remember its rules under that.

    Raises:
        UsageError: An argument cannot work.
    """

    def __init__(
        self,
        model: Model | None = None,
        *,
        system_prompt: str | Callable[[RunContext[Deps]], str | Awaitable[str]] | None = None,
        tools: Iterable[Callable[..., Any]] = (),
        extensions: Iterable[Extension] = (),
        hooks: Iterable[LifecycleHook[Deps] | object] = (),
        middleware: Iterable[Middleware] = (),
        flow: Flow | None = None,
        rules: Iterable[Rule] = (),
        store: Store | None = None,
        settings: ModelSettings | None = None,
        output_type: "TypeForm[Output]" = str,  # type: ignore[assignment]
        validate_output: Callable[[Output], object] | None = None,
        max_turns: int = 50,
        max_retries: int = 2,
        max_corrections: int = 2,
        max_parallel_tools: int = 32,
        tool_timeout: float | None = None,
        tools_on_calling_thread: bool = False,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self.forced_model: Provider | None = None
        self._set_up(Config(**config_fields(**options)), None)

    def _set_up(self, config: Config, original: Opener | None) -> None:
        self.config = config
        self.known_as = ""
        self._runs = Runs()
        self._opener = Opener(self, config, self._runs, original)
        if config.flow:
            config.flow.seal()

    def evolve(self, **changes: Any) -> "Agent[Any, Any]":
        """A copy of this agent, with other values for some of its arguments.

        It shares what is not changed, the store and open extensions too. Its runs and subscribers
        are its own, and it has none to begin with.
        """
        other = copy.copy(self)
        other._set_up(attrs.evolve(self.config, **config_fields(**changes)), self._opener)
        return other

    # What it is made of

    @property
    def models(self) -> tuple[Provider, ...]:
        """The models, in the order of failover."""
        return self.config.models

    @property
    def model(self) -> Provider | None:
        """The model that is asked first."""
        return next(iter(self.models), None)

    @property
    def store(self) -> Store:
        """Where sessions are kept."""
        return self.config.store

    @property
    def settings(self) -> ModelSettings:
        """The options of each model request."""
        return self.config.settings

    @property
    def extensions(self) -> tuple[Extension, ...]:
        """The extensions, in order."""
        return self.config.extensions

    @property
    def tools(self) -> Tools:
        """The agent's own tools, its flow's, and those of each extension that has been opened."""
        return self._opener.so_far.tools

    async def reachable_tools(self) -> list[Tool]:
        """The tools of this agent and of its sub-agents, at any depth. It opens them all."""
        agents: list[Agent[Any, Any]] = [self]
        tools: list[Tool] = []
        for agent in agents:
            own = (await agent._opener.open(agent, partly=True)).tools
            tools += own
            agents += set(own.agents).difference(agents)
        return tools

    async def hook_names(self) -> dict[str, tuple[str, ...]]:
        """Who runs at each guard and callback of the table, in order; and the middleware."""
        return (await self._opener.open(self)).hook_names()

    # Opening and closing

    @classmethod
    async def create(
        cls,
        model: Model | None = None,
        *,
        output_type: "TypeForm[T]" = str,  # type: ignore[assignment]
        **options: Any,
    ) -> "Agent[Deps, T]":
        """Make an agent and open it, so that an extension's `init` error is raised here."""
        make: Any = cls
        agent: Agent[Deps, T] = make(model, output_type=output_type, **options)
        return await agent.__aenter__()

    async def __aenter__(self) -> Self:
        await self._opener.enter(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return call_sync(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """Stop the runs under way, dispose of the extensions, and close idle connections.

        Sync tools that are running get up to ten seconds to finish, and their results are stored.
        """
        self._opener.is_closed = True
        errors: list[BaseException] = []
        stages = self.config.flow.stages.values() if self.config.flow else ()
        parts = (*self.models, *(model for stage in stages for model in stage.models), self.store)
        closers = [getattr(part, "aclose", None) for part in parts]
        for step in filter(None, [self._runs.close, self._opener.close, *closers]):
            try:
                errors += await step() or ()
            except BaseException as error:
                errors.append(error)
        errors.sort(key=lambda error: isinstance(error, Exception))  # a cancellation goes first
        for further in errors[1:]:
            log.error("a further error while closing an agent", exc_info=further)
        if errors:
            raise errors[0]

    # Runs

    async def run(self, prompt: Prompt, **options: Unpack[InputOptions[Deps]]) -> RunResult[Output]:
        """Answer a prompt. Returns a completed or paused result, and otherwise raises."""
        if prompt is None:
            raise UsageError("run needs a prompt; to go on with no new input, use continue_run")
        return await self._to_end(prompt, options)

    async def continue_run(
        self, session_id: str, **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Output]:
        """Go on with no new input: take up any open calls, then ask the model."""
        return await self._to_end(None, {**options, "session_id": session_id})

    async def resume(
        self,
        session_id: str,
        decisions: Mapping[str, Decision] | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[Output]:
        """Finish what a pause or a crash left unfinished. A finished session gives its answer."""
        given = {"session_id": session_id, "decisions": {} if decisions is None else decisions}
        return await self._to_end(None, {**options, **given})

    async def check_decisions(
        self,
        session_id: str,
        decisions: Mapping[str, Decision],
        *,
        deps: Deps | None = None,
        store: Store | None = None,
    ) -> None:
        """Raise what `resume` would raise about these decisions. Nothing is changed or run."""
        config = await self._opener.open(self)
        session = await Session.read(self.store if store is None else store, session_id)
        await decided_calls(session, decisions, config.tools, deps)

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> AsyncIterator[StreamedRun[Output]]:
        """Run, continue or resume, and read the events. Leaving the block cancels the run."""
        run = await self._start(StreamedRun, prompt, options)
        try:
            yield run
        except BaseException:
            await run._leave(with_error=True)
            raise
        await run._leave(with_error=False)

    async def start(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> DetachedRun[Output]:
        """Run, continue or resume in the background, until the run ends or the agent closes."""
        return await self._start(DetachedRun, prompt, options)

    def attach(self, session_id: str) -> DetachedRun[Output]:
        """The session's latest run, if `start` began it in this process."""
        return self._runs.attach(session_id)

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` with each event of every run. Returns the function that unsubscribes."""
        return self._runs.subscribe(handler)

    async def invoke_tool(
        self,
        name: str,
        arguments: Mapping[str, Any] | str | None = None,
        *,
        deps: Deps | None = None,
    ) -> Any:
        """Call a tool through validation, tool hooks and middleware alone. Returns its value.

        `arguments` is a mapping, or JSON text as a model writes it.
        """
        config = await self._opener.open(self, partly=True)
        if isinstance(arguments, str):
            call = read_call("invoked", name, arguments, [tool.spec for tool in config.tools])
        else:
            given: Any = (
                dict(arguments or {}) if isinstance(arguments, Mapping | None) else arguments
            )
            call = ToolCall("invoked", name, given)
        return await self._runs.invoke(config, call, deps)

    def as_tool(
        self, name: str, description: str, *, max_depth: int = 5, **options: Unpack[ToolOptions]
    ) -> Tool:
        """This agent as a tool of another, which gives it a `prompt` and gets its output."""
        self.known_as = self.known_as or name
        return AgentTool(self, name, description, max_depth, **options)

    async def _to_end(self, prompt: Prompt | None, options: Mapping[str, Any]) -> RunResult[Any]:
        run: Handle[Any] = await self._start(Handle, prompt, options)
        await run._see_out()
        return run._outcome()

    async def _start(self, kind: type[H], prompt: Prompt | None, options: Mapping[str, Any]) -> H:
        if unknown := options.keys() - {*StreamOptions.__annotations__, "errand", "patience"}:
            known = ", ".join(InputOptions.__annotations__)
            raise TypeError(f"a run has no option {min(unknown)!r}. It takes: {known}")
        rest = {name: value for name, value in options.items() if value is not None}
        if self.forced_model:
            rest["model"] = self.forced_model
        own = config_fields(**{n: rest.pop(n) for n in ("model", "settings", "store") if n in rest})
        config = await self._opener.open(self)
        if own:
            config = config.for_run(**own, asks_no_other_model=bool(self.forced_model))
        place = rest.pop("session_id", None), rest.pop("history", None)
        session = await take_session(config, *place, rest.pop("patience", 0))
        try:
            given = await checked_input(config, session, prompt, **rest)
            return self._runs.start(kind, config, session, given, attachable="store" not in own)
        except BaseException:
            await session.close()
            raise

    # Sessions

    async def session(self, session_id: str) -> SessionView:
        """A session's messages, state, stage and pending calls, all as of one moment."""
        return (await self._read(session_id)).view()

    async def _read(self, session_id: str) -> Session:
        session = await Session.read(self.store, session_id)
        if self.config.flow:
            session.begin_in(self.config.flow.graph.initial)
        return session

    async def history(self, session_id: str) -> list[Message]:
        """A session's messages, in the order stored. An unknown session has none."""
        return list((await self.session(session_id)).messages)

    async def pending(self, session_id: str) -> list[PendingCall]:
        """A session's calls that wait for a decision."""
        return list((await self.session(session_id)).pending)

    async def snapshots(self, session_id: str, *, deps: Deps | None = None) -> list[Custom]:
        """What the extensions tell a new listener of a session, as it is stored."""
        config = await self._opener.open(self)
        session = await self._read(session_id)
        return config.snapshots(RunContext(Host(session, deps, id(self._runs))))

    async def sessions(self) -> list[str]:
        """The ids of the sessions in the store."""
        return await self.store.sessions()

    async def delete_session(self, session_id: str) -> None:
        """Erase a session. Raises `SessionBusy` while it has a run."""
        check_session_id(session_id)
        await self.store.delete(session_id)
        self._runs.forget(session_id)

    async def export_session(self, session_id: str) -> str:
        """A whole session as JSON Lines, pending calls too. Raises `SessionNotFound`."""
        return await export_session(self.store, session_id)

    async def import_session(self, session_id: str, data: SessionData) -> None:
        """Make a new session from an export, or from records. It never overwrites one."""
        await import_session(self.store, session_id, data)

    async def replace_history(
        self, session_id: str, edit: Edit[Deps], **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[None]:
        """Replace a history with what `edit(context)` returns, in a run with no turns."""
        return await self._errand(session_id, ReplaceHistory(edit), 0, options)

    # Flows and rules. These are runs with no turns, and wait `timeout` seconds for a busy session.

    async def signal(
        self,
        session_id: str,
        name: str,
        *,
        data: Any = None,
        signal_id: str | None = None,
        timeout: float = 30,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Take the edge of a signal. The model is told of it in its next request.

        Args:
            data: For the edge's `guard`, `when` and `after`. The model never sees it.
            signal_id: Makes it safe to send this signal again: a repeat does nothing.

        Raises:
            IllegalTransition: The session's stage does not take this signal.
            RunDenied: A guard refused it.
        """
        return await self._errand(session_id, Signal(name, data, signal_id), timeout, options)

    async def set_stage(
        self,
        session_id: str,
        stage: str,
        *,
        timeout: float = 30,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Put a session, which may be new, in any stage. It passes no edge, and so no guard."""
        return await self._errand(session_id, SetStage(stage), timeout, options)

    async def forget(
        self,
        session_id: str,
        name: str,
        *,
        timeout: float = 30,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Clear what the rule of this name remembers of a session."""
        return await self._errand(session_id, Forget(name), timeout, options)

    async def _errand(
        self, session_id: str, errand: Errand, timeout: float, options: Mapping[str, Any]
    ) -> RunResult[None]:
        check_session_id(session_id)
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"timeout is a number of seconds, not {timeout!r:.60}")
        given = {"session_id": session_id, "errand": errand, "patience": timeout}
        return await self._to_end(None, {**options, **given})

    # The sync twins

    run_sync = sync_twin(run)
    continue_run_sync = sync_twin(continue_run)
    resume_sync = sync_twin(resume)
    check_decisions_sync = sync_twin(check_decisions)
    invoke_tool_sync = sync_twin(invoke_tool)
    reachable_tools_sync = sync_twin(reachable_tools)
    hook_names_sync = sync_twin(hook_names)
    session_sync = sync_twin(session)
    history_sync = sync_twin(history)
    pending_sync = sync_twin(pending)
    snapshots_sync = sync_twin(snapshots)
    sessions_sync = sync_twin(sessions)
    delete_session_sync = sync_twin(delete_session)
    export_session_sync = sync_twin(export_session)
    import_session_sync = sync_twin(import_session)
    replace_history_sync = sync_twin(replace_history)
    signal_sync = sync_twin(signal)
    set_stage_sync = sync_twin(set_stage)
    forget_sync = sync_twin(forget)

    def close(self) -> None:
        """The sync twin of `aclose`."""
        call_sync(self.aclose())

    @contextmanager
    def stream_sync(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> Iterator[SyncStreamedRun[Output]]:
        """The sync twin of `stream`."""
        with Bridge() as bridge:
            run = bridge.call(self._start(StreamedRun, prompt, options))
            try:
                yield SyncStreamedRun(run, bridge)
            except BaseException as error:
                note_interrupt(error)
                bridge.call(run._leave(with_error=True))
                raise
            bridge.call(run._leave(with_error=False))

    def start_sync(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> SyncDetachedRun[Output]:
        """The sync twin of `start`."""
        with Bridge() as bridge:
            if bridge.temporary:
                raise UsageError("inside a hook or an async tool, use `await agent.start(...)`")
            return SyncDetachedRun(bridge.call(self.start(prompt, **options)))

    def attach_sync(self, session_id: str) -> SyncDetachedRun[Output]:
        """The sync twin of `attach`."""
        return SyncDetachedRun(self.attach(session_id))
