"""Leaving things out of a request, with a note in their place. The history is never changed."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from attrs import evolve

from covo_fsm._support.json import dumps
from covo_fsm.messages import (
    AssistantMessage,
    File,
    Image,
    Message,
    ToolCall,
    ToolResult,
    UserMessage,
)

ATTACHMENT_TOKENS = 1000
ATTACHMENT_BYTES_A_TOKEN = 20

RESULT_LEFT_OUT = "[This result is left out for lack of room.]"
MESSAGES_LEFT_OUT = "[Earlier messages are left out here for lack of room.{}]"
MOST_TOOLS_NAMED = 5
REFUSED = "[Something is left out here, since the provider refused it.]"


def attachments_of(message: Message) -> list[Image | File]:
    """The images and files of a prompt or a result."""
    if isinstance(message, UserMessage):
        return [part for part in message.parts if not isinstance(part, str)]
    return list(message.attachments) if isinstance(message, ToolResult) else []


def estimate_tokens(message: Message) -> int:
    """A rough count, at four bytes a token, and a thousand tokens an attachment."""
    text = message.text
    if isinstance(message, AssistantMessage):
        text += message.thinking + "".join(f"{c.name}{c.arguments}" for c in message.tool_calls)
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))
    return 4 + size // 4 + len(attachments_of(message)) * ATTACHMENT_TOKENS


def weight(message: Message) -> int:
    """The same, and the bytes of attachments, since a request can also be too large in those."""
    if (known := message.encoded.get("weight")) is None:
        size = sum(len(each.data or b"") for each in attachments_of(message))
        known = estimate_tokens(message) + size // ATTACHMENT_BYTES_A_TOKEN
        message.encoded["weight"] = known
    return int(known)


def clipped(text: str, length: int) -> str:
    """A `text` of over `length` characters as its head and its tail, and a note of the gap."""
    half = length // 2
    note = f"\n[... {len(text) - 2 * half:,} characters are left out here ...]\n"
    if len(text) <= length + len(note):
        return text
    return text[:half] + note + text[len(text) - half :]


def attachment_notes(message: Message) -> list[str]:
    """A line to stand in for each of a message's attachments."""
    return [
        f"[An attachment is left out here: {(each.name or each.media_type or each.kind)[:100]}]"
        for each in attachments_of(message)
    ]


def _with_text(message: Message, text: str) -> Message:
    """A prompt or a result with this text alone."""
    if isinstance(message, ToolResult):
        return evolve(message, text=text, attachments=())
    return UserMessage(text)


def _stripped(message: Message) -> Message:
    if isinstance(message, AssistantMessage):
        return evolve(message, native=None)
    notes = attachment_notes(message)
    return _with_text(message, "\n".join([message.text, *notes]).lstrip()) if notes else message


def without_refused(
    messages: Sequence[Message], stripped: Collection[Message], withheld: Collection[Message]
) -> list[Message]:
    """The messages, less the attachments or `native` of some, and less others, by identity."""
    to_strip, to_withhold = set(map(id, stripped)), set(map(id, withheld))
    note = UserMessage(REFUSED)
    kept: list[Message] = []
    for message in messages:
        after_note = bool(kept) and kept[-1] is note
        if isinstance(message, ToolResult) and after_note:
            continue  # it goes with its call
        if id(message) not in to_withhold:
            kept.append(_stripped(message) if id(message) in to_strip else message)
        elif isinstance(message, ToolResult):
            kept.append(_with_text(message, REFUSED))
        elif not after_note:
            kept.append(note)
    return kept


def _cut(message: Message, tokens: int) -> Message:
    """A message of about this weight, with the head and the tail of each long text in it."""
    if not isinstance(message, AssistantMessage):
        bare = _stripped(message)
        length = len(bare.text) * max(tokens - 20, 0) // weight(bare)  # 20 are for the note
        return _with_text(bare, clipped(bare.text, length))
    length = 2 * tokens // (1 + len(message.tool_calls))
    calls = [evolve(call, arguments=_cut_arguments(call, length)) for call in message.tool_calls]
    return AssistantMessage(clipped(message.text, length), tool_calls=calls)


