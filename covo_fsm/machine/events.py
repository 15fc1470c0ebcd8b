"""The events that transitions emit."""

from enum import StrEnum
from typing import Any, ClassVar, Literal, get_args

from attrs import field, frozen

from covo_fsm.messages import (
    EMPTY_REPLY,
    NO_USAGE,
    WRITTEN_IF_SET,
    AssistantMessage,
    Message,
    ToolResult,
    Usage,
)
from covo_fsm.model import DeltaKind
from covo_fsm.result import Decision, Status

SkipReason = Literal["pending", "held", "denied", "invalid", "cancelled"]
Entry = Literal[
    "prompt", "continue", "resume", "replace_history", "signal", "set_stage", "forget", "rewind"
]
Cause = Literal["tool", "unknown", "signal", "set_stage", "rewind"]


class EventType(StrEnum):
    """The name of each event, which is also the name of the trigger that emits it."""

    AGENT_START = "agent_start"
    TURN_START = "turn_start"
    MESSAGE_START = "message_start"
    MESSAGE_UPDATE = "message_update"
    MESSAGE_END = "message_end"
    TOOL_EXECUTION_START = "tool_execution_start"
    TOOL_EXECUTION_UPDATE = "tool_execution_update"
    TOOL_EXECUTION_END = "tool_execution_end"
    TOOL_SKIPPED = "tool_skipped"
    TURN_END = "turn_end"
    AGENT_END = "agent_end"
    HISTORY_APPEND = "history_append"
    HISTORY_REPLACE = "history_replace"
    STAGE_CHANGE = "stage_change"
    CUSTOM = "custom"


@frozen
class TurnContext:
    """Which turn this is, counting from 1, and the ids of the `open_calls` that it takes up.

    A turn with a `purpose` is an aside: a hook's own request, such as for a summary. It has the
    number of the turn that it comes before or after.
    """

    number: int = 1
    open_calls: tuple[str, ...] = ()
    purpose: str = field(default="", metadata=WRITTEN_IF_SET)


# Events have no slots: a frozen class with a __dict__ is built in half the time.
@frozen(slots=False, kw_only=True)
class Event:
    """What every event has. The `Lifecycle` fills it in.

    Attributes:
        seq: Its place among the events of its run, from 0.
        timestamp: Unix time, in seconds.
    """

    type: ClassVar[EventType]
    run_id: str = ""
    session_id: str | None = None
    seq: int | None = None
    timestamp: float = 0.0


@frozen(slots=False)
class Closing(Event):
    """An event that closes a scope with a `status`. `error` is the text of what ended it."""

    status: Status = "completed"
    error: str | None = None


@frozen(slots=False)
class AgentStart(Event):
    """A run begins, in the way that `entry` names.

    Attributes:
        parent_run_id: The run whose tool or hook started it.
        decisions: Those that it acts on as it takes up open calls, by the ids in `pending`.
        stage: With a flow, where the session stands.
    """

    type = EventType.AGENT_START
    entry: Entry = "prompt"
    parent_run_id: str | None = None
    decisions: dict[str, Decision] | None = field(default=None, metadata=WRITTEN_IF_SET)
    stage: str | None = field(default=None, metadata=WRITTEN_IF_SET)


@frozen(slots=False)
class TurnStart(Event):
    """A turn begins: one reply of the model, and the calls in it."""

    type = EventType.TURN_START
    turn: TurnContext = TurnContext()


@frozen(slots=False)
class MessageStart(Event):
    """An attempt at a model request begins. Attempts count from 1 in each turn."""

    type = EventType.MESSAGE_START
    model: str = ""
    attempt: int = 1


@frozen(slots=False)
class MessageUpdate(Event):
    """A piece of the reply: a `delta` of some `kind`. `call_id` and `name` say of which call."""

    type = EventType.MESSAGE_UPDATE
    kind: DeltaKind = "text"
    delta: str = ""
    call_id: str | None = None
    name: str | None = None


