"""`Agent`: the facade that applications use."""

import copy
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, Unpack

import attrs
from typing_extensions import TypeVar

from covo_fsm.agent.sessions import AgentSessions
from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow
from covo_fsm.hooks.contexts import Deps
from covo_fsm.hooks.extensions import Extension, Middleware
from covo_fsm.hooks.lifecycle import LifecycleHook
from covo_fsm.machine.lifecycle import Handler
from covo_fsm.messages import Prompt, ToolCall
from covo_fsm.model import ModelSettings
from covo_fsm.options import (
    InputOptions,
    Model,
    RunOptions,
    StreamOptions,
    SystemPrompt,
    ToolChoice,
    config_fields,
)
from covo_fsm.result import Decision, Output, RunResult
from covo_fsm.rules import Rule
from covo_fsm.runtime.bridge import Bridge, sync_twin
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.decisions import decided_calls
from covo_fsm.runtime.handles import DetachedRun, StreamedRun
from covo_fsm.runtime.subagent import AgentTool
from covo_fsm.runtime.sync_handles import SyncDetachedRun, SyncStreamedRun
from covo_fsm.sessions.loading import read_session
from covo_fsm.sessions.store import Store
from covo_fsm.tools.definition import Tool, ToolOptions
from covo_fsm.tools.reading import read_call
from covo_fsm.tools.threads import note_interrupt

if TYPE_CHECKING:
    from typing_extensions import TypeForm

T = TypeVar("T", default=str)


class Agent(AgentSessions[Deps], Generic[Deps, Output]):
    """A model, tools and hooks. Safe to share between runs, threads and event loops.

    Each call that waits has a `_sync` twin, which also works inside a running event loop.

    Args:
        model: A provider, a "VENDOR:MODEL" string, or a list of those to fail over through.
        system_prompt: Text, or a function of the context that is called each turn.
        tools: Tools, or plain functions to make into tools. Or a function of the context that
            gives them, which is called each turn.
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
        tools_on_calling_thread: Whether sync tools run on the thread of a `_sync` call or of a
            Django request. By default they do where Django is in use.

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
        system_prompt: SystemPrompt[Deps] | None = None,
        tools: ToolChoice[Deps] = (),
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
        tools_on_calling_thread: bool | None = None,
    ) -> None:
        options = {name: value for name, value in locals().items() if name != "self"}
        self._set_up(Config(**config_fields(**options)), None)

    def evolve(self, **changes: Any) -> "Agent[Any, Any]":
        """A copy of this agent, with `changes` to some of its arguments.

        It shares what is not changed, the store and open extensions too. Its runs and subscribers
        are its own, and it has none to begin with.
        """
        other = copy.copy(self)
        other._set_up(attrs.evolve(self.config, **config_fields(**changes)), self._opener)
        return other

    @classmethod
    async def create(
        cls,
        model: Model | None = None,
        *,
        output_type: "TypeForm[T]" = str,  # type: ignore[assignment]
        **options: Any,
    ) -> "Agent[Deps, T]":
        """Make an agent and open it, so that an extension's `init` error is raised here.

        The `model`, the `output_type` and the `options` are the arguments of `Agent`.
        """
        make: Any = cls
        agent: Agent[Deps, T] = make(model, output_type=output_type, **options)
        return await agent.__aenter__()

    # Runs

    async def run(self, prompt: Prompt, **options: Unpack[InputOptions[Deps]]) -> RunResult[Output]:
        """Answer a prompt. Returns a completed or paused result, and otherwise raises.

        Raises:
            ProviderError: No model answered, after retries and failover.
            RunDenied: A guard refused the run, or the model did not correct a rejected reply.
            MaxTurnsExceeded: The model had not finished after `max_turns` turns.
            RunCancelled: The agent was closed meanwhile.
            SessionBusy: The session has another run.
            StoreError: The session could not be read or written.
            UsageError: The prompt or an option cannot work.
        """
        if prompt is None:
            raise UsageError("run needs a prompt; to go on with no new input, use continue_run")
        return await self._to_end(prompt, options)

    async def continue_run(
        self, session_id: str, **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[Output]:
        """Go on with no new input: take up any open calls, then ask the model.

        It raises as `run` does, and `SessionNotFound` if the session has no messages.
        """
        return await self._to_end(None, {**options, "session_id": session_id})

    async def resume(
        self,
        session_id: str,
        decisions: Mapping[str, Decision] | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[Output]:
        """Finish what a pause or a crash left unfinished. A finished session gives its answer.

        Args:
            decisions: By the ids in `pending`: `Approve`, `Reject`, or for a deferred call its
                `Result`. A call with a `Result` waits up to 30 seconds for a busy session.

        Raises:
            UsageError: A decision does not fit what is pending.
            InvalidArguments: The arguments in an `Approve` do not fit the tool.
            CovoError: Any that `continue_run` raises.
        """
        given = {"session_id": session_id, "decisions": {} if decisions is None else decisions}
        return await self._to_end(None, {**options, **given})

    async def check_decisions(
        self,
        session_id: str,
        decisions: Mapping[str, Decision],
        **options: Unpack[RunOptions[Deps]],
    ) -> None:
        """Raise what `resume` would raise about these decisions. Nothing is changed or run."""
        own = {name: each for name, each in options.items() if name != "deps" and each is not None}
        config = await self._config_for(own)
        session = await read_session(config.store, session_id)
        await decided_calls(session, decisions, config, options.get("deps"))

    @asynccontextmanager
    async def stream(
        self, prompt: Prompt | None = None, **options: Unpack[StreamOptions[Deps]]
    ) -> AsyncIterator[StreamedRun[Output]]:
        """Run, continue or resume, and read the events. Leaving the block cancels the run.

        With no `prompt` it is `continue_run`, or with `decisions` it is `resume`.
        """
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
        """Run, continue or resume in the background, until the run ends or the agent closes.

        It takes the `prompt` and the options of `stream`. A failed run raises from its `result`.
        """
        return await self._start(DetachedRun, prompt, options)

    def attach(self, session_id: str) -> DetachedRun[Output]:
        """The session's latest run, if `start` began it in this process; else `SessionNotFound`."""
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

        Args:
            name: The tool's.
            arguments: A mapping, or JSON text as a model writes it.

        Raises:
            InvalidArguments: There is no such tool, or the arguments do not fit it.
            RunDenied: A guard refused the call.
            ApprovalRequired: The call needs approval, and there is no run to pause.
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
        """This agent as a tool of another, which gives it a `prompt` and gets its output.

        Args:
            name: What the calling model knows it by.
            description: Tells that model when to ask it.
            max_depth: How deep agents may nest. A call beyond that gets an error as its result.
        """
        self.known_as = self.known_as or name
        return AgentTool(self, name, description, max_depth, **options)

    # The sync twins

    run_sync = sync_twin(run)
    continue_run_sync = sync_twin(continue_run)
    resume_sync = sync_twin(resume)
    check_decisions_sync = sync_twin(check_decisions)
    invoke_tool_sync = sync_twin(invoke_tool)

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
