"""What runs and requests have in common, stored once.

A history, a prompt or a `state` is a tree of pieces, each named by its hash. The content decides
where a branch ends, so a change anywhere makes only a few new pieces. A piece stays in the file
while some *owner* uses it: that is a session with its sub-agents, or else all runs without one.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple
from zlib import crc32

from covo_fsm import Message
from covo_fsm._support.json import dumps, loads
from covo_fsm.tracing.tables import insert

MOST_PARTS = 32
SHORTEST_LEAF, LONGEST_LEAF = 256, 16_384  # bytes of JSON text
REMEMBERED_BRANCHES = 4096


class Piece(NamedTuple):
    """A leaf has `data`, and a branch has `parts`."""

    hash: str
    data: bytes | None
    parts: tuple["Piece", ...] = ()
    height: int = 0


def leaf(data: bytes) -> Piece:
    """A piece that holds this."""
    return Piece(blake2b(data, digest_size=16).hexdigest(), data)


def branch(parts: Sequence[Piece], height: int = 0) -> Piece:
    """A piece that stands for these, in order."""
    names = "".join(part.hash for part in parts).encode()
    digest = blake2b(names, digest_size=16, person=b"branch").hexdigest()
    return Piece(digest, None, tuple(parts), height)


def grown(loose: Sequence[Piece], leaves: Iterable[Piece]) -> list[Piece]:
    """The pieces of a sequence that no branch has yet, after more leaves. They are few."""
    pieces = list(loose)
    for piece in leaves:
        pieces.append(piece)
        while True:
            last, start = pieces[-1], len(pieces) - 1
            while start and pieces[start - 1].height == last.height:
                start -= 1
            count = len(pieces) - start
            if count < MOST_PARTS and not (count > 1 and last.hash < "2"):  # one hash in eight
                break
            pieces[start:] = [branch(pieces[start:], last.height + 1)]
    return pieces


def of_text(text: bytes) -> Piece:
    """The tree of some JSON text."""
    return leaf(text) if len(text) <= SHORTEST_LEAF else branch(grown((), map(leaf, _cut(text))))


def _cut(text: bytes) -> Iterator[bytes]:
    """After one word in 64, by its checksum, so that an insertion moves no cut but its own."""
    start = 0
    while start < len(text):
        words = text[start : start + LONGEST_LEAF].replace(b",", b" ").split(b" ")
        done = size = 0
        for word in words[:-1]:
            size += len(word) + 1
            if size - done >= SHORTEST_LEAF and not crc32(word) % 64:
                yield text[start + done : start + size]
                done = size
        if not done:
            yield text[start : start + (done := LONGEST_LEAF)]
        start += done


def store(connection: sqlite3.Connection, used: Iterable[tuple[str, Piece]]) -> None:
    """Write trees, each for its owner. An owner that has a branch has all that is below it."""
    wanted = {(owner, piece.hash): piece for owner, piece in used}
    while wanted:
        (found,) = connection.execute(
            """SELECT json_group_array(json(value)) FROM json_each(?) WHERE NOT EXISTS (
                SELECT 1 FROM uses
                WHERE owner = json_extract(value, '$[0]') AND hash = json_extract(value, '$[1]')
            )""",
            (dumps(list(wanted)).decode(),),
        ).fetchone()
        new = [(owner, wanted[owner, name]) for owner, name in loads(found)]
        rows = [[piece.hash, names_of(piece.parts), piece.data] for _, piece in new]
        insert(connection, "pieces", rows, "IGNORE")
        insert(connection, "uses", [[owner, piece.hash] for owner, piece in new], "IGNORE")
        wanted = {(owner, part.hash): part for owner, piece in new for part in piece.parts}


def names_of(pieces: Sequence[Piece]) -> str | None:
    """Their hashes as a JSON list, if there are any."""
    return dumps([piece.hash for piece in pieces]).decode() if pieces else None


def sweep(connection: sqlite3.Connection, owner: str | None) -> None:
    """Let go of what an owner's runs no longer use, and erase what no other owner does."""
    dropped = connection.execute(
        """WITH RECURSIVE used(hash) AS (
            SELECT value FROM runs JOIN batches USING (run_id), json_each(batches.pieces)
                WHERE owner IS ?
            UNION SELECT value FROM used JOIN pieces USING (hash), json_each(parts)
        ) SELECT hash FROM uses WHERE owner = ? AND hash NOT IN used""",
        (owner, owner or ""),
    )
    names = dumps([name for (name,) in dropped]).decode()
    listed = "hash IN (SELECT value FROM json_each(?))"
    connection.execute(f"DELETE FROM uses WHERE owner = ? AND {listed}", (owner or "", names))
    unused = "NOT EXISTS (SELECT 1 FROM uses WHERE hash = pieces.hash)"
    connection.execute(f"DELETE FROM pieces WHERE {listed} AND {unused}", (names,))


class Trees:
    """Reads trees within one transaction. Raises `LookupError` if a piece is missing or altered."""

    def __init__(self, connection: sqlite3.Connection, parse: Callable[[bytes], Message]) -> None:
        self._connection = connection
        self._parse = parse
        self.text = lru_cache(REMEMBERED_BRANCHES)(self._text)
        self.messages = lru_cache(REMEMBERED_BRANCHES)(self._messages)

    def _read(self, name: str) -> tuple[list[str], bytes | None]:
        query = "SELECT parts, data FROM pieces WHERE hash = ?"
        if row := self._connection.execute(query, (name,)).fetchone():
            parts, data = loads(row[0] or "[]"), row[1]
            piece = branch([Piece(part, None) for part in parts]) if data is None else leaf(data)
            if piece.hash == name:
                return parts, data
        raise LookupError(f"its piece {name} is missing or altered")

    def _text(self, name: str) -> bytes:
        parts, data = self._read(name)
        return data or b"".join(map(self.text, parts))

    def _messages(self, name: str) -> tuple[Message, ...]:
        parts, data = self._read(name)
        return (self._parse(data),) if data else tuple(chain(*map(self.messages, parts)))
