"""The one argument that every hook takes."""

from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from typing import Any, Generic

from attrs import evolve
from typing_extensions import TypeVar

from covo_fsm._support.json import json_copy
from covo_fsm.errors import CovoError, ToolPaused, UsageError
from covo_fsm.hooks.host import Aside, Host, PassedDown
from covo_fsm.machine.events import Entry
from covo_fsm.machine.lifecycle import Handler
from covo_fsm.messages import (
    NO_USAGE,
    AssistantMessage,
    Message,
    Prompt,
    ToolCall,
    ToolResult,
    Usage,
    UserMessage,
)
from covo_fsm.model import Finish, ModelRequest, Provider
from covo_fsm.result import Approve, Decision, Resumption, RunResult, Status
from covo_fsm.sessions.history import sendable
from covo_fsm.sessions.records import (
    CallRecord,
    InboxRecord,
    JobsRecord,
    MemoryRecord,
    OpenCall,
    Record,
)
from covo_fsm.spending import Spend, Spending

Deps = TypeVar("Deps", default=Any)

CURRENT_RUN: ContextVar["RunContext[Any] | None"] = ContextVar("covo_fsm_run", default=None)


def current_run() -> "RunContext[Any] | None":
    """The context of the run that this code is part of, or `None` outside any."""
    return CURRENT_RUN.get()


class BrokenContract(UsageError):
    """A hook did what its phase does not allow. The chain adds the hook's name."""


class RunContext(Spending, Generic[Deps]):
    """The run, as a hook or tool sees it. After-hooks also see `status` and `error`."""

    __slots__ = ("_asked_by", "_error", "_host", "_status")
    _asked_by: object  # the hooks that raised ApprovalRequired, once any has

    def __init__(self, host: Host) -> None:
        self._host = host
        self._status: Status | None = None
        self._error: BaseException | None = None

    @property
    def deps(self) -> Deps:
        """What the caller passed as `deps=`. It is never stored."""
        deps: Deps = self._host.deps
        return deps

    @property
    def session_id(self) -> str | None:
        """The session, if the run has one."""
        return self._host.session.id

    @property
    def outer_session_id(self) -> str | None:
        """In a sub-agent, the session of the conversation that it works for. Else `session_id`."""
        return self._host.keeper().session.id

    @property
    def run_id(self) -> str:
        """The id that this run's events carry."""
        return self._host.run_id

    @property
    def entry(self) -> Entry | None:
        """How the run was started. `None` under `invoke_tool`."""
        return self._host.entry

    @property
    def model(self) -> Provider | None:
        """The model that the run asks."""
        return self._host.model

    @property
    def turn(self) -> int:
        """The number of the latest turn, from 1; 0 before the first."""
        return self._host.turn

    @property
    def usage(self) -> Usage:
        """The tokens that this run has used so far, failed attempts included."""
        return self._host.usage

    @property
    def spent(self) -> Sequence[Spend]:  # type: ignore[override]
        """Each request of this run so far. A sub-agent's are added when it ends."""
        return tuple(self._host.spent)

    @property
    def messages(self) -> tuple[Message, ...]:
        """The history as it is now."""
        return tuple(self._host.session.history.messages)

    @property
    def state(self) -> dict[str, Any]:
        """JSON data of this session's own, stored with the history."""
        return self._host.session.state

    @property
    def stage(self) -> str | None:
        """Where the session stands in its flow."""
        return self._host.session.stage

    @property
    def status(self) -> Status | None:
        """How the phase ended. `None` until it has."""
        return self._status

    @property
    def error(self) -> BaseException | None:
        """What ended the phase, if it did not complete."""
        return self._error

    @property
    def phase(self) -> "RunContext[Deps] | None":
        """For a subscriber that hears a scope open or close: the context that its hooks get.

        At `message_start` it has the `request` that the model gets; at an end, the `error` itself.
        """
        phase: RunContext[Deps] | None = self._host.phase
        return phase

    @property
    def given(self) -> dict[str, Any]:
        """What the run was started with, before any hook.

        That is its `flow`, its `prompt`, and the `results` of deferred calls as `ToolResult`s. A
        run with no turns has its own arguments too, such as a signal's `name`, `data` and `id`.
        """
        return self._host.given

    def records(self) -> list[Record]:
        """The session's open calls, jobs and waiting input, and the memory of its rules."""
        host, memory = self._host, dict[str, Any]()
        for keeper in (host, *host.rulebooks):  # a sub-agent's rules are remembered by its caller
            known = keeper.session.memory.items()
            memory |= {name.removeprefix(host.memory_prefix): values for name, values in known}
        calls = map(CallRecord, host.session.calls.values())
        waiting = JobsRecord(dict(host.session.jobs)), InboxRecord(tuple(host.session.inbox))
        return [*calls, *waiting, MemoryRecord(json_copy(memory))]

    def emit(self, name: str, data: Any = None) -> None:
        """Emit a `custom` event of this `name`, with a JSON copy of `data`, from any thread."""
        self._host.emit(name, data)

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        """Call `handler` with the rest of this run's events. Returns what unsubscribes it."""
        return self._host.subscribe(handler)

    def steer(self, prompt: Prompt) -> None:
        """Add a user message before the next turn, or raise `RunEnded`."""
        self._host.steer(prompt)

    def stop(self, error: Exception) -> None:
        """Stop the run, interrupting what it waits for. The caller gets `error`."""
        self._host.abort(error)

    def add_usage(self, usage: Usage | Spend, model: Provider | str = "") -> None:
        """Count tokens spent outside the loop, such as by a tool's own model call.

        Without the `model`, such as "openai:gpt-5", the run's cost is unknown. One of another
        run's `spent` is counted as it is.
        """
        if isinstance(usage, Spend):
            self._host.spend(usage)
        elif usage != NO_USAGE:
            self._host.spend(Spend.of(model, usage))

    async def replace_history(self, messages: Sequence[Message]) -> None:
        """Replace the whole history at once. Meant for `before_turn` and `after_turn`."""
        await self._host.replace_history(messages)

    async def ask_model(
        self,
        messages: Sequence[Message],
        *,
        system_prompt: str = "",
        models: Sequence[Provider] = (),
        purpose: str = "aside",
        transformed: bool = False,
    ) -> AssistantMessage:
        """Make a request of your own between two turns, such as for a summary.

        It has the run's settings, retries, model hooks and events, and its tokens count. The reply
        is not streamed or stored, and is never the answer.

        Args:
            messages: What to send.
            system_prompt: In place of the agent's.
            models: In place of the run's, in the order of failover.
            purpose: Tells hooks and listeners what the request is for.
            transformed: Whether the messages come from `transform`, and need not pass it again.

        Raises:
            ProviderError: No model answered. The run goes on if you catch this.
        """
        aside = Aside(messages, system_prompt, models, purpose or "aside", transformed)
        return await self._host.ask_model(aside)

    async def transform(self, messages: Sequence[Message]) -> Sequence[Message]:
        """Messages as a model would get them, after the extensions' `transform_context`."""
        return await self._host.transform(messages)

    def pass_down(
        self,
        *,
        hook: object = None,
        guard: "Callable[[ToolContext[Any]], object] | None" = None,
        middleware: "Callable[[ToolContext[Any], Any], Any] | None" = None,
    ) -> None:
        """Bind the runs that this run's tools start from now on, at any depth.

        Args:
            hook: A lifecycle hook, which goes before those of each such run.
            guard: A tool guard, which goes before those of its extensions.
            middleware: It goes inside that run's own, and so has the last word on a call.
        """
        if (binding := PassedDown(hook, guard, middleware)) not in self._host.passed_down:
            self._host.passed_down.append(binding)

    def _ended(self, status: Status, error: BaseException | None) -> None:
        self._status, self._error = status, error


