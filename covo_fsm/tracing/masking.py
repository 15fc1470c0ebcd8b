"""Where secrets can be in a trace's data, and how a redactor is applied there."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from covo_fsm import UsageError
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps, json_copy
from covo_fsm._support.redaction import Redactor
from covo_fsm.tracing.notes import Data

Redact = Callable[[Any], Any]
Slot = tuple[Data, str | None]  # a field of an event, or with `None` a whole message or record

LONG = 65_536  # bytes, past which a look beforehand costs more than it saves
LEAD, LEAD_IN_SECRET = 256, 8192  # characters of a tool's earlier updates that count for the next
ENDINGS = ("A1" * 20 + ".A1A1A1", "?@")  # of a token, and of a password in a URL

SCHEMA_VALUES = ("default", "const", "enum", "examples", "example")

# The fields that hold what users, models and tools wrote. Ids, statuses and counts are not here.
WRITTEN = frozenset(
    {"text", "thinking", "delta", "arguments", "data", "value", "aside", "title", "url"}
    | {"error", "detail", "malformed", "traceback", "reason"}
    | {"name", "model", "media_type", "decided_by", "by"}
)


def alias(session_id: str) -> str:
    """What stands for a session id that holds a secret, so that its runs can still be found."""
    return f"{MASK}-{blake2b(dumps(session_id), digest_size=8).hexdigest()}"


class Masker:
    """Applies a redactor to what was written in events and messages, and to nothing else."""

    def __init__(self, redact: Redact | bool) -> None:
        if not (isinstance(redact, bool) or callable(redact)):
            raise UsageError("redact is True, False, or a function of JSON data such as Redactor()")
        self.key = f"trace {os.urandom(8).hex()}"  # under which messages keep their masked form
        self._redact = Redactor() if redact is True else None if redact is False else redact

    def __call__(self, value: Any) -> Any:
        """A masked copy of free-form data."""
        return self._value(value, {})

    def schemas(self, data: Any, name: str = "") -> Any:
        """The same for data with JSON Schemas, where a name such as `password` is no secret."""
        if isinstance(data, list):
            return [self.schemas(each, name) for each in data]
        if not isinstance(data, dict):
            return self(data)
        masked: Data = {}
        for key, value in data.items():
            if key == "properties" and isinstance(value, dict):
                masked[key] = {inner: self.schemas(each, inner) for inner, each in value.items()}
            elif key in SCHEMA_VALUES or not isinstance(value, dict | list):
                owner = name if key in SCHEMA_VALUES else key
                masked[key] = next(iter(self({owner: value}).values()), MASK)
            else:
                masked[key] = self.schemas(value, name)
        return masked

    def session_id(self, id: str | None) -> str | None:
        """The id, or its `alias` if the redactor would change it."""
        return id if id is None or self(id) == id else alias(id)

    def in_place(self, slots: Sequence[Slot]) -> None:
        """Mask many values. One look at all those of a kind often shows that none needs it."""
        texts: dict[str, Any] = {}
        kinds: dict[str, list[Slot]] = defaultdict(list)
        for slot in slots:
            kinds[slot[1] or slot[0].get("role", "")].append(slot)
        for group in kinds.values():
            for owner, key in group if self._suspects(group) else ():
                if key is None:
                    owner.update(self._copy(owner, texts))
                else:
                    owner[key] = self._value(owner[key], texts)

    def across(self, lead: str, text: str) -> tuple[bool, str]:
        """Whether a secret runs from `lead` into `text`, and the lead for the text after that."""
        before, after, whole = (str(self(each)) for each in (lead, text, lead + text))
        kept = LEAD_IN_SECRET if whole.endswith(MASK) else LEAD
        return whole != before + after, (lead + text)[-kept:]

    def may_begin_secret(self, text: str) -> bool:
        """Whether the last word of a text would be masked, if the right ending came after it."""
        tail = " " + text[-LEAD:]  # with the space it is never read as JSON
        masked = str(self(tail))
        return not all(str(self(tail + end)).startswith(masked) for end in ENDINGS)

    def _suspects(self, slots: Sequence[Slot]) -> bool:
        if type(self._redact) is not Redactor:  # a subclass may mask what the look does not know of
            return self._redact is not None
        together = dumps([owner if key is None else owner[key] for owner, key in slots])
        if len(together) > LONG:
            return True
        distinct = b'"'.join(set(together.split(b'"')))  # keys and names come again and again
        return self._redact.suspects(distinct.decode())

    def _copy(self, data: Any, texts: dict[str, Any]) -> Any:
        if isinstance(data, list):
            return [self._copy(item, texts) for item in data]
        if not isinstance(data, dict):
            return data
        masked = {
            key: (self._value if key in WRITTEN else self._copy)(value, texts)
            for key, value in data.items()
        }
        if isinstance(content := masked.get("content"), str):
            masked["content"] = self._value(content, texts)
        elif content:
            masked["content"] = [self._value(p, texts) if type(p) is str else p for p in content]
        return masked

    def _value(self, value: Any, texts: dict[str, Any]) -> Any:
        """`texts` has those done already: a reply's text comes as an update and as a message."""
        if self._redact is None or not value:
            return value
        if not isinstance(value, str):
            return self._redact(json_copy(value))  # as it will be written, and not the event's own
        if value not in texts:
            texts[value] = self._redact(value)
        return texts[value]
