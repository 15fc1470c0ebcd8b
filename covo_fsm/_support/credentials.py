"""Keys and headers that we are given: checking them, and keeping them out of error messages.

For secrets that are known only by their shape, see `redaction`.
"""

import re
from collections.abc import Iterable, Mapping

from covo_fsm.errors import UsageError

MASK = "[REDACTED]"
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


def without_secrets(text: str, secrets: Iterable[str], shortest: int) -> str:
    """Text with each secret masked. Masking a very short one, such as "1", would only garble it."""
    for secret in sorted(secrets, key=len, reverse=True):  # one may be part of another
        if len(secret) >= shortest:
            text = text.replace(secret, MASK)
    return text


def checked_headers(headers: Mapping[str, str] | None) -> dict[str, str]:
    """A user's headers, with their names in lower case."""
    if not isinstance(headers, Mapping | None):
        raise UsageError("headers maps names to text")
    checked = {}
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and HEADER_NAME.fullmatch(name)):
            raise UsageError("each name in headers must be one ASCII word, such as x-title")
        checked[name.lower()] = header_value(value, f"headers[{name!r}]")
    return checked


def header_value(value: str, source: str) -> str:
    """A value that a header can carry. The error names its `source`, and never quotes it."""
    if not (isinstance(value, str) and value.strip().isascii() and value.strip().isprintable()):
        raise UsageError(f"{source} must be text, with no line break or non-ASCII character in it")
    return value.strip()
