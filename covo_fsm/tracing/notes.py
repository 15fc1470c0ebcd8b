"""What a trace holds beside a run's events, and the JSON form of its messages and requests."""

from typing import Any, Self

from attrs import evolve, field, frozen

from covo_fsm import File, Image, Message, ModelRequest, PendingCall, Spend, ToolResult
from covo_fsm._support.json import loads
from covo_fsm.machine import structure, unstructure
from covo_fsm.sessions import Job, OpenCall

Data = dict[str, Any]
Changes = list[list[int] | Message]

LARGEST_ATTACHMENT = 2**30  # bytes


@frozen
class Attempt:
    """One call of a tool's function: the Unix time that it `began`, and what it raised."""

    began: float
    error: str | None = None
    traceback: str | None = None


@frozen
class Notes:
    """What was known as an event was emitted, and is no part of it.

    Attributes:
        call_id: The call whose tool began this run, or emitted this `custom` event.
        within: At `agent_start`: the run of the tracing session that it began in.
        state: There too, the session's `state`,
        memory: what its rules remembered,
        calls: its open calls, which may be `None` if no agent made the run,
        jobs: its jobs,
        inbox: and the messages that waited for the model.
        flow: The flow's edges, each as its source, trigger and destination.
        results: What the run was given for deferred calls.
        errand: Of a run with no turns: its `subject`, such as a signal's name; `data` and `id`.
        rewritten: At the `history_append` of a prompt: whether a hook has changed it.
        attempts: At `tool_execution_end`: each call of the function,
        arguments: the arguments, if middleware has changed them,
        is_text: whether its value was a `str`,
        changed: the keys of `state` that were set while it ran,
        removed: and those that were deleted.
        traceback: There and at `agent_end`: where the error came from.
        spent: At `agent_end`: each request of the run and of its sub-agents,
        pending: and the calls that wait.
    """

    call_id: str | None = None
    within: str | None = None
    state: Data = field(factory=dict)
    memory: dict[str, Data] = field(factory=dict)
    calls: tuple[OpenCall, ...] | None = None
    jobs: tuple[Job, ...] = ()
    inbox: tuple[Message, ...] = ()
    flow: tuple[tuple[str, str, str], ...] = ()
    results: tuple[ToolResult, ...] = ()
    errand: Data = field(factory=dict)
    rewritten: bool = False
    attempts: tuple[Attempt, ...] = ()
    arguments: Data | None = None
    is_text: bool = False
    changed: Data = field(factory=dict)
    removed: tuple[str, ...] = ()
    traceback: str | None = None
    spent: tuple[Spend, ...] = ()
    pending: tuple[PendingCall, ...] = ()


@frozen
class Request:
    """What a model was sent, after all hooks and transforms.

    The `system_prompt` is whole. `tools`, `settings` and the schema of the `output` are JSON data.
    """

    messages: tuple[Message, ...] = field(default=(), repr=False)
    system_prompt: str = ""
    tools: Any = ()
    settings: Any = None
    output: Any = None

    @classmethod
    def of(cls, request: ModelRequest) -> Self:
        """The same request in this form."""
        return cls(request.messages, *(part_of(request, name) for name in PARTS))


PARTS = ("system_prompt", "tools", "settings", "output")  # of a request, beside its messages
WITH_SCHEMAS = ("tools", "output")


def part_of(request: ModelRequest, name: str) -> Any:
    """One of `PARTS` as JSON data."""
    return unstructure(getattr(request, name), brief=True)


def message_data(message: Message) -> Data:
    """A message without what can be neither read nor redacted: native data, and files' bytes."""
    parts = getattr(message, "attachments", None) or getattr(message, "content", "")
    if isinstance(parts, str):
        data: Data = unstructure(message, brief=True)
        data.pop("native", None)
        return data
    key = "attachments" if message.role == "tool" else "content"
    bare: Data = unstructure(evolve(message, **{key: ()}), brief=True)  # type: ignore[arg-type]
    return bare | {key: [part if isinstance(part, str) else _described(part) for part in parts]}


def _described(part: Image | File) -> Data:
    data: Data = unstructure(evolve(part, data=part.data and b""), brief=True)
    if part.data:
        data["size"] = len(part.data)
    elif part.url and part.url[:5].lower() == "data:" and not part.url.endswith(" bytes]"):
        head, _, body = part.url.partition(",")
        size = len(body.rstrip("=")) * 3 // 4 if head.endswith(";base64") else len(body)
        data["url"] = f"{head},[{size} bytes]"
    return data


def message_in(text: bytes) -> Message:
    """The reverse of `message_data`. An attachment has as many zeros as it had bytes."""
    data = loads(text)
    parts = isinstance(data, dict) and (data.get("attachments") or data.get("content"))
    message: Message = structure(data, Message)
    if not isinstance(parts, list):
        return message
    key = "attachments" if message.role == "tool" else "content"
    filled = list(getattr(message, key))
    for place, part in enumerate(parts):
        if size := isinstance(part, dict) and structure(part.get("size", 0), int):
            filled[place] = evolve(filled[place], data=bytes(min(size, LARGEST_ATTACHMENT)))
    return evolve(message, **{key: tuple(filled)})  # type: ignore[arg-type]


def changes(old: tuple[Message, ...], new: tuple[Message, ...]) -> Changes:
    """One list of messages by another: new messages, and [start, end] for each stretch of old."""
    kept = len(old) if new[: len(old)] == old else 0
    places = {} if kept else {id(message): place for place, message in enumerate(old)}
    items: Changes = [[0, kept]] if kept else []
    for message in new[kept:]:
        if (place := places.get(id(message))) is None:
            items.append(message)
        elif items and isinstance(items[-1], list) and items[-1][1] == place:
            items[-1][1] += 1
        else:
            items.append([place, place + 1])
    return items
