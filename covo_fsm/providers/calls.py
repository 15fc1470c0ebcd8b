"""A reply's calls, each told once, however a server or a gateway repeats them.

What has been told cannot be taken back. So whatever may prove to be a repeat is held until the
reply ends: a call with an earlier one's id, and arguments that follow whole ones.
"""

import json
import re
from collections.abc import Sequence

from covo_fsm.errors import ProviderError
from covo_fsm.model import Delta
from covo_fsm.providers.layout import Layout

PLACEHOLDERS = ("{}", "null", '""')  # which may come before the real arguments
MAX_HELD = 10_000


class Call:
    """One call as the server sent it."""

    def __init__(self, index: int, id: str, name: str) -> None:
        self.index = index
        self.id = id
        self.name = name
        self.is_held = False
        self.had_placeholder = False
        self.pieces: list[str] = []
        self.surplus: list[str] = []  # what came after the arguments were whole
        self.repeats: Call | None = None
        self._scanned = self._quotes = 0

    def is_whole(self) -> bool:
        """Whether the arguments end in a brace that is in no string, so that none can open next."""
        if not self.pieces or not self.pieces[-1].rstrip().endswith("}"):
            return False
        self._quotes += re.sub(r"\\.", "", "".join(self.pieces[self._scanned :])).count('"')
        self._scanned = len(self.pieces)
        return self._quotes % 2 == 0

    def delta(self, text: str) -> Delta:
        return Delta("tool_call", text, self.index, self.id, self.name)


class Calls:
    """The calls of one reply, in order."""

    def __init__(self) -> None:
        self.all: list[Call] = []
        self.is_holding = False
        self._ids: set[str] = set()

    def begin(self, id: str, name: str) -> Call:
        """A new call. Give it its first piece with `add`, even if that is empty."""
        call = Call(len(self.all), id, name)
        if self.all and (self.all[-1].is_held or (id and id in self._ids)):
            call.is_held = self.is_holding = True  # all later ones too, to keep their order
            if call.index >= MAX_HELD:
                raise ProviderError(f"the reply is over the limit of {MAX_HELD} tool calls")
        self._ids.add(id)
        self.all.append(call)
        return call

    def add(self, call: Call, text: str) -> Sequence[Delta]:
        """Take a piece of a call's arguments, and return what can be told now."""
        if not call.pieces:
            if text.strip() in PLACEHOLDERS:
                call.had_placeholder, text = True, ""
        elif call.surplus or ("{" in text and text.lstrip()[0] == "{" and call.is_whole()):
            call.surplus.append(text)
            self.is_holding = True
            return ()
        if text:
            call.pieces.append(text)
        return () if call.is_held else (Delta("tool_call", text, call.index, call.id, call.name),)

    def end(self) -> list[Delta]:
        """What was held, less the repeats."""
        deltas = []
        firsts: dict[tuple[str, str, str], Call] = {}
        for call in self.all:
            untold = "".join(call.pieces) if call.is_held else ""
            if call.had_placeholder and not call.pieces:
                untold = "{}"
            if self.is_holding:
                arguments = _canonical(call.pieces)
                if call.surplus and _canonical(call.surplus) not in (arguments, "{}"):
                    untold += "".join(call.surplus)  # no JSON, as the model will be told
                first = firsts.setdefault((call.id, call.name, arguments), call)
                if call.id and first is not call:
                    call.repeats = first
                    continue
            if untold or call.is_held:
                deltas.append(call.delta(untold))
        return deltas

    def drop_repeats(self, layout: Layout) -> Layout:
        """A layout less the repeats' marks. A signature on a repeat alone goes to the first."""
        marks = [entry for entry in layout if "call" in entry]
        for call, mark in zip(self.all, marks, strict=True):
            if call.repeats:
                first = marks[call.repeats.index]
                first["block"] = mark["block"] | first["block"]
                mark.clear()
        return [entry for entry in layout if entry]


def _canonical(pieces: list[str]) -> str:
    """Arguments, in a form that spacing, escapes and the order of keys do not change."""
    text = "".join(pieces).strip() or "{}"
    try:
        return json.dumps(json.loads(text), sort_keys=True)
    except (ValueError, RecursionError):
        return text
