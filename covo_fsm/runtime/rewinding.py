"""Taking a session back: its messages and its state, but not what has happened in the world."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from attrs import evolve, frozen

from covo_fsm.errors import SessionNotFound, UsageError
from covo_fsm.machine.events import Entry, StageChange
from covo_fsm.messages import AssistantMessage, ToolCall, ToolResult, UserMessage
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.history import open_calls
from covo_fsm.sessions.loading import read_session
from covo_fsm.sessions.records import (
    HistoryRecord,
    InboxRecord,
    JobsRecord,
    LimitsRecord,
    MemoryRecord,
    Record,
    StageRecord,
    UsageRecord,
    decode,
    encode,
)
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store
from covo_fsm.sessions.timeline import Timeline
from covo_fsm.sessions.transfer import write_new
from covo_fsm.tools import notes


class _Past:
    """A session as it was before some message. Making one checks that it can go back there."""

    def __init__(
        self, config: Config, now: Session, lines: Sequence[bytes], before: object
    ) -> None:
        if not lines:
            raise SessionNotFound(f"there is no session {now.id!r}")
        self._config = config
        self._now = now
        self._timeline = timeline = Timeline(map(decode, lines))
        messages = now.history.messages
        self._place = place = len(messages) if before is None else timeline.place_of(before)
        for call in open_calls(messages[:place]):
            reply = max(n for n in range(place) if messages[n].role == "assistant")
            if before is None:
                raise UsageError(
                    f"the call of {call.name} has no result yet, and a copy would run it again: "
                    f"wait for it, or pass before={reply}"
                )
            raise UsageError(
                f"index {place} is between the call of {call.name} and its result; "
                f"the nearest before it is {reply}"
            )
        replies = (each for each in messages[place:] if isinstance(each, AssistantMessage))
        self._cut_calls = {call.id for reply in replies for call in reply.tool_calls}

    def records(self, unanswered: Sequence[str]) -> Iterator[Record]:
        """The journal so far, and the world as it is. The results of these jobs will never come."""
        yield HistoryRecord((), prompt_ids=self._prompt_ids_with_no_place())
        yield from self._timeline.records_before(self._place)
        yield from self._stage(unanswered)
        yield MemoryRecord(dict(self._now.memory))
        yield InboxRecord(tuple(self._news(unanswered)))
        yield self._limits()

    def _prompt_ids_with_no_place(self) -> tuple[str, ...]:
        """Those from before a compaction or an import stay taken, though their answer may go."""
        placed = self._timeline.prompt_ids()
        ids = [id for id in self._now.prompt_ids if id not in placed]
        return (*ids, "") if ids and self._place < len(self._now.history.messages) else tuple(ids)

    def _limits(self) -> LimitsRecord:
        """What models refuse of the messages that stay. The latest prompt is never left out."""
        messages = self._now.history.messages
        prompt = max((n for n in range(self._place) if messages[n].role == "user"), default=0)
        limits = (
            evolve(
                each,
                found_at=each.found_at and min(each.found_at, self._place),
                stripped=tuple(place for place in each.stripped if place < prompt),
                withheld=tuple(place for place in each.withheld if place < prompt),
            )
            for each in self._now.limits.values()
        )
        return LimitsRecord(tuple(limits))

    def _news(self, unanswered: Sequence[str]) -> Iterator[UserMessage]:
        """A call that the model knows as still running must not stay so for ever."""
        now = self._now
        for message in now.history.messages[self._place :]:
            result = notes.late_result_in(message)
            if isinstance(message, UserMessage) and result and self._is_kept(result.call_id):
                yield message
        for call in (now.jobs[id].call for id in unanswered if self._is_kept(id)):
            unknown = ToolResult(call.id, call.name, notes.NOT_AWAITED, is_error=True)
            yield notes.of_late_result(call, unknown)
        yield from filter(notes.is_from_engine, now.inbox)

    def _is_kept(self, call_id: str) -> bool:
        return call_id.partition("/")[0] not in self._cut_calls

    def _stage(self, unanswered: Sequence[str]) -> list[Record]:
        now = self._now
        begun = [now.history.open_calls[id] for id, call in now.calls.items() if call.has_begun]
        begun += [now.jobs[id].call for id in unanswered if not now.jobs[id].is_settled]
        if doubted := next(filter(None, map(self._unknown_stage, begun)), None):
            return [StageRecord(doubted, "final")]
        stage = self._timeline.stage_before(self._place) or now.stage
        return [StageRecord(stage)] if stage else []

    def _unknown_stage(self, call: ToolCall) -> str | None:
        graph = self._config.flow.graph if self._config.flow else None
        return graph.after_unknown(self._now.stage or graph.initial, call.name) if graph else None

    def rewound(self) -> list[Record]:
        """The session that is to take this one's place."""
        now = self._now
        dropped = [id for id in now.jobs if not self._is_kept(id)]
        history, *rest = Session.of(map(encode, self.records(dropped)), "").records()
        assert isinstance(history, HistoryRecord)
        return [
            evolve(history, asked=tuple(sorted(now.asked))),
            *rest,
            *self._stage(dropped),
            JobsRecord({id: job for id, job in now.jobs.items() if id not in dropped}),
            UsageRecord(tuple(now.spent)),
        ]


async def fork(config: Config, store: Store, session_id: str, new_id: str, before: object) -> None:
    """See `Agent.fork`."""
    check_session_id(session_id)
    while True:
        lines, latest = await store.read(session_id, superseded=True), await store.read(session_id)
        if list(lines[len(lines) - len(latest) :]) == list(latest):  # no run has written in between
            break
    now = Session.of(latest, session_id)
    await write_new(store, new_id, _Past(config, now, lines, before).records(list(now.jobs)))


@frozen
class Rewind:
    """See `Agent.rewind`."""

    entry: ClassVar[Entry] = "rewind"
    before: object
    prompt: UserMessage | None = None  # which its guards are asked about first

    async def check(self, config: Config, session: Session) -> None:
        if self.before is None:
            raise UsageError("before is an index in the history, or the id of a prompt")
        await self._past(config, session)
        if self.prompt:
            config.in_stage(session.stage).require_sendable(self.prompt)

    async def _past(self, config: Config, session: Session) -> _Past:
        assert session.id is not None
        lines = await config.store.read(session.id, superseded=True)
        return _Past(config, session, lines, self.before)

    async def do(self, run: Run, recorder: Recorder) -> None:
        source = run.session.stage
        stored = await read_session(run.config.store, run.session.id or "")
        own = {key: value for key, value in run.session.state.items() if key not in stored.state}
        await recorder.save()
        await recorder.become((await self._past(run.config, run.session)).rewound())
        run.session.state = own | run.session.state  # this run's guards may need theirs at its end
        if source and (dest := run.session.stage or source) != source:
            run.enter_stage()
            run.lifecycle.fire(StageChange(source, dest, "rewind", "rewind"))
