"""`Agent`: the facade that applications use."""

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

from typing_extensions import TypedDict, TypeVar

from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import LifecycleChain, log, require_takes
from covo_fsm.hooks.contexts import Deps, RunContext
from covo_fsm.hooks.extensions import Extension, Middleware
from covo_fsm.hooks.lifecycle import LifecycleHook
from covo_fsm.machine.events import Entry
from covo_fsm.machine.lifecycle import Handler
from covo_fsm.messages import Message, Prompt
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.providers.names import resolve
from covo_fsm.result import Decision, Output, PendingCall, RunResult, SessionView
from covo_fsm.runtime.bridge import Bridge, call_sync
from covo_fsm.runtime.handles import DetachedRun, Run, StreamedRun
from covo_fsm.runtime.launcher import Launcher, Order
from covo_fsm.runtime.parts import Parts, functions
from covo_fsm.runtime.registry import Registry
from covo_fsm.runtime.state import Config
from covo_fsm.runtime.subagent import subagent
from covo_fsm.runtime.sync_handles import SyncDetachedRun, SyncStreamedRun
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.tools.definition import Tool, ToolOptions, tool
from covo_fsm.tools.executor import Toolbox
from covo_fsm.tools.output import OutputShape

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T", default=str)
H = TypeVar("H", bound=Run[Any])
Model = Provider | str | Sequence[Provider | str]
Edit = Callable[[RunContext[Deps]], Sequence[Message] | Awaitable[Sequence[Message] | None] | None]


class RunOptions(TypedDict, Generic[Deps], total=False):
    """What any run takes. `settings` are laid over the agent's own."""

    deps: Deps
    model: Model | None
    settings: ModelSettings | None
    store: Store | None


class InputOptions(RunOptions[Deps], total=False):
    """The same, and the conversation: a session that we keep, or a history that you do."""

    session_id: str | None
    prompt_id: str | None
    history: Sequence[Message] | None


class StreamOptions(InputOptions[Deps], total=False):
    """The same, and the decisions that make the run a `resume`."""

    decisions: Mapping[str, Decision] | None


