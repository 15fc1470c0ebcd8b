"""The exception tree."""

from collections.abc import Sequence
from typing import Any


class CovoError(Exception):
    """The base of the engine's errors. One that ends a run has its `RunResult` as `result`."""

    result: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Subclasses have their own signatures, so a copy is made without calling __init__.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class UsageError(CovoError, ValueError):
    """The application set something up, or called something, in a way that cannot work."""


class InvalidHistory(UsageError):
    """A list of messages does not have exactly one result after each tool call."""


class UnsupportedContent(UsageError):
    """A message holds an image or a file that the provider cannot take."""


class PromptOutdated(UsageError):
    """A `prompt_id` came again, and its answer is no longer the session's last. Nothing ran."""


class IllegalTransition(CovoError):
    """The table does not allow `event` in `state`. `legal` lists the events that it does.

    `needs` names a condition of the edge that does not hold.
    """

    def __init__(self, state: str, event: str, legal: Sequence[str], needs: str = "") -> None:
        why = f": it needs {needs}" if needs else ""
        super().__init__(
            f"{event} is not legal in state {state}{why}. Legal here: {', '.join(legal) or 'none'}."
        )
        self.state = state
        self.event = event
        self.legal = tuple(legal)


class InvalidFormat(CovoError, ValueError):
    """Text or data is not a valid event or message."""


class Deny(CovoError):
    """Raise this in a guard to refuse its phase. The `reason` goes to the model or the caller."""

    def __init__(self, reason: str = "denied") -> None:
        super().__init__(reason)
        self.reason = str(reason)


class RunDenied(Deny):
    """A refusal ended the run."""


class ReplyRejected(RunDenied):
    """The model's replies were still refused after `max_corrections` corrections."""


class InvalidOutput(ReplyRejected):
    """The model's answers still did not fit `output_type`, or `validate_output` refused them."""


class ApprovalRequired(CovoError):
    """Raise this in a tool or batch guard to pause the run until a person decides.

    The `reason` is for that person, who finds it in the `PendingCall`.
    """

    def __init__(self, reason: str = "this call needs approval") -> None:
        super().__init__(reason)
        self.reason = str(reason)


class ToolPaused(CovoError):
    """Raise this in a tool that has `calls` of its own that need approval, such as a sub-agent's.

    Each call is a `PendingCall`. The run pauses. When it resumes, the tool is called again, with
    `context.resumed` holding the `memo` (JSON data) and the decisions.
    """

    def __init__(self, calls: Sequence[Any], memo: Any = None) -> None:
        super().__init__(f"waiting for approval of {', '.join(call.name for call in calls)}")
        self.calls = tuple(calls)
        self.memo = memo


class Deferred(CovoError):
    """Raise this in a tool whose result will come from outside: a job, a person or a browser.

    The run pauses, and `pending` shows the call with this `data`, which is JSON. The model never
    sees it. `agent.resume(session_id, {call_id: Result(value)})` gives the result.
    """

    def __init__(self, data: Any = None) -> None:
        super().__init__("the result will come later")
        self.data = data


class ToolError(CovoError):
    """Raise this in a tool to tell the model what went wrong. The run goes on."""


class OutcomeUnknown(ToolError):
    """The same, for a call that may have taken effect. Flows and rules count it as unknown."""


class InvalidArguments(ToolError):
    """A call names no available tool, or its arguments do not fit the tool's schema."""


class ToolTimeout(OutcomeUnknown):
    """A tool ran past its timeout, so its outcome is unknown."""


class RunCancelled(CovoError):
    """`run.cancel()` stopped the run, or its consumer left, or its agent closed."""


class RunPaused(CovoError):
    """A paused run has no output yet."""


class RunEnded(CovoError):
    """The run is over, or so nearly over that it takes no more input."""


class EventsLost(CovoError):
    """A listener fell further behind a detached run than the run keeps events."""


class MaxTurnsExceeded(CovoError):
    """The model had not finished after `max_turns` turns."""


class SessionBusy(CovoError):
    """Another run holds this session."""


class SessionNotFound(CovoError, LookupError):
    """There is no such session, or it has no run to attach to."""


class StoreError(CovoError):
    """A store could not be read or written."""


class ProviderError(CovoError):
    """A model request failed.

    Args:
        message: The provider's own text, where it gave one.
        status_code: The HTTP status, if that told of the failure.
        retryable: Whether the same request may succeed later.
        retry_after: The seconds that the provider asks to wait.
        hint: What to do about it, which is added to the error's text.
    """

    def __init__(
        self,
        message: str,
        *,
        status_code: int | None = None,
        retryable: bool = False,
        retry_after: float | None = None,
        hint: str = "",
    ) -> None:
        status = f"HTTP {status_code}: " if status_code else ""
        super().__init__(f"{status}{message}" + (f" ({hint})" if hint else ""))
        self.message = message
        self.status_code = status_code
        self.retryable = retryable
        self.retry_after = retry_after


class AuthenticationError(ProviderError):
    """The key is missing, wrong, or not allowed to use this model."""


class RateLimitError(ProviderError):
    """The provider asks for fewer requests, or the quota is spent."""


class ContextOverflow(ProviderError):
    """The request does not fit the model's context window."""


class TransportError(ProviderError):
    """The server could not be reached, or the connection ended before the reply did."""


class CutReply(ProviderError):
    """The reply was cut by the token limit or, if it `is_filtered`, by a content filter."""

    is_filtered = False


class Refusal(ProviderError):
    """The model declined to answer."""


class EmptyReply(ProviderError):
    """The reply has neither text nor tool calls."""


def describe(error: BaseException | None) -> str | None:
    """An exception as the `error` text of an event."""
    if error is None:
        return None
    try:
        text = str(error)
    except Exception:  # a broken __str__ must not keep a scope from closing
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