def _cut_arguments(call: ToolCall, length: int) -> dict[str, Any]:
    def cut(value: Any) -> Any:
        text = value if isinstance(value, str) else dumps(value).decode()
        short = clipped(text, length // len(call.arguments))
        return value if short is text else short

    return {name: cut(value) for name, value in call.arguments.items()}


def shortened(messages: Sequence[Message], room: int, prompt: Message | None) -> Sequence[Message]:
    """Messages that weigh at most `room`, unless the latest `prompt` leaves too little of that.

    What is far too large is cut to its head and tail. Then go the oldest results and attachments,
    and then the oldest turns. The prompt always stays whole. The latest reply and its results
    always stay, if only in part, since a model that does not see a call will make it again.
    """
    if sum(map(weight, messages)) <= room:
        return messages
    request = _Shortening(messages, room, prompt)
    request.cut_what_is_far_too_large()
    # With a margin that moves in steps, the next few requests begin alike, and can be cached.
    margin = -request.excess % max(room // 4, 1) if request.excess > 0 else 0
    request.leave_out_old_results(margin)
    request.leave_out(request.old_turns, margin)
    request.leave_out(request.steps_of_the_task, margin)
    request.cut_latest(request.weigh(request.latest) - request.excess)
    request.leave_out(request.earlier_prompts, 0)
    return list(request.messages())


def least_whole_weight(messages: Sequence[Message], prompt: Message | None) -> int:
    """The room in which the prompt and the latest step would just stay whole."""
    request = _Shortening(messages, 0, prompt)
    return request.weigh(request.prompt) + request.weigh(request.latest) + 100


class _Shortening:
    """A request as it shrinks. A step is a prompt, or a reply with its results, as a range."""

    def __init__(self, messages: Sequence[Message], room: int, prompt: Message | None) -> None:
        self._whole = messages
        self._kept: list[Message | None] = list(messages)
        self.excess = sum(map(weight, messages)) - room
        starts = [place for place, message in enumerate(messages) if message.role != "tool"]
        steps = [range(*ends) for ends in pairwise([*starts, len(messages)])]
        said = [step for step in steps if messages[step[0]].role == "user"]
        replies = [step for step in steps if messages[step[0]].role != "user"]
        # A transform or a correction may have put more user messages after the prompt.
        own = [step for step in said if messages[step[0]] == prompt] or said or [range(0)]
        self.prompt = own[-1]
        self._free = max(room - self.weigh(self.prompt), 0)
        self.latest = range(
            max(replies[-1].start if replies else 0, self.prompt.stop), len(messages)
        )
        # The task under way is all that follows the last answer before the prompt.
        answers = [step for step in replies if len(step) == 1 and step.start < self.prompt.start]
        task = answers[-1].stop if answers else 0
        old = [step.start for step in said if 0 < step.start < task]
        self.old_turns = [range(*ends) for ends in pairwise([0, *old, task])]
        current = range(task, self.latest.start)
        self.steps_of_the_task = [step for step in replies if step.start in current]
        self.earlier_prompts = [s for s in said if s.start in current and s != self.prompt]

    def weigh(self, places: Iterable[int]) -> int:
        return sum(weight(message) for place in places if (message := self._kept[place]))

    def _put(self, place: int, message: Message) -> None:
        if (saved := self.weigh([place]) - weight(message)) > 0:
            self._kept[place] = message
            self.excess -= saved

    def _cut(self, place: int, tokens: int) -> None:
        if (message := self._kept[place]) and weight(message) > tokens:
            self._put(place, _cut(message, tokens))

    def cut_what_is_far_too_large(self) -> None:
        if self.weigh(self.latest) > self._free:
            self.cut_latest(self._free // 2)
        for place in range(self.latest.start):
            if (
                self.excess > 0
                and place not in self.prompt
                and self.weigh([place]) > self._free / 2
            ):
                self._cut(place, self._free // 8)

    def cut_latest(self, tokens: int) -> None:
        """Share `tokens` among its messages. What a short one does not need goes to the others."""
        places = sorted(self.latest, key=lambda place: self.weigh([place]))
        for done, place in enumerate(places):
            self._cut(place, max(tokens, 0) // (len(places) - done))
            tokens -= self.weigh([place])

    def leave_out_old_results(self, margin: int) -> None:
        for place, message in enumerate(self._kept[: self.latest.start]):
            if self.excess + margin <= 0:
                return
            if isinstance(message, ToolResult):
                self._put(place, _with_text(message, RESULT_LEFT_OUT))
            elif message and place not in self.prompt:
                self._put(place, _stripped(message))

    def leave_out(self, steps: Sequence[range], margin: int) -> None:
        for step in filter(None, steps):
            if self.excess + margin <= 0:
                return
            self.excess -= self.weigh(step)
            if not step.start or self._kept[step.start - 1]:
                self.excess += 30  # for the note
            self._kept[step.start : step.stop] = [None] * len(step)

    def messages(self) -> Iterator[Message]:
        """What is kept, with a note in each gap that names the tools which were called there."""
        for is_gap, places in groupby(range(len(self._kept)), lambda p: self._kept[p] is None):
            if not is_gap:
                yield from filter(None, map(self._kept.__getitem__, places))
                continue
            results = (m for m in map(self._whole.__getitem__, places) if isinstance(m, ToolResult))
            tools = Counter(result.name[:64] for result in results).most_common(MOST_TOOLS_NAMED)
            calls = ", ".join(f"{count} of {name}" for name, count in tools)
            yield UserMessage(MESSAGES_LEFT_OUT.format(calls and f" They had calls: {calls}."))
