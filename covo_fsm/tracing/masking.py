"""Where secrets can be in a trace's data, and how a redactor is applied there."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any

from covo_fsm import UsageError
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps, json_copy
from covo_fsm._support.redaction import Redactor

Data = dict[str, Any]
Redact = Callable[[Any], Any]
Slot = tuple[Data, str | None]  # a field of an event, or with `None` a whole message

LONG = 4096  # bytes, past which a look beforehand costs more than it saves
LEAD, LEAD_IN_SECRET = 256, 8192  # characters of a tool's earlier updates that count for the next
ENDINGS = ("A1" * 20 + ".A1A1A1", "?@")  # of a token, and of a password in a URL

# The fields that hold what users, models and tools wrote. Ids, statuses and counts are not here.
WRITTEN = frozenset(
    {"text", "thinking", "delta", "arguments", "data", "state", "error", "detail", "malformed"}
    | {"name", "model", "url", "media_type", "decided_by", "aside", "title"}
)
IN_A_DECISION = frozenset({"arguments", "reason", "by"})
NESTED = frozenset(
    {"message", "messages", "result", "tool_calls", "content", "attachments", "citations"}
)


def alias(session_id: str) -> str:
    """What stands for a session id that holds a secret, so that its runs can still be found."""
    return f"{MASK}-{blake2b(dumps(session_id), digest_size=8).hexdigest()}"


class Masker:
    """Applies a redactor to what was written in events and messages, and to nothing else."""

    def __init__(self, redact: Redact | bool) -> None:
        if not (isinstance(redact, bool) or callable(redact)):
            raise UsageError("redact is True, False, or a function of JSON data such as Redactor()")
        self._redact = Redactor() if redact is True else None if redact is False else redact

    def __call__(self, data: Data) -> Data:
        """A masked copy of an event or a message."""
        masked: Data = self._copy(data, {})
        return masked

    def session_id(self, id: str | None) -> str | None:
        """The id, or its `alias` if the redactor would change it."""
        return id if id is None or self._value(id, {}) == id else alias(id)

    def in_place(self, slots: Sequence[Slot]) -> None:
        """Mask many values. One look at all those of a kind often shows that none needs it."""
        texts: dict[str, Any] = {}
        kinds: dict[str, list[Slot]] = defaultdict(list)
        for slot in slots:
            kinds[slot[1] or slot[0]["role"]].append(slot)
        for group in kinds.values():
            for owner, key in group if self._suspects(group) else ():
                if key is None:
                    owner.update(self._copy(owner, texts))
                else:
                    owner[key] = self._value(owner[key], texts)

    def across(self, lead: str, text: str) -> tuple[bool, str]:
        """Whether a secret runs from `lead` into `text`, and the lead for the text after that."""
        before, after, whole = (str(self._value(each, {})) for each in (lead, text, lead + text))
        kept = LEAD_IN_SECRET if whole.endswith(MASK) else LEAD
        return whole != before + after, (lead + text)[-kept:]

    def may_begin_secret(self, text: str) -> bool:
        """Whether the last word of a text would be masked, if the right ending came after it."""
        tail = " " + text[-LEAD:]  # with the space it is never read as JSON
        masked = str(self._value(tail, {}))
        return not all(str(self._value(tail + end, {})).startswith(masked) for end in ENDINGS)

    def _suspects(self, slots: Sequence[Slot]) -> bool:
        if type(self._redact) is not Redactor:  # a subclass may mask what the look does not know of
            return self._redact is not None
        together = dumps([owner if key is None else owner[key] for owner, key in slots])
        distinct = b'"'.join(set(together.split(b'"')))  # keys and names come again and again
        return len(distinct) > LONG or self._redact.suspects(distinct.decode())

    def _copy(self, data: Any, texts: dict[str, Any]) -> Any:
        if isinstance(data, list):
            return [self._copy(item, texts) for item in data]
        if not isinstance(data, dict):
            return self._value(data, texts)
        masked = dict(data)
        for key in data.keys() & WRITTEN:
            masked[key] = self._value(data[key], texts)
        for key in data.keys() & NESTED:
            masked[key] = self._copy(data[key], texts)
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
