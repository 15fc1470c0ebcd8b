"""Who is calling, and what their request holds."""

import inspect
from collections.abc import Awaitable, Callable, Collection
from typing import Annotated, Any, Literal, TypeVar, cast

import msgspec
from attrs import field, frozen
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from covo_fsm import Approve, Decision, Deny, Reject, UsageError
from covo_fsm._support.callbacks import awaited
from covo_fsm.integrations.agui.content import Content

MAX_ID = 256
MAX_MESSAGES = 20_000
STATE_KEYS = ("machine", "revision", "stage", "session")  # ours, which a client sends back

T = TypeVar("T")


def _checked_id(what: str, value: object) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_ID and value.isprintable()):
        raise UsageError(f"{what} must be printable text of 1 to {MAX_ID} characters")
    return value


def session_id(user: str, thread_id: str) -> str:
    """The session of one user's `thread_id`. The length in it keeps any two pairs apart."""
    user, thread_id = _checked_id("a user", user), _checked_id("threadId", thread_id)
    return f"ag-ui:{len(user)}:{user}:{thread_id}"


@frozen
class Caller:
    """A signed-in user, by an id that is theirs for good, and the `deps` of their runs."""

    user: str
    deps: Any = field(default=None, repr=False)

    def __attrs_post_init__(self) -> None:
        _checked_id("a user", self.user)

    def session_of(self, thread_id: str) -> str:
        """The session of a `thread_id` that this user's client names. A bad one gives HTTP 422."""
        try:
            return session_id(self.user, thread_id)
        except UsageError as error:
            raise HTTPException(422, str(error)) from None


Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


# The library's `RunAgentInput` parses every message in full, and goes on after an error:
# 1 MiB of bad messages would hold the event loop for a second.


class ThreadInput(msgspec.Struct, rename="camel"):
    """The body of a request that only names a thread."""

    thread_id: str
    run_id: str = "connect"


class Sent(msgspec.Struct, rename="camel"):
    """A message as a client sends it."""

    role: str
    id: str
    content: msgspec.Raw = msgspec.Raw(b"null")
    tool_call_id: str = ""
    error: str | None = None
    name: str | None = None
    encrypted_value: str | None = None
    subagent_run_id: str | None = None

    @property
    def parsed(self) -> Content:
        """The content of a user message or a tool message."""
        return cast(Content, parsed(f"the content of {self.id!r:.80}", self.content, Content))

    def require_plain(self) -> None:
        """Refuse what a stored message has no place for."""
        if self.name or self.encrypted_value or self.subagent_run_id:
            raise HTTPException(422, "name, encryptedValue and subagentRunId are not supported")


class Declaration(msgspec.Struct):
    """A tool that a client offers to run."""

    name: str
    description: str = ""
    parameters: msgspec.Raw = msgspec.Raw(b"null")


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: msgspec.Raw = msgspec.Raw(b"{}")


class RunAgentInput(msgspec.Struct, rename="camel", forbid_unknown_fields=True):
    """The body of a request for a run, under the protocol's name."""

    thread_id: str
    run_id: str
    messages: Annotated[list[Sent], msgspec.Meta(max_length=MAX_MESSAGES)] = []
    resume: list[_Resume] | None = None
    tools: list[Declaration] | None = None
    state: Any = None
    context: Any = None
    forwarded_props: Any = None
    parent_run_id: str | None = None
    protocol_version: str | None = None

    def __post_init__(self) -> None:
        if self.parent_run_id:
            raise ValueError("parentRunId is not supported: a thread has no branches")
        if (self.protocol_version or "1").partition(".")[0] != "1":
            raise ValueError("protocolVersion must be 1.x")
        # Reasoning is our own coming back, and activity is for the client's screen alone.
        self.messages = [m for m in self.messages if m.role not in ("reasoning", "activity")]
        for each in self.messages:
            if each.role not in ("user", "assistant", "tool"):
                raise ValueError(f"a client cannot send a message of the role {each.role!r:.40}")

    @property
    def revision(self) -> str:
        """That of the last state which the client has heard."""
        return str(self.state.get("revision", "")) if isinstance(self.state, dict) else ""

    @property
    def page_data(self) -> dict[str, Any]:
        """What the page itself has put in `state`, `context` and `forwardedProps`."""
        fields = {
            "state": _without(self.state, STATE_KEYS),
            "context": self.context,
            "forwardedProps": _without(self.forwarded_props, ["__copilotkitRequestId"]),
        }
        return {name: value for name, value in fields.items() if value not in (None, {}, [])}


def _without(data: Any, keys: Collection[str]) -> Any:
    return {k: v for k, v in data.items() if k not in keys} if isinstance(data, dict) else data


class Answer(msgspec.Struct, forbid_unknown_fields=True):
    """A decision on a tool call."""

    approved: bool
    reason: str = ""


async def identify(request: Request, authenticate: Authenticate) -> Caller:
    """Ask the application who this is. A sync function may block, so it gets a thread."""
    try:
        if inspect.iscoroutinefunction(authenticate):
            caller: object = await authenticate(request)
        else:
            caller = await awaited(await run_in_threadpool(authenticate, request))
    except Deny as denial:
        raise HTTPException(403, denial.reason) from None
    if caller is None:
        raise HTTPException(401, "not signed in")
    if not isinstance(caller, Caller):
        raise UsageError(f"authenticate returns a Caller or None, not {type(caller).__name__}")
    return caller


async def read_body(request: Request, shape: type[T], max_bytes: int) -> T:
    """The JSON body. Another site's page cannot send that content type without a preflight."""
    if request.headers.get("content-type", "").split(";")[0].strip().lower() != "application/json":
        raise HTTPException(415, "Content-Type must be application/json")
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > max_bytes:
                raise HTTPException(413, f"the body is over the limit of {max_bytes} bytes")
    except ClientDisconnect:
        raise HTTPException(400, "the body was cut short") from None
    return cast(T, parsed("the body", body, shape))


def parsed(what: str, data: bytes | bytearray | msgspec.Raw, shape: Any) -> Any:
    """JSON of this shape, or a refusal that says `what` was wrong."""
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"{what}: {error!s:.400}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(422, f"{what} is not valid JSON: {error}") from None


def decisions_in(body: RunAgentInput, user: str) -> dict[str, Decision]:
    """The decisions by interrupt id. Only an explicit `"approved": true` approves."""
    decisions = {entry.interrupt_id: _decision(entry, user) for entry in body.resume or ()}
    if len(decisions) < len(body.resume or ()):
        raise HTTPException(422, "resume answers one interrupt twice")
    return decisions


def _decision(entry: _Resume, user: str) -> Decision:
    if entry.status == "cancelled":
        return Reject(by=user)
    answer = parsed("resume.payload", entry.payload, Answer)
    return Approve(by=user) if answer.approved else Reject(answer.reason, by=user)