class AgentContext(RunContext[Deps]):
    """The context of the run hooks."""

    __slots__ = ("_prompt", "_result")

    def __init__(self, host: Host, prompt: UserMessage | None) -> None:
        RunContext.__init__(self, host)
        self._prompt = prompt
        self._result: RunResult[Any] | None = None

    @property
    def prompt(self) -> Prompt | None:
        """The new input, or `None` when the run goes on without any. A guard may set it."""
        return None if self._prompt is None else self._prompt.content

    @prompt.setter
    def prompt(self, prompt: Prompt) -> None:
        if self._prompt is None:
            raise BrokenContract(f"a run whose entry is {self.entry!r} has no prompt to change")
        self._prompt = UserMessage(prompt)

    @property
    def result(self) -> RunResult[Any] | None:
        """The run's result, once it has ended. `None` if it never started."""
        return self._result


class ModelContext(RunContext[Deps]):
    """The context of the model hooks and `check_response`, for one attempt."""

    __slots__ = ("_finish", "_new_turn", "_request", "_response", "_response_usage")

    def __init__(self, host: Host, request: ModelRequest) -> None:
        RunContext.__init__(self, host)
        self._request = request
        self._response: AssistantMessage | None = None
        self._response_usage = NO_USAGE
        self._finish: Finish | None = None
        self._new_turn = False

    @property
    def request(self) -> ModelRequest:
        """What the model is sent. `before_model_call` may set it to a changed copy."""
        return self._request

    @request.setter
    def request(self, request: ModelRequest) -> None:
        if not isinstance(request, ModelRequest):
            raise BrokenContract(f"request must be a ModelRequest, not {type(request).__name__}")
        if request.messages is not self._request.messages:
            try:
                request = evolve(request, messages=sendable(request.messages))
            except CovoError as error:
                raise BrokenContract(str(error)) from None
        self._request = request

    @property
    def response(self) -> AssistantMessage | None:
        """The reply: whole in `check_response`, then as `message_end` carried it."""
        return self._response

    @property
    def response_usage(self) -> Usage:
        """The tokens of this attempt alone."""
        return self._response_usage

    @property
    def finish(self) -> Finish | None:
        """How the provider ended the reply, with its id and model. `None` if it never did."""
        return self._finish

    def retry_in_new_turn(self) -> None:
        """In `after_model_call`, after a `ProviderError`: begin a new turn instead of failing."""
        self._new_turn = True


