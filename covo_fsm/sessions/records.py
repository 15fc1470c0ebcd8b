"""The records of a session's journal, and their form as JSON.

Each kind of record has a version of its own, which goes up when that kind changes.
"""

from typing import Any, Literal

from attrs import field, frozen

from covo_fsm._support.json import dumps, loads
from covo_fsm.errors import InvalidFormat, UsageError
from covo_fsm.machine.converter import structure, unstructure
from covo_fsm.messages import Message, ToolCall, UserMessage
from covo_fsm.result import Approve, Decision, Reject, Resumption
from covo_fsm.sessions.state import Change
from covo_fsm.spending import Spend

# waiting    it has not started
# held       it has not started, and its turn comes after a call that is pending or paused
# pending    a person must decide
# approved   a person has decided, and the engine has yet to act on that
# rejected   the same
# started    it may be running, or may have run
# paused     it has run in part, and calls of its own are pending
# deferred   it has run, and its result will come from outside
#
# A call that has ended has a result in the history, and no state.
CallState = Literal[
    "waiting", "held", "pending", "approved", "rejected", "started", "paused", "deferred"
]


@frozen
class OpenCall:
    """What is known of a call that has no result.

    Attributes:
        id: The call's id.
        state: Where it stands.
        run_id: The run that stored the call. The two ids make its idempotency key.
        had_deps: Whether that run was given `deps`, without which the call must not go on.
        reason: Why it needs a decision.
        arguments: The arguments that the person was shown. They are the ones that run.
        decision: What the person decided.
        in_doubt: Whether it had started before a crash, whatever its state has been since.
        inner: What a tool that paused itself gets back.
        counted: The rules, each with a key, that have counted it in advance.
        data: What its tool gave to `Deferred`.
    """

    id: str
    state: CallState
    run_id: str = ""
    had_deps: bool = False
    reason: str = ""
    arguments: dict[str, Any] | None = None
    decision: Decision | None = None
    in_doubt: bool = False
    inner: Resumption | None = None
    counted: tuple[tuple[str, str], ...] = ()
    data: Any = None

    @property
    def may_have_run(self) -> bool:
        """Whether a later run must assume that the call has taken effect."""
        return self.in_doubt or self.state == "started"

    @property
    def has_begun(self) -> bool:
        """The same, or that it has run in part and waits."""
        return self.may_have_run or self.inner is not None or self.state == "deferred"


@frozen
class Job:
    """A deferred call that the conversation has gone on without.

    Attributes:
        call: The call, with the arguments that it ran with.
        record: What was known of it while it was open.
        is_settled: Whether the flow and the rules are done with it. Its result is then only news.
    """

    call: ToolCall
    record: OpenCall
    is_settled: bool = False


@frozen
class ModelLimits:
    """What one model has turned out not to take of this session.

    Attributes:
        model: The model's name.
        found_at: The length of the history when this was last found to hold. `None` if it has
            worked once, which may have been chance.
        room: How much fits in a request, with its system prompt and tools, in estimated tokens.
        stripped: The places in the history of the messages whose attachments or `native` go.
        withheld: The places of the messages that are left out whole.
    """

    model: str
    found_at: int | None = None
    room: int | None = None
    stripped: tuple[int, ...] = ()
    withheld: tuple[int, ...] = ()

    @property
    def has_refusals(self) -> bool:
        """Whether anything is left out for another reason than room."""
        return bool(self.stripped or self.withheld)


@frozen
class MessageRecord:
    """Appends a message. Its calls count as `started`, unless a `CallRecord` says otherwise.

    Attributes:
        run: The id of the run that stored it.
        had_deps: Whether that run was given `deps`.
        prompt_ids: Adds to the ids of the prompts that the session has taken.
        spent: As in a `UsageRecord`, of which it saves one.
    """

    data: Message
    run: str = ""
    had_deps: bool = False
    prompt_ids: tuple[str, ...] = ()
    spent: tuple[Spend, ...] = ()


@frozen
class HistoryRecord:
    """Replaces the history. `asked` has the ids of the calls that were ever pending.

    `prompt_ids` is as in a `MessageRecord`.
    """

    data: tuple[Message, ...]
    asked: tuple[str, ...] = ()
    prompt_ids: tuple[str, ...] = ()