class Agent(Generic[Deps, Output]):
    """A model, tools and hooks. Safe to share between runs, threads and event loops.

    Each call that waits has a `_sync` twin, which also works inside a running event loop.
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
        if validate_output is not None:
            require_takes(validate_output, 1, "validate_output, a function of the output,")
        if not isinstance(system_prompt, str | None):
            require_takes(system_prompt, 1, "system_prompt, unless it is text,")
        if isinstance(store, type) or not isinstance(store, Store | None):
            raise UsageError(f"store must be a Store, such as SQLiteStore(path): {store!r:.60}")
        if tool_timeout is not None and not tool_timeout > 0:
            raise UsageError(f"tool_timeout is a number of seconds above 0, not {tool_timeout!r}")
        self.models = _resolved(model)
        self._forced_model: Provider | None = None  # by `covo_fsm.testing.use_model`
        self.store = MemoryStore() if store is None else store
        self.settings = _checked_settings(settings or ModelSettings())
        own_tools, own_middleware = (
            functions(tools, "tools"),
            functions(middleware, "middleware", 2),
        )
        own_hooks = _listed(hooks, "hooks")

        def own_parts() -> Parts:
            toolbox = Toolbox(tool_timeout, tools_on_calling_thread)
            toolbox.add(own_tools)
            toolbox.middleware += own_middleware
            return Parts(toolbox, LifecycleChain(own_hooks), system_prompt)

        output = None if output_type in (str, None) else OutputShape(output_type)
        limits = max_turns, max_retries, max_corrections, max_parallel_tools
        config = Config(self.store, *limits, output, validate_output)
        self._registry = Registry(_listed(extensions, "extensions"), own_parts)
        # For the conformance kit, which builds the same agent around a scripted model.
        self._recipe: dict[str, Any] = {
            "system_prompt": system_prompt,
            "tools": own_tools,
            "extensions": self._registry.extensions,
            "hooks": own_hooks,
            "middleware": own_middleware,
            "settings": settings,
            "output_type": output_type,
            "validate_output": validate_output,
            "max_turns": max_turns,
            "max_corrections": max_corrections,
            "max_parallel_tools": max_parallel_tools,
            "tool_timeout": tool_timeout,
        }
        self._launcher = Launcher(config, self._registry)

    @property
    def model(self) -> Provider | None:
        """The model that is asked first. `models` has them all, in the order of failover."""
        return next(iter(self.models), None)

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
        await self._registry.open(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return call_sync(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """Cancel the runs under way, dispose of the extensions, and close idle connections."""
        self._registry.closed = True
        errors: list[BaseException] = []
        closers = [getattr(part, "aclose", None) for part in (*self.models, self.store)]
        for step in filter(None, [self._launcher.cancel_all, self._registry.close, *closers]):
            try:
                errors += await step() or ()
            except BaseException as error:
                errors.append(error)
        errors.sort(key=lambda error: isinstance(error, Exception))  # a cancellation goes first
        for further in errors[1:]:
            log.error("a further error while closing an agent", exc_info=further)
        if errors:
            raise errors[0]

    def close(self) -> None:
        """The sync twin of `aclose`."""
        call_sync(self.aclose())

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

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> AsyncIterator[StreamedRun[Output]]:
        """Run, continue or resume, and read the events. Leaving the block cancels the run."""
        run = await self._launch(StreamedRun, prompt, options)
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
        return await self._launch(DetachedRun, prompt, options)

    def attach(self, session_id: str) -> DetachedRun[Output]:
        """The session's latest run, if `start` began it in this process."""
        return self._launcher.attach(session_id)

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` with each event of every run. Returns the function that unsubscribes."""
        return self._launcher.subscribe(handler)

    async def invoke_tool(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, deps: Deps | None = None
    ) -> Any:
        """Call a tool through validation, tool hooks and middleware alone. Returns its value."""
        return await self._launcher.invoke(await self._registry.open(self), name, arguments, deps)

    def as_tool(
        self, name: str, description: str, *, max_depth: int = 5, **options: Unpack[ToolOptions]
    ) -> Tool:
        """This agent as a tool of another, which gives it a `prompt` and gets its output."""
        return tool(subagent(self, max_depth), name=name, description=description, **options)

    async def hook_names(self) -> dict[str, tuple[str, ...]]:
        """Who runs at each guard and callback of the table, in order; and the middleware."""
        return (await self._registry.open(self)).hook_names()

    async def _to_end(self, prompt: Prompt | None, options: Mapping[str, Any]) -> RunResult[Output]:
        run: Run[Output] = await self._launch(Run, prompt, options)
        await run._see_out()
        return run._outcome()

    async def _launch(self, kind: type[H], prompt: Prompt | None, options: Mapping[str, Any]) -> H:
        rest = dict(options)
        if unknown := rest.keys() - {*StreamOptions.__annotations__, "edit"}:
            known = ", ".join(InputOptions.__annotations__)
            raise TypeError(f"a run has no option {min(unknown)!r}. It takes: {known}")
        model, settings = rest.pop("model", None), rest.pop("settings", None)
        model = self._forced_model or model
        entry: Entry = "continue" if prompt is None else "prompt"
        if rest.get("decisions") is not None:
            if prompt is not None:
                raise UsageError("give a prompt or decisions, not both")
            entry = "resume"
        order = Order(
            entry="replace_history" if "edit" in rest else entry,
            models=self.models if model is None else _resolved(model),
            settings=self.settings.overlay(_checked_settings(settings))
            if settings
            else self.settings,
            prompt=prompt,
            **rest,
        )
        if not order.models and order.edit is None:
            raise UsageError('this agent has no model: pass one, such as "openai:gpt-5"')
        return await self._launcher.launch(await self._registry.open(self), order, kind)

    # Sessions

    async def session(self, session_id: str) -> SessionView:
        """A session's messages, state and pending calls, all as of one moment."""
        session = await Session.read(self.store, session_id)
        return SessionView(
            tuple(session.history.messages),
            session.state,
            session.pending,
            tuple(filter(None, session.prompt_ids)),
        )

    async def history(self, session_id: str) -> list[Message]:
        """A session's messages, in the order stored. An unknown session has none."""
        return list((await self.session(session_id)).messages)

    async def pending(self, session_id: str) -> list[PendingCall]:
        """A session's calls that wait for a decision."""
        return list((await self.session(session_id)).pending)

    async def sessions(self) -> list[str]:
        """The ids of the sessions in the store."""
        return await self.store.sessions()

    async def delete_session(self, session_id: str) -> None:
        """Erase a session. Raises `SessionBusy` while it has a run."""
        check_session_id(session_id)
        await self.store.delete(session_id)
        self._launcher.forget(session_id)

    async def replace_history(
        self, session_id: str, edit: Edit[Deps], **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[None]:
        """Replace a history with what `edit(context)` returns, in a run with no turns."""
        result: Any = await self._to_end(None, {**options, "session_id": session_id, "edit": edit})
        return result  # type: ignore[no-any-return]

    # The sync twins

    def run_sync(self, prompt: Prompt, **options: Unpack[InputOptions[Deps]]) -> RunResult[Output]:
        """The sync twin of `run`."""
        return call_sync(self.run(prompt, **options))

    def continue_run_sync(
        self, session_id: str, **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Output]:
        """The sync twin of `continue_run`."""
        return call_sync(self.continue_run(session_id, **options))

    def resume_sync(
        self,
        session_id: str,
        decisions: Mapping[str, Decision] | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[Output]:
        """The sync twin of `resume`."""
        return call_sync(self.resume(session_id, decisions, **options))

    @contextmanager
    def stream_sync(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> Iterator[SyncStreamedRun[Output]]:
        """The sync twin of `stream`."""
        with Bridge() as bridge:
            run = bridge.call(self._launch(StreamedRun, prompt, options))
            try:
                yield SyncStreamedRun(run, bridge)
            except BaseException:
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

    def invoke_tool_sync(
        self, name: str, arguments: Mapping[str, Any] | None = None, *, deps: Deps | None = None
    ) -> Any:
        """The sync twin of `invoke_tool`."""
        return call_sync(self.invoke_tool(name, arguments, deps=deps))

    def hook_names_sync(self) -> dict[str, tuple[str, ...]]:
        """The sync twin of `hook_names`."""
        return call_sync(self.hook_names())

    def session_sync(self, session_id: str) -> SessionView:
        """The sync twin of `session`."""
        return call_sync(self.session(session_id))

    def history_sync(self, session_id: str) -> list[Message]:
        """The sync twin of `history`."""
        return call_sync(self.history(session_id))

    def pending_sync(self, session_id: str) -> list[PendingCall]:
        """The sync twin of `pending`."""
        return call_sync(self.pending(session_id))

    def sessions_sync(self) -> list[str]:
        """The sync twin of `sessions`."""
        return call_sync(self.sessions())

    def delete_session_sync(self, session_id: str) -> None:
        """The sync twin of `delete_session`."""
        call_sync(self.delete_session(session_id))

    def replace_history_sync(
        self, session_id: str, edit: Edit[Deps], **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[None]:
        """The sync twin of `replace_history`."""
        return call_sync(self.replace_history(session_id, edit, **options))


def _resolved(model: Model | None) -> tuple[Provider, ...]:
    listed: Any = model if isinstance(model, list | tuple) else [model]
    return () if model is None else tuple(map(resolve, listed))


def _listed(things: Iterable[Any], what: str) -> list[Any]:
    if not isinstance(things, Iterable):
        raise UsageError(f"{what} must be a list, not {type(things).__name__}")
    return list(things)


def _checked_settings(settings: object) -> ModelSettings:
    if not isinstance(settings, ModelSettings):
        raise UsageError(f"settings must be a ModelSettings, not {type(settings).__name__}")
    return settings
