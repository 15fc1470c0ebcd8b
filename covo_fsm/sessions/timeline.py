"""A session's past: what its state and its stage were when each message came."""

from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy

from attrs import define

from covo_fsm._support.json import json_copy
from covo_fsm.errors import StoreError, UsageError
from covo_fsm.messages import Message
from covo_fsm.sessions.records import (
    HistoryRecord,
    MessageRecord,
    Record,
    StageRecord,
    StateChangeRecord,
    StateRecord,
)
from covo_fsm.sessions.session import UNREADABLE
from covo_fsm.sessions.state import State, apply


@define
class _Moment:
    message: Message
    changes: int  # how many changes to the state came before it
    prompt_ids: tuple[str, ...] = ()
    handed_from: tuple[int, str] | None = None  # the number of final moves then, and the stage


class Timeline:
    """Made from all of a journal, with what checkpoints have superseded. Raises `StoreError`."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._moments: list[_Moment] = []
        self._changes: list[Record] = []
        self._final_moves = 0
        try:
            self._read(records)
        except UNREADABLE as error:  # loading a session passes over what is superseded
            raise StoreError(f"cannot read the session's earlier records: {error}") from None

    def _read(self, records: Iterable[Record]) -> None:
        stage = ""
        state: State = {}  # only to find a change that does not fit, before a fork copies it
        for record in records:
            match record:
                case MessageRecord(message, prompt_ids=ids):
                    self._moments.append(_Moment(message, len(self._changes), ids))
                case HistoryRecord(messages):
                    self._replace(messages)
                case StateRecord(data):
                    state = json_copy(data)
                    self._changes.append(record)
                case StateChangeRecord(changes):
                    apply(deepcopy(changes), state)
                    self._changes.append(record)
                case StageRecord(dest, move):
                    self._final_moves += move == "final"
                    if move == "handoff" and self._moments:
                        self._moments[-1].handed_from = self._final_moves, stage
                    stage = dest

    def _replace(self, messages: Sequence[Message]) -> None:
        """What is kept at either end keeps its past. The rest stands for what it has replaced."""
        old = self._moments
        start = _shared(messages, [each.message for each in old])
        kept = _shared(messages[start:][::-1], [each.message for each in old[start:][::-1]])
        gone, new = old[start : len(old) - kept], messages[start : len(messages) - kept]
        first = old[start].changes if start < len(old) else len(self._changes) + 1
        if len(gone) != len(new):  # if they are as many, then each was edited
            handed_from = next(filter(None, map(self._undoable, gone)), None)
            gone = [
                _Moment(each, first, (), None if n else handed_from) for n, each in enumerate(new)
            ]
        for moment, message in zip(gone, new, strict=True):
            moment.message = message
        self._moments = [*old[:start], *gone, *old[len(old) - kept :]]

    def _undoable(self, moment: _Moment) -> tuple[int, str] | None:
        is_recent = moment.handed_from and moment.handed_from[0] == self._final_moves
        return moment.handed_from if is_recent else None

    def place_of(self, before: object) -> int:
        """A place in the history, given as an index or as the id of a prompt."""
        if isinstance(before, str):
            for place, moment in enumerate(self._moments):
                if before and before in moment.prompt_ids:
                    return place
            raise UsageError(
                f"the history has no prompt with the id {before!r:.80}. "
                "For one from before an import or a compaction, give an index"
            )
        length = len(self._moments)
        if type(before) is not int or not -length <= before <= length:
            raise UsageError(f"before is an index from {-length} to {length}, not {before!r:.40}")
        return before + length if before < 0 else before

    def stage_before(self, place: int) -> str | None:
        """The stage, if handoffs since then have left it, and no other move has followed them."""
        handoffs = filter(None, map(self._undoable, self._moments[place:]))
        return next((stage for _, stage in handoffs), None)

    def prompt_ids(self) -> set[str]:
        """The ids that have a place in the history."""
        return {id for moment in self._moments for id in moment.prompt_ids if id}

    def records_before(self, place: int) -> Iterator[Record]:
        """A journal of the messages and the state up to a place, which has this same past."""
        done = 0
        for moment in self._moments[:place]:
            yield from self._changes[done : moment.changes]
            done = max(done, moment.changes)
            yield MessageRecord(moment.message, prompt_ids=moment.prompt_ids)
            if handoff := self._undoable(moment):
                yield from (StageRecord(handoff[1]), StageRecord(handoff[1], "handoff"))
        end = self._moments[place].changes if place < len(self._moments) else None
        yield from self._changes[done:end]


def _shared(one: Sequence[Message], other: Sequence[Message]) -> int:
    """How many messages two lists begin with alike."""
    pairs = zip(one, other, strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), min(len(one), len(other)))