class BatchContext(RunContext[Deps]):
    """The context of the batch hooks, for all calls of one turn."""

    __slots__ = ("_calls", "_decisions", "_results")

    def __init__(
        self,
        host: Host,
        calls: tuple[ToolCall, ...],
        decisions: dict[str, Decision],
        results: Callable[[], tuple[ToolResult, ...]],
    ) -> None:
        RunContext.__init__(self, host)
        self._calls = calls
        self._decisions = decisions
        self._results = results

    @property
    def calls(self) -> tuple[ToolCall, ...]:
        """The calls, in order. Valid ones have their arguments as read, with defaults."""
        return self._calls

    @property
    def approved(self) -> bool:
        """Whether a person has decided on every one of the calls."""
        return all(call.id in self._decisions for call in self._calls)

    @property
    def decisions(self) -> dict[str, Decision]:
        """What people have decided, by the ids that `pending` gave."""
        return dict(self._decisions)

    @property
    def results(self) -> tuple[ToolResult, ...]:
        """The results stored so far, in call order. A pending call has none."""
        return self._results()


class ToolContext(RunContext[Deps]):
    """The context of one call: for tool hooks, middleware and the tool itself."""

    __slots__ = (
        "_attempts",
        "_call",
        "_idempotent",
        "_note_progress",
        "_passage",
        "_record",
        "_result",
        "_timeout",
        "arguments",
    )

    arguments: dict[str, Any]
    """The validated arguments, as JSON data. Middleware may change them."""

    def __init__(self, host: Host, call: ToolCall, record: OpenCall) -> None:
        RunContext.__init__(self, host)
        self.arguments = call.arguments
        self._call = call
        self._record = record
        self._attempts: Sequence[Any] = ()
        self._idempotent = False
        self._timeout: float | None = None
        self._note_progress: Callable[[ToolPaused], Awaitable[None]] | None = None
        self._passage: Any = None  # set if a flow or a rule concerns the call
        self._result: Any = None

    @property
    def call_id(self) -> str:
        """The id of this call, unique in its session's history."""
        return self._call.id

    @property
    def name(self) -> str:
        """The tool's name."""
        return self._call.name

    @property
    def approved(self) -> bool:
        """Whether a person approved this call."""
        return isinstance(self._record.decision, Approve)

    @property
    def idempotent(self) -> bool:
        """Whether the tool says that it is safe to run again."""
        return self._idempotent

    @property
    def timeout(self) -> float | None:
        """The seconds that the call is given, by its tool or else by the agent."""
        return self._timeout

    @property
    def idempotency_key(self) -> str:
        """A UUID that belongs to this call alone, and is the same after a resume or a crash."""
        import uuid

        return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{self._record.run_id}:{self._call.id}"))

    @property
    def attempts(self) -> list[tuple[float, Exception | None]]:
        """For each call of the function so far: the Unix time that it began, and what it raised."""
        return [(each.began, each.error) for each in self._attempts]

    @property
    def resumed(self) -> Resumption | None:
        """Set if this call has raised `ToolPaused` before."""
        return self._record.inner

    @property
    def result(self) -> Any:
        """In after-hooks: the value that the tool, or its middleware, returned."""
        return self._result

    def note_effect(self) -> None:
        """Say that the call may have taken effect. If it fails after this, that is unknown."""
        self._host.with_effects.add(self._call.id)

    def update(self, data: Any = None) -> None:
        """Report progress as `data`, from any thread. Once the call ends, this does nothing."""
        self._host.update(self._call.id, self._call.name, data)


class SignalContext(RunContext[Deps]):
    """The context of a signal's `guard`, `when` and `after`.

    Attributes:
        name: The signal's name.
        data: What was passed as `data=`. The session does not keep it; a trace does, masked.
    """

    __slots__ = ("data", "name")

    def __init__(self, host: Host, name: str, data: Any) -> None:
        RunContext.__init__(self, host)
        self.name = name
        self.data = data


class PersistContext(RunContext[Deps]):
    """The context of the persist hooks, for one message."""

    __slots__ = ("_message",)

    def __init__(self, host: Host, message: Message) -> None:
        RunContext.__init__(self, host)
        self._message = message

    @property
    def message(self) -> Message:
        """What is stored. `before_message_persist` may set it, keeping its role and call ids."""
        return self._message

    @message.setter
    def message(self, message: Message) -> None:
        if _identity(message) != _identity(self._message):
            raise BrokenContract("a changed message must keep its role and its tool call ids")
        old = self._message
        if (
            isinstance(message, AssistantMessage)
            and isinstance(old, AssistantMessage)
            and message.thinking != old.thinking
            and message.native == old.native
        ):  # the provider's own copy of the thinking would undo a redaction
            message = evolve(message, native=None)
        self._message = message


def _identity(message: object) -> object:
    if isinstance(message, AssistantMessage):
        return [(call.id, isinstance(call.arguments, dict)) for call in message.tool_calls]
    return message.call_id if isinstance(message, ToolResult) else type(message)
