"""Every provider's failures, as one set of errors."""

import re
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from covo_fsm._support.json import loads
from covo_fsm.errors import (
    AuthenticationError,
    ContextOverflow,
    ProviderError,
    RateLimitError,
    Refusal,
)

OVERFLOW = re.compile(
    "context_length_exceeded|exceed_context_size_error|maximum context length"
    "|exceeds? the context window|exceed context limit|reduce the length of the messages"
    "|prompt is too long|exceeds the maximum number of tokens|exceeds the available context size"
    "|range of input length should be|exceeded (max )?context length",
    re.IGNORECASE,
)
# An error inside a 200 stream may name its kind and no status.
STATUS_OF_KIND = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "api_error": 500,
    "server_error": 500,
    "overloaded_error": 529,
}
FILTERED = {"content_filter", "content_policy_violation"}
LONGEST_MESSAGE = 2000


class Failed(Exception):
    """A protocol's reader met an error object in a reply."""

    def __init__(self, error: Any) -> None:
        self.error = error


def error_in(body: bytes) -> Any:
    """The error object of a failed response, or else its text."""
    try:
        data = loads(body)
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return excerpt(body)
    if isinstance(data, list) and data:
        data = data[0]
    return data.get("error") or data if isinstance(data, dict) else excerpt(body)


def excerpt(body: bytes) -> str:
    """A body that is not what we asked for, as one line of text."""
    return " ".join(re.sub(r"<[^<>]*>", " ", body[:20_000].decode(errors="replace")).split())


def provider_error(
    error: Any, status: int | None, headers: Mapping[str, str], key_hint: str, redact: Any
) -> ProviderError:
    """Classify an error object. `status` is the response's, or `None` within a stream."""
    fields = error if isinstance(error, dict) else {"message": error}
    text = fields.get("message") or fields.get("detail") or error or "the response has no body"
    message = redact(str(text))[:LONGEST_MESSAGE]
    kinds = [kind for key in ("code", "type", "status") if isinstance(kind := fields.get(key), str)]
    if status is None:
        codes = (fields.get("status_code"), fields.get("code"))  # some are the vendor's own
        numbers = [code for code in codes if type(code) is int and 400 <= code < 600]
        status = next(
            iter(numbers + [STATUS_OF_KIND[k] for k in kinds if k in STATUS_OF_KIND]), None
        )
    # OpenRouter keeps the useful text apart.
    metadata = fields.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    hint = redact(str(raw))[:LONGEST_MESSAGE] if raw else ""

    kind = ProviderError
    retryable = status is None or status in (408, 409, 429) or status >= 500
    if OVERFLOW.search(" ".join([message, hint, *kinds])) and status != 429:
        kind, retryable = ContextOverflow, False
    elif status in (401, 403) or "API key not valid" in message:
        kind, hint = AuthenticationError, hint or key_hint
    elif status == 429:
        kind, retryable = RateLimitError, "insufficient_quota" not in kinds
    elif FILTERED.intersection(kinds):
        kind, retryable = Refusal, False
    elif "tool_use_failed" in kinds:  # Groq refused the model's own call; it may do better
        retryable = True
    elif status == 404:
        hint = hint or "check the model's name, and base_url"
    elif status is not None and 300 <= status < 400:
        hint = "redirects are not followed: set base_url to the final address"
    retryable = {"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable)
    return kind(
        message, status_code=status, retryable=retryable, retry_after=_wait(headers), hint=hint
    )


def _wait(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(value)
        return None if date is None else max(mktime_tz(date) - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None