@frozen
class CallRecord:
    """Replaces what is known of one open call."""

    data: OpenCall


@frozen
class StateRecord:
    """Replaces `context.state`."""

    data: dict[str, Any] = field(repr=False)


@frozen
class StateChangeRecord:
    """Changes parts of `context.state`."""

    data: tuple[Change, ...] = field(repr=False)


@frozen
class InboxRecord:
    """Replaces the steering that waits for delivery."""

    data: tuple[UserMessage, ...]


@frozen
class LimitsRecord:
    """Replaces what is known of the models' limits."""

    data: tuple[ModelLimits, ...]


@frozen
class StageRecord:
    """Sets the stage of the flow. With no `move`, it only restates it.

    A "handoff" is undone with the result before it, if that is taken back and nothing "final" has
    happened since.
    """

    data: str
    move: Literal["handoff", "final"] | None = None


@frozen
class JobsRecord:
    """Changes the jobs whose results are awaited, by the id of the call. `None` ends one."""

    data: dict[str, Job | None]


@frozen
class UsageRecord:
    """Adds requests to what the session has spent."""

    data: tuple[Spend, ...]


@frozen
class MemoryRecord:
    """Changes what rules remember, by rule and key. `None` erases a key, or all of a rule's."""

    data: dict[str, dict[str, Any] | None] = field(repr=False)


Record = (
    MessageRecord
    | HistoryRecord
    | CallRecord
    | StateRecord
    | StateChangeRecord
    | InboxRecord
    | LimitsRecord
    | StageRecord
    | MemoryRecord
    | JobsRecord
    | UsageRecord
)

_KINDS: dict[type[Record], tuple[str, int]] = {
    MessageRecord: ("message", 1),
    HistoryRecord: ("history", 1),
    CallRecord: ("call", 2),
    StateRecord: ("state", 1),
    StateChangeRecord: ("state_change", 2),
    InboxRecord: ("inbox", 1),
    LimitsRecord: ("limits", 2),
    StageRecord: ("stage", 2),
    MemoryRecord: ("memory", 2),
    JobsRecord: ("jobs", 2),
    UsageRecord: ("usage", 2),
}
_CLASSES = {kind: cls for cls, kind in _KINDS.items()}


def encode(record: Record) -> bytes:
    """A record as one line of JSON. One that could not be read back would ruin its session."""
    kind, version = _KINDS[type(record)]
    fields = unstructure(record, brief=True)
    try:
        structure(fields, type(record))
    except InvalidFormat as error:
        raise UsageError(f"cannot store this {kind}: {error}") from None
    return dumps({"v": version, "kind": kind, **fields})


def decode(line: bytes | str) -> Record:
    """The record in a line, of any version so far. Raises `ValueError` or `RecursionError`."""
    match fields := loads(line):
        case {"kind": str(name), "v": int(version)}:
            kind = name, version
        case _:
            raise InvalidFormat(
                f'expected a text "kind" and a number "v", in a {type(fields).__name__}'
            )
    if kind == ("call", 1):
        old: _CallVersion1 = structure(fields.get("data"), _CallVersion1)
        return CallRecord(old.upgraded())
    if kind not in _CLASSES:
        raise InvalidFormat(
            f"its kind, {name!r:.20}, is unknown in format {version}; upgrade covo-fsm to read it"
        )
    return structure(fields, _CLASSES[kind])


@frozen
class _CallVersion1:
    """It had no state: `pending` was set for as long as the call was certainly not running."""

    id: str
    run_id: str
    pending: str | None = None
    approval: Approve | None = None
    rejection: Reject | None = None
    interrupted: bool = False
    inner: Resumption | None = None

    def upgraded(self) -> OpenCall:
        state: CallState
        if self.pending is None:
            state = "started"
        elif self.inner:
            state = "paused"
        else:
            state = "rejected" if self.rejection else "approved" if self.approval else "pending"
        return OpenCall(
            self.id,
            state,
            self.run_id,
            reason=self.pending or "",
            arguments=self.approval.arguments if self.approval else None,
            decision=self.rejection or self.approval,
            in_doubt=self.interrupted,
            inner=self.inner,
        )
