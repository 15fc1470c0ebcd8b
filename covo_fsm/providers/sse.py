"""Server-sent events, from bytes that may be split anywhere."""

import re
from codecs import BOM_UTF8

from covo_fsm.errors import ProviderError

MAX_EVENT_BYTES = 32 * 2**20
UNUSED_FIELDS = (b":", b"event:", b"id:", b"retry:")
CR, LF, BRACE = b"\r\n{"
LEAD = BOM_UTF8 + b" \t"  # the bytes that may come before a line
# Gateways pass on a comment as data, or send a word of their own.
KEEP_ALIVE = re.compile(rb':|null$|[\["]?(ping|keep.?alive|heartbeat)\b', re.IGNORECASE)
# An error may come as bare JSON between events, in a stream that then ends as if all were well.
BARE_ERROR = re.compile(rb'\{.*"error"\s*:\s*[{"]', re.DOTALL)


class EventStream:
    """Gives each event's `data`. Every protocol names the event inside its data as well.

    Lines are split as bytes, so a character is never cut, and U+2028 ends no line.
    """

    __slots__ = ("_after_cr", "_data", "_older_stray", "_size", "_stray", "_unended", "mid_event")

    def __init__(self) -> None:
        self._unended: list[bytes] = []
        self._data: list[bytes] = []
        self._stray: list[bytes] = []  # the lines outside events, since the last one
        self._older_stray: list[bytes] = []
        self._size = 0
        self._after_cr = False
        self.mid_event = False  # the last chunk only added to an event, or to a whole body

    def feed(self, chunk: bytes) -> list[bytes]:
        """The data of the events that this chunk completes."""
        if not chunk:
            return []
        lines, last = chunk.splitlines(), chunk[-1]
        if self._after_cr and chunk[0] == LF:
            del lines[0]
        self._after_cr = last == CR
        is_one_event = len(lines) == 2 and not lines[1] and chunk[:7] == b"data: {"
        if is_one_event and not (self._unended or self._data or self._stray):  # as most chunks are
            self._size, self.mid_event = 0, False
            return [lines[0][6:]]
        rest = None if last in (LF, CR) else lines.pop()
        if self._unended and lines:
            lines[0] = b"".join([*self._unended, lines[0]])
            self._unended = []
        if rest and (self._unended or rest.lstrip(LEAD)):
            self._unended.append(rest)
        events = self._read(lines)
        self.mid_event = not events and bool(self._unended or self._data or self._stray)
        self._size = 0 if events else self._size + len(chunk)
        if self._size > MAX_EVENT_BYTES:
            raise ProviderError(f"a line or event is over the limit of {MAX_EVENT_BYTES} bytes")
        return events

    def _read(self, lines: list[bytes]) -> list[bytes]:
        events, data = [], self._data
        for line in lines:
            if not line:
                if data:
                    events.append(b"\n".join(data))
                    data.clear()
            elif line[:5] == b"data:":
                value = line[5:].strip()
                if value and (value[0] == BRACE or data or not KEEP_ALIVE.match(value)):
                    if self._stray:
                        text, self._stray = b"\n".join(self._stray), []
                        (events if BARE_ERROR.match(text) else self._older_stray).append(text)
                    data.append(value)
            elif line[0] in LEAD:
                events += self._read([line.lstrip(LEAD)])
            elif not line.startswith(UNUSED_FIELDS):
                self._stray.append(line)
        return events

    def end(self) -> tuple[bytes, bytes]:
        """What is left: the data of an event that lacks its blank line, and text outside events."""
        line = b"".join(self._unended).lstrip(LEAD)
        cut_in_name = any(name.startswith(line) for name in (b"data:", *UNUSED_FIELDS))
        last = self._read([b"" if cut_in_name else line, b""])
        return last[0] if last else b"", b"\n".join(self._older_stray + self._stray).strip()
