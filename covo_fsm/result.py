"""What a run returns, and the decisions that resume a paused one."""

from typing import Any, Generic, Literal

from attrs import field, frozen
from typing_extensions import TypeVar

from covo_fsm.errors import RunPaused, UsageError
from covo_fsm.messages import WRITTEN_IF_SET, Message, Usage
from covo_fsm.spending import Spend, Spending

Output = TypeVar("Output", default=str, covariant=True)
Status = Literal["completed", "failed", "cancelled", "denied", "rejected", "paused"]


@frozen
class PendingCall:
    """A tool call that waits for the application.

    Attributes:
        id: The key of its decision in `resume`.
        name: The tool's.
        arguments: Those that it will run with, or has.
        reason: Why it waits.
        kind: "approval" if it has not run, and needs `Approve` or `Reject`. "result" if its tool
            has raised `Deferred`, and it needs a `Result`.
        data: What the tool gave to `Deferred`.
    """

    id: str
    name: str
    arguments: dict[str, Any]
    reason: str
    kind: Literal["approval", "result"] = field(default="approval", metadata=WRITTEN_IF_SET)
    data: Any = field(default=None, metadata=WRITTEN_IF_SET)


@frozen
class Approve:
    """Let a pending call run, with other `arguments` if given. `by` says who decided."""

    arguments: dict[str, Any] | None = None
    by: str | None = None


@frozen
class Reject:
    """Refuse a pending call, or stop waiting for its result.

    The model is told the `reason`. `by` says who decided.
    """

    reason: str = ""
    by: str | None = None


@frozen
class Result:
    """The result of a call whose tool has raised `Deferred`.

    Attributes:
        value: Anything that a tool could return.
        is_error: Whether the work failed. It may have taken effect even so.
        by: Who gave it.
    """

    value: Any = None
    is_error: bool = False
    by: str | None = None


Decision = Approve | Reject | Result


@frozen
class Resumption:
    """What a tool that raised `ToolPaused` gets back.

    That is its own `calls` and `memo`, and the `decisions` so far, by id.
    """

    calls: tuple[PendingCall, ...]
    memo: Any = None
    decisions: dict[str, Decision] = field(factory=dict)


@frozen
class RunResult(Spending, Generic[Output]):
    """The outcome of a run.

    Attributes:
        status: "completed" or "paused". Any other is found on an error's `result`.
        messages: The whole history.
        usage: The tokens of this run alone.
        pending: The calls that a paused run waits for.
        output: The model's answer, if the run has completed.
        stage: With a flow, where the session stands.
        spent: Each request of this run.
        state: `context.state`, as the run has left it.
    """

    status: Status
    run_id: str
    session_id: str | None
    messages: tuple[Message, ...] = field(repr=lambda messages: f"<{len(messages)} messages>")
    usage: Usage
    pending: tuple[PendingCall, ...]
    _output: Output
    stage: str | None = None
    spent: tuple[Spend, ...] = field(default=(), repr=False, eq=False)
    state: dict[str, Any] = field(factory=dict, repr=False, eq=False)

    @property
    def output(self) -> Output:
        """The model's answer. A paused run raises `RunPaused`, and a failed one `UsageError`."""
        if self.status == "completed":
            return self._output
        if self.status != "paused":
            raise UsageError(f"a run that ended {self.status} has no output")
        awaited = ", ".join(f"{call.kind} of {call.name}" for call in self.pending)
        paused = RunPaused(f"the run waits for {awaited}: call agent.resume()")
        paused.result = self
        raise paused


@frozen
class SessionView(Spending):
    """A copy of what a session holds. Changing it changes nothing in the store.

    Attributes:
        messages: The history.
        state: Its `context.state`.
        pending: The calls that wait for a decision or a result.
        prompt_ids: Each `prompt_id` that it remembers, the latest last.
        stage: With a flow, where it stands.
        spent: Each request of all its runs.
        last_prompt: The index in `messages` of the latest that the user sent, if there is one.
    """

    messages: tuple[Message, ...]
    state: dict[str, Any]
    pending: tuple[PendingCall, ...]
    prompt_ids: tuple[str, ...]
    stage: str | None = None
    spent: tuple[Spend, ...] = field(default=(), repr=False, eq=False)
    last_prompt: int | None = field(default=None, repr=False, eq=False)

    @property
    def usage(self) -> Usage:
        """The tokens of all its runs."""
        return sum((each.usage for each in self.spent), Usage())
