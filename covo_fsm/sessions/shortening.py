"""Leaving things out of a request, with a note in their place. The history is never changed."""

from collections.abc import Collection, Sequence
from itertools import pairwise

from attrs import evolve

from covo_fsm.messages import AssistantMessage, File, Image, Message, ToolResult, UserMessage

ATTACHMENT_TOKENS = 1000
ATTACHMENT_BYTES_A_TOKEN = 20

RESULT_LEFT_OUT = "[This result is left out for lack of room.]"
MESSAGES_LEFT_OUT = "[Earlier messages are left out here for lack of room.]"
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
    """Text of over `length` characters as its head and its tail, and a note of what is missing."""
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
    notes = attachment_notes(message)
    return _with_text(message, "\n".join([message.text, *notes]).lstrip()) if notes else message


def without_refused(
    messages: Sequence[Message], stripped: Collection[Message], withheld: Collection[Message]
) -> list[Message]:
    """The messages, less the attachments of some, and less others whole. They go by identity."""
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


def shortened(messages: Sequence[Message], room: int) -> Sequence[Message]:
    """Messages that weigh at most `room`, unless the latest prompt alone weighs more.

    What could never fit is cut to its head and tail. Then go the oldest results and attachments,
    and then the oldest turns. The latest prompt always stays whole.
    """
    if sum(map(weight, messages)) <= room:
        return messages
    request = _Shortening(messages, room)
    request.cut_what_cannot_fit()
    # With a margin that moves in steps, the next few requests begin alike, and can be cached.
    margin = -request.excess % max(room // 4, 1) if request.excess > 0 else 0
    request.leave_out_old_results(margin)
    request.leave_out(request.old_turns, margin)
    request.leave_out(request.steps_of_the_task, margin)
    request.cut_latest_results(request.weigh(request.latest_results) - request.excess)
    request.leave_out(request.the_rest, 0)
    return request.messages()


class _Shortening:
    """A request as it shrinks. A step is a prompt, or a reply with its results, as a range."""

    def __init__(self, messages: Sequence[Message], room: int) -> None:
        self._kept: list[Message | None] = list(messages)
        self._gap = UserMessage(MESSAGES_LEFT_OUT)
        self.excess = sum(map(weight, messages)) - room
        starts = [place for place, message in enumerate(messages) if message.role != "tool"]
        steps = [range(*ends) for ends in pairwise([*starts, len(messages)])]
        prompts = [step for step in steps if messages[step[0]].role == "user"]
        self._prompt = prompts[-1] if prompts else range(0)
        self._free = max(room - self.weigh(self._prompt), 0)
        self.latest_results = steps[-1][1:]
        # The task under way is all that follows the last answer.
        answers = [
            step for step in steps[:-1] if len(step) == 1 and messages[step[0]].role != "user"
        ]
        task = min(answers[-1].stop if answers else 0, self._prompt.start)
        old = [step.start for step in prompts if 0 < step.start < task]
        self.old_turns = [range(*ends) for ends in pairwise([0, *old, task])]
        earlier = [step for step in steps[:-1] if step.start >= task and step != self._prompt]
        self.steps_of_the_task = [s for s in earlier if messages[s[0]].role != "user"]
        self.the_rest = [s for s in earlier if messages[s[0]].role == "user"]
        self.the_rest += [steps[-1]] if steps[-1] != self._prompt else []

    def weigh(self, places: range) -> int:
        return sum(weight(message) for place in places if (message := self._kept[place]))

    def _put(self, place: int, message: Message) -> None:
        if (saved := self.weigh(range(place, place + 1)) - weight(message)) > 0:
            self._kept[place] = message
            self.excess -= saved

    def _cut(self, place: int, tokens: int) -> None:
        message = self._kept[place]
        if message and not isinstance(message, AssistantMessage) and weight(message) > tokens:
            bare = _stripped(message)
            length = len(bare.text) * max(tokens - 20, 0) // weight(bare)  # 20 are for the note
            self._put(place, _with_text(bare, clipped(bare.text, length)))

    def cut_what_cannot_fit(self) -> None:
        for place in range(self.latest_results.start):
            if place not in self._prompt and self.weigh(range(place, place + 1)) > self._free:
                self._cut(place, self._free // 8)
        if self.weigh(self.latest_results) > self._free:
            self.cut_latest_results(self._free // 2)

    def cut_latest_results(self, tokens: int) -> None:
        """Share `tokens` among them. What a short one does not need goes to the others."""
        places = sorted(self.latest_results, key=lambda place: self.weigh(range(place, place + 1)))
        for done, place in enumerate(places):
            self._cut(place, tokens // (len(places) - done))
            tokens -= self.weigh(range(place, place + 1))

    def leave_out_old_results(self, margin: int) -> None:
        for place, message in enumerate(self._kept[: self.latest_results.start]):
            if self.excess + margin <= 0:
                return
            if isinstance(message, ToolResult):
                self._put(place, _with_text(message, RESULT_LEFT_OUT))
            elif message and place not in self._prompt:
                self._put(place, _stripped(message))

    def leave_out(self, steps: Sequence[range], margin: int) -> None:
        for step in filter(None, steps):
            if self.excess + margin <= 0:
                return
            self.excess -= self.weigh(step)
            if not step.start or self._kept[step.start - 1]:
                self.excess += weight(self._gap)
            self._kept[step.start : step.stop] = [None] * len(step)

    def messages(self) -> list[Message]:
        """What is kept, with a note in each gap."""
        pairs = pairwise([self._gap, *self._kept])
        return [message or self._gap for before, message in pairs if message or before]
