"""Who is calling, and the little that we take from their request."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import msgspec
from attrs import field, frozen
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from covo_fsm import Approve, Deny, Reject, UsageError
from covo_fsm._support.callbacks import awaited

MAX_ID = 256

T = TypeVar("T")


def _checked_id(what: str, value: object) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_ID and value.isprintable()):
        raise UsageError(f"{what} must be printable text of 1 to {MAX_ID} characters")
    return value


def session_id(user: str, thread_id: str) -> str:
    """The session of one user's thread. The length in it keeps any two pairs apart."""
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
        """The session of a thread that this user's client names."""
        try:
            return session_id(self.user, thread_id)
        except UsageError as error:
            raise HTTPException(422, str(error)) from None


Authenticate = Callable[[Request], Caller | Awaitable[Caller | None] | None]


# Only what we take is parsed. The library's `RunAgentInput` checks the rest too, and goes on after
# an error: 1 MiB of bad messages would hold the event loop for a second.


class ThreadInput(msgspec.Struct, rename="camel"):
    """The body of a request that only names a thread."""

    thread_id: str
    run_id: str = "connect"


class _Message(msgspec.Struct):
    role: str
    id: str
    content: msgspec.Raw = msgspec.Raw(b"null")


class _Part(msgspec.Struct):
    type: str
    text: str = ""


class _Resume(msgspec.Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: msgspec.Raw = msgspec.Raw(b"{}")


class RunInput(msgspec.Struct, rename="camel"):
    """Our part of a `RunAgentInput`."""

    thread_id: str
    run_id: str
    messages: list[_Message] = []
    resume: list[_Resume] | None = None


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
    return _parsed("the body", body, shape)


def _parsed(what: str, data: bytearray | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        raise HTTPException(422, f"{what}: {error!s:.400}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise HTTPException(422, f"{what} is not valid JSON: {error}") from None


def newest_prompt(body: RunInput) -> tuple[str, str] | None:
    """The id and the text of the last user message."""
    message = next((m for m in reversed(body.messages) if m.role == "user"), None)
    if message is None:
        return None
    shape: Any = str | list[_Part]
    text = _parsed("the newest user message", message.content, shape)
    if isinstance(text, list):
        if any(part.type != "text" for part in text):
            raise HTTPException(422, "a user message can hold only text")
        text = "\n".join(part.text for part in text)
    if not text.strip():
        raise HTTPException(422, "the newest user message is empty")
    return message.id, text


def decisions_in(body: RunInput, user: str) -> dict[str, Approve | Reject]:
    """The decisions by interrupt id. Only an explicit `"approved": true` approves."""
    decisions = {entry.interrupt_id: _decision(entry, user) for entry in body.resume or ()}
    if len(decisions) < len(body.resume or ()):
        raise HTTPException(422, "resume answers one interrupt twice")
    return decisions


def _decision(entry: _Resume, user: str) -> Approve | Reject:
    if entry.status == "cancelled":
        return Reject(by=user)
    answer = _parsed("resume.payload", entry.payload, Answer)
    return Approve(by=user) if answer.approved else Reject(answer.reason, by=user)