@frozen(slots=False)
class MessageEnd(Closing):
    """The attempt is over. `message` is the reply as far as it arrived, and `usage` its tokens.

    The reply in an aside is no answer. Its text is in `aside`, and `message` is empty.
    """

    type = EventType.MESSAGE_END
    message: AssistantMessage = EMPTY_REPLY
    usage: Usage = NO_USAGE
    aside: str = field(default="", metadata=WRITTEN_IF_SET)


@frozen(slots=False)
class ToolExecutionStart(Event):
    """A call has passed its guards, and starts.

    It is a `repeat` if an interruption has left it in doubt, and its tool is safe to run again.
    """

    type = EventType.TOOL_EXECUTION_START
    call_id: str = ""
    name: str = ""
    arguments: dict[str, Any] = field(factory=dict)
    repeat: bool = field(default=False, metadata=WRITTEN_IF_SET)


@frozen(slots=False)
class ToolExecutionUpdate(Event):
    """A running call reports progress: the `data` that it gave to `context.update`."""

    type = EventType.TOOL_EXECUTION_UPDATE
    call_id: str = ""
    name: str = ""
    data: Any = None


@frozen(slots=False)
class ToolExecutionEnd(Closing):
    """A call is over. `result` is what the model will be told."""

    type = EventType.TOOL_EXECUTION_END
    call_id: str = ""
    name: str = ""
    result: ToolResult | None = None


@frozen(slots=False)
class ToolSkipped(Event):
    """A call does not start in this run. `detail` gives the `reason` in words."""

    type = EventType.TOOL_SKIPPED
    call_id: str = ""
    name: str = ""
    reason: SkipReason = "cancelled"
    detail: str = ""


@frozen(slots=False)
class TurnEnd(Closing):
    """The turn is over."""

    type = EventType.TURN_END
    turn: TurnContext = TurnContext()


@frozen(slots=False)
class AgentEnd(Closing):
    """The run is over. `usage` is its total. With a flow, `stage` is where it has led."""

    type = EventType.AGENT_END
    usage: Usage = NO_USAGE
    stage: str | None = field(default=None, metadata=WRITTEN_IF_SET)


@frozen(slots=False)
class HistoryAppend(Event):
    """A message was added to the history."""

    type = EventType.HISTORY_APPEND
    message: Message = EMPTY_REPLY


@frozen(slots=False)
class HistoryReplace(Event):
    """The whole history was replaced."""

    type = EventType.HISTORY_REPLACE
    messages: tuple[Message, ...] = ()


@frozen(slots=False)
class StageChange(Event):
    """The flow has moved from the stage `source` to `dest`, and that is stored.

    `trigger` is a tool's name, or a signal's. `cause` is "unknown" where the call's outcome is.
    """

    type = EventType.STAGE_CHANGE
    source: str = ""
    dest: str = ""
    trigger: str = ""
    cause: Cause = "tool"


@frozen(slots=False)
class Custom(Event):
    """The `name` and `data` of `context.emit`. As a snapshot for one listener, it has no `seq`."""

    type = EventType.CUSTOM
    name: str = ""
    data: Any = None


AgentEvent = (
    AgentStart
    | TurnStart
    | MessageStart
    | MessageUpdate
    | MessageEnd
    | ToolExecutionStart
    | ToolExecutionUpdate
    | ToolExecutionEnd
    | ToolSkipped
    | TurnEnd
    | AgentEnd
    | HistoryAppend
    | HistoryReplace
    | StageChange
    | Custom
)

EVENT_CLASSES: dict[str, type[AgentEvent]] = {cls.type: cls for cls in get_args(AgentEvent)}


@frozen
class Step:
    """A transition that has hooks but emits no event."""

    type: str


REPLY_ACCEPTED = Step("reply_accepted")
BATCH_OPENS = Step("batch_opens")
BATCH_CLOSES = Step("batch_closes")
