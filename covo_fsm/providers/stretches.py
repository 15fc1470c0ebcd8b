"""A long conversation is put together a stretch at a time, and later requests reuse each stretch.

A stretch is kept with its first message, and so for as long as that is.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from covo_fsm.messages import AssistantMessage, Message, UserMessage

LENGTH = 64  # messages, at least


class _Stretch(NamedTuple):
    after_first: Sequence[Message]  # with the one that follows it, which let it end there
    items: bytes


class Stretches(NamedTuple):
    """One way to put conversations together.

    Attributes:
        key: Names it, in `Message.encoded`.
        join: Gives the items of the JSON array for some messages.
        stands_alone: Whether a reply's form is the same whatever other replies there are.
    """

    key: str
    join: Callable[[Sequence[Message]], list[bytes]]
    stands_alone: Callable[[Message], bool]

    def items(self, messages: Sequence[Message]) -> Iterator[bytes]:
        """What `join` gives for all the messages, with each stretch's items as one."""
        start = 0
        while start < len(messages):
            kept: _Stretch | None = messages[start].encoded.get(self.key)
            end = start + len(kept.after_first) if kept else start
            if kept and messages[start + 1 : end + 1] == kept.after_first:
                yield kept.items
            else:
                end = self._end(messages, start)
                yield (items := b",".join(self.join(messages[start:end])))
                if start and end < len(messages):  # a window on a history has ever new starts
                    stretch = _Stretch(messages[start + 1 : end + 1], items)
                    messages[start].encoded[self.key] = stretch
            start = end

    def _end(self, messages: Sequence[Message], start: int) -> int:
        """Where one side has spoken and the other begins, so that no wire joins anything across."""
        last_reply = None
        for place in range(start, len(messages)):
            message = messages[place]
            if not isinstance(message, AssistantMessage):
                continue
            if (
                place > start
                and (place - start >= LENGTH or self.key in message.encoded)
                and _changes_sides(messages[place - 1], message)
                and (last_reply is None or self.stands_alone(last_reply))
                and self.stands_alone(message)
            ):
                return place
            last_reply = message
        return len(messages)


def _changes_sides(before: Message, reply: AssistantMessage) -> bool:
    has_spoken = any(before.parts) if isinstance(before, UserMessage) else before.role == "tool"
    return has_spoken and bool(reply.tool_calls or reply.text.strip())
