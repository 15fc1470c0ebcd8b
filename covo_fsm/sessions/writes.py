"""The lines of one write to a journal, and the mark by which `loading` knows them again."""

import os
import re
from binascii import hexlify
from collections.abc import Sequence
from functools import partial

from covo_fsm._support.threads import ThreadCall, on_new_thread
from covo_fsm.sessions.records import HistoryRecord, MessageRecord, Record, encode

LONG_JOURNAL_BYTES = 4096  # a shorter one is quick to read again
MARKED = re.compile(rb',"mark":"([0-9a-f]{16})"}$')
# Past these, a write is encoded on a thread.
LONG_TEXT = 2**20
MANY_MESSAGES = 200


async def one_write(records: Sequence[Record], size_before: int = 0) -> list[bytes]:
    """The lines of one write. In a long journal, the last gets a mark that no other line has."""
    if not any(map(_is_long, records)):
        return _lines(records, size_before)
    # A write is never given up, so a cancellation must wait.
    lines: list[bytes] = await ThreadCall(
        partial(_lines, records, size_before), on_new_thread
    ).finish()
    return lines


def _is_long(record: Record) -> bool:
    if isinstance(record, MessageRecord):
        return len(record.data.text) > LONG_TEXT
    return isinstance(record, HistoryRecord) and len(record.data) > MANY_MESSAGES


def _lines(records: Sequence[Record], size_before: int) -> list[bytes]:
    lines = list(map(encode, records))
    if size_before + sum(map(len, lines)) >= LONG_JOURNAL_BYTES:
        lines[-1] = b'%b,"mark":"%b"}' % (lines[-1][:-1], hexlify(os.urandom(8)))
    return lines


def mark_of(line: bytes) -> bytes:
    """A line's mark. It is empty unless `one_write` gave it one."""
    found = MARKED.search(line[-32:])
    return found[1] if found else b""
