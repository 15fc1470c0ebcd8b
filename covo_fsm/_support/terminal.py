"""Text from users and models, made safe to print."""

import logging
import re

# Control characters, those that reorder text, and surrogates, which cannot be encoded.
UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, keep: str = "") -> str:
    """Text with each unsafe character, except those in `keep`, written as a JSON escape.

    Without it, a model's text could send the terminal escape sequences.
    """

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        if character in keep:
            return character
        return {"\n": "\\n", "\t": "\\t"}.get(character) or f"\\u{ord(character):04x}"

    return UNSAFE.sub(escape, text)


class _SafeFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep="\n")  # a traceback may quote the model


def log_safely() -> None:
    """Log to stderr in printable text, unless the application has set logging up."""
    errors = logging.StreamHandler()
    errors.setFormatter(_SafeFormatter())
    logging.basicConfig(handlers=[errors])
