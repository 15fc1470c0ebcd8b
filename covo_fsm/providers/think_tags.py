"""Thinking that a server leaves at the start of the text, between `<think>` and `</think>`."""

from collections.abc import Iterable, Iterator

from covo_fsm.model import Delta, ReplyItem

OPEN, CLOSE = "<think>", "</think>"
LONGEST_LEAD = 100  # of blank text before the tag


class ThinkTags:
    """Sorts a reply's text into thinking and answer. A tag may be split over any pieces."""

    def __init__(self) -> None:
        self.place = "before"  # then "inside" and "after", if there is a tag; at last "answer"
        self.taken = 0  # how many characters of the text are not the answer's
        self._held = ""  # what may be the start of a tag

    def sort(self, items: Iterable[ReplyItem]) -> Iterator[ReplyItem]:
        """These items, with their text sorted. From the answer on, that changes nothing."""
        for item in items:
            if type(item) is Delta and item.kind == "text":
                yield from self._sort_text(item.text)
                continue
            if type(item) is Delta and item.kind == "tool_call" and not self.taken:
                self.place = "answer"
            yield item

    def _sort_text(self, text: str) -> Iterator[Delta]:
        self.taken += len(text)
        text, self._held = self._held + text, ""
        if self.place == "before":
            start = text.lstrip()
            if start.startswith(OPEN):
                self.place, text = "inside", start.removeprefix(OPEN)
            elif OPEN.startswith(start) and len(text) < LONGEST_LEAD:
                self._held = text
            else:
                self.place = "answer"
        if self.place == "inside":
            thinking, closed, text = text.partition(CLOSE)
            if closed:
                self.place = "after"
            elif (at := thinking.rfind("<")) >= 0 and CLOSE.startswith(thinking[at:]):
                thinking, self._held = thinking[:at], thinking[at:]
            if thinking:
                yield Delta("thinking", thinking)
        if self.place == "after" and (text := text.lstrip()):
            self.place = "answer"
        if self.place == "answer":
            self.taken -= len(text)
            yield Delta("text", text)

    def end(self) -> Iterator[Delta]:
        """What was held, and proved to be no tag."""
        if self.place == "inside" and self._held:
            yield Delta("thinking", self._held)
        elif self._held:
            self.taken = 0
            yield Delta("text", self._held)
