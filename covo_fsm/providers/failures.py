"""Every provider's failures, as one set of errors."""

import re
import time
from collections.abc import Callable, Mapping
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

# How servers say that a request does not fit the model.
OVERFLOW = re.compile(
    "|".join(
        [
            r"context.(length|window|size).(has been )?exceed",  # OpenAI's code, MiniMax, llama.cpp
            r"exceed\w*.(the |this |available |model'?s? |max )*context.(length|window|size|limit)",
            r"maximum (context|prompt|model|(allowed )?input) length",  # OpenAI, Mistral, xAI, vLLM
            r"(greater|longer) than the (model's )?context length",  # LM Studio, Together
            r"context length (is|of) only",  # vLLM, LM Studio
            r"(prompt|input) (is |token length )?too long",  # Anthropic, Bedrock, Ollama, Kimi
            r"prompt exceeds max length",  # Z.ai
            r"exceeds the maximum number of tokens|payload size exceeds",  # Gemini
            r"reduce the length of the messages",  # Groq, Cerebras
            r"range of input length should be",  # Qwen
            r"exceeded model token limit",  # Kimi
            r"token count of \d+ exceeds the limit",  # GitHub Copilot
            r"tokens \+ `max_new_tokens` must be",  # Together, Hugging Face
            r"too many (input tokens|total text bytes|tokens:)",  # Bedrock, Cohere
            r"string with maximum length \d{6}",  # OpenAI, of one message
        ]
    ),
    re.IGNORECASE,
)
RATE_LIMIT = re.compile(r"rate.?limit|too many requests|throttl|per (min|hour|day)", re.IGNORECASE)
POLICY = re.compile(
    r"_policy\b|policy_?violation|content_filter|moderation_blocked|data_inspection"
)
POLICY_IN_WORDS = re.compile(r"content (filtering|management) policy")  # Anthropic, Azure
# What is wrong with the account, though a 400 seems to blame the request.
SPENT = re.compile(
    r"credit balance|insufficient.(balance|credit|funds|quota)|(usage|spend(ing)?|hard).limit"
    r"|billing.(not.active|account|details|is )|enable billing"
    r"|Arrearage|budget.(has been )?exceeded",
    re.IGNORECASE,
)
BAD_KEY = re.compile(
    r"api.key (not valid|not found|(has |is )?expired)|(incorrect|invalid|expired).api.key",
    re.IGNORECASE,
)
BARRED = re.compile(
    r"(organization|account|workspace).(has been |is )?(disabled|deactivated|suspended|restricted)"
    r"|location is not supported|unsupported.countr|not available in your (country|region)",
    re.IGNORECASE,
)
# Refusals that we know, and what to do about each.
HINTS = {
    r"tools with reasoning_effort": (
        "use OpenAIResponses, as in 'openai-responses:MODEL', or set reasoning_effort='none'"
    ),
    r"only supported in v1/responses|not a chat model": "use OpenAIResponses",
    r"use 'max_completion_tokens' instead": "pass vendor='openai', or 'azure'",
    r"\b(temperature|top_p)\b.*(support|deprecated|only|cannot)|unsupported.*(temperature|top_p)": (
        "leave temperature and top_p out of the settings"
    ),
    r"support effort level|unsupported.*reasoning.effort": "change or leave out reasoning_effort",
    r"signature.*thinking|thinking.*(signature|be modified)|thought.signature|encrypted content": (
        "send earlier replies back unchanged, or without their `native`"
    ),
    r"roles must alternate": (
        "this model's chat template is strict: serve it with another, or join neighbouring "
        "messages of one role in transform_context"
    ),
    r"does not support tools|support tool use": "choose a model that can call tools",
    r"enable-auto-tool-choice|--jinja": "start the server with the options that it names",
    r"verified to generate reasoning summaries": (
        'verify it with OpenAI, or set extra={"reasoning": {"summary": None}}'
    ),
    r"organization must be verified": "verify it with OpenAI, or pass stream=False",
    r"schema is too complex|grammar is too large": "simplify output_type",
    r"invalid function name": "begin the tool's name with a letter",
    r"model_not_found|invalid model|model not exist|DeploymentNotFound": "check the model's name",
}
# An error inside a 200 stream may name its kind and no status.
STATUS_OF_KIND = {
    "authentication_error|invalid_api_key": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error|model_not_found": 404,
    "request_too_large": 413,
    "rate_limit_error|rate_limit_exceeded|insufficient_quota": 429,
    "api_error|server_error": 500,
    "overloaded_error": 529,
    "invalid_.*|.*image.*|data_residency_mismatch": 400,
}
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
    error: Any,
    status: int | None,
    headers: Mapping[str, str],
    key_hint: str,
    redact: Callable[[str], str],
) -> ProviderError:
    """Classify an error object. `status` is the response's, or `None` within a stream."""
    fields = error if isinstance(error, dict) else {"message": error}
    text = fields.get("message") or fields.get("detail") or error or "the response has no body"
    message = redact(str(text))[:LONGEST_MESSAGE]
    kinds = [k[:100] for key in ("code", "type", "status") if isinstance(k := fields.get(key), str)]
    status = status or _status_in(fields, kinds)
    # OpenRouter keeps the useful text apart.
    metadata = fields.get("metadata")
    raw = metadata.get("raw") if isinstance(metadata, dict) else None
    upstream = redact(str(raw))[:LONGEST_MESSAGE] if raw else ""
    said = " ".join([message, upstream, *kinds])
    details = str(fields.get("details"))  # Google's, where a quota and a wait are named

    kind, hint = ProviderError, ""
    retryable = status is None or status in (408, 409, 429) or status >= 500
    limited = status == 429 or RATE_LIMIT.search(said)
    turned_down = status in (None, 400, 402)
    if _is_policy_block(kinds, said):
        kind, retryable = Refusal, False
    elif turned_down and (status == 402 or SPENT.search(said)):
        kind, retryable = RateLimitError, False
    elif limited and status in (None, 413, 429):  # Groq's 413: more than a minute's tokens
        kind = RateLimitError
        retryable = retryable and "insufficient_quota" not in kinds and "PerDay" not in details
    elif not limited and (status == 413 or OVERFLOW.search(said)):
        kind, retryable = ContextOverflow, False
    elif status in (401, 403) or (turned_down and BAD_KEY.search(said)):
        kind, hint, retryable = AuthenticationError, key_hint, False
    elif turned_down and BARRED.search(said):
        kind, retryable = AuthenticationError, False
    elif "tool_use_failed" in kinds:  # Groq refused the model's own call; it may do better
        retryable = True
    else:
        hint = _hint(said, status)
    return kind(
        message,
        status_code=status,
        retryable={"true": True, "false": False}.get(headers.get("x-should-retry", ""), retryable),
        retry_after=_wait(headers, details),
        hint="; ".join(filter(None, (upstream, hint))),
    )


def _is_policy_block(kinds: list[str], said: str) -> bool:
    if "invalid_prompt" in kinds and "polic" in said:
        return True
    return bool(POLICY.search(" ".join(kinds).lower()) or POLICY_IN_WORDS.search(said))


def _status_in(fields: Mapping[str, Any], kinds: list[str]) -> int | None:
    for code in (fields.get("status_code"), fields.get("code")):
        if type(code) is int and 400 <= code < 600:  # others are the vendor's own
            return code
    for kind in kinds:
        for pattern, status in STATUS_OF_KIND.items():
            if re.fullmatch(pattern, kind):
                return status
    return None


def _hint(said: str, status: int | None) -> str:
    for pattern, hint in HINTS.items():
        if re.search(pattern, said, re.IGNORECASE):
            return hint
    if status is not None and 300 <= status < 400:
        return "redirects are not followed: set base_url to the final address"
    return "check the model's name, and base_url" if status == 404 else ""


def _wait(headers: Mapping[str, str], details: str) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value := headers.get(name, "").strip()):
            return float(value) * unit
    if delay := re.search(r"'retryDelay': '([0-9]+(\.[0-9]*)?)s'", details):
        return float(delay[1])
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(value)
        return None if date is None else max(mktime_tz(date) - time.time(), 0.0)
    except (ValueError, OverflowError):
        return None
