"""Where a run's events wait for async readers, and how far the run may get ahead of them."""

import asyncio
from collections import deque
from collections.abc import Sequence
from itertools import islice

from covo_fsm.errors import EventsLost, UsageError
from covo_fsm.machine.events import AgentEvent

LEAD = 256  # how many events a run gets ahead of its reader
BACKLOG = 10_000  # how many are kept for a reader, where the run cannot wait for it


class Feed:
    """That of a run with no reader. Like the others, it stays on the run's event loop."""

    has_reader = False
    is_behind = False  # the run must wait in `catch_up`; it looks at this once a token
    is_flooded = False  # progress that cannot wait goes untold

    async def catch_up(self) -> None:
        """Wait until the run may go on."""

    def end(self) -> None:
        """No more events will come."""


class _Events(Feed):
    has_reader = True

    def __init__(self, limit: int | None) -> None:
        self.events: deque[AgentEvent] = deque(maxlen=limit)
        self._has_ended = False
        self._readers: list[asyncio.Future[None]] = []

    def end(self) -> None:
        self._has_ended = True
        self._wake()

    def _wake(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)
        self._readers.clear()

    async def _news(self) -> None:
        reader = asyncio.get_running_loop().create_future()
        self._readers.append(reader)
        try:
            await reader
        except asyncio.CancelledError:
            self._readers = [other for other in self._readers if other is not reader]
            raise


class Pipe(_Events):
    """For `stream`: each event is read once, and a slow reader slows the run."""

    def __init__(self) -> None:
        super().__init__(None)
        self._drained = asyncio.Event()

    def __call__(self, event: AgentEvent) -> None:
        self.events.append(event)
        if self._readers:
            self._wake()
        if len(self.events) >= LEAD and self.has_reader:
            self.is_behind = True
            self.is_flooded = len(self.events) >= BACKLOG

    async def catch_up(self) -> None:
        self._drained.clear()
        await self._drained.wait()

    def let_go(self) -> None:
        """Stop holding the run back."""
        self.has_reader = False
        self._caught_up()

    def _caught_up(self) -> None:
        self.is_behind = self.is_flooded = False
        self._drained.set()

    async def fill(self) -> bool:
        """Wait until there are events. Returns `False` if there will be none."""
        while not self.events and not self._has_ended:
            if self.is_behind:
                self._caught_up()
            await self._news()
        return bool(self.events)

    async def take(self) -> Sequence[AgentEvent]:
        """All the events that are there, once there are any."""
        await self.fill()
        taken = list(self.events)
        self.events.clear()
        return taken


class Log(_Events):
    """For `start`: the latest events, for any number of readers, none of whom slows the run."""

    def __init__(self) -> None:
        super().__init__(BACKLOG)
        self._count = 0

    def __call__(self, event: AgentEvent) -> None:
        self.events.append(event)
        self._count += 1
        if self._readers:
            self._wake()
        if not self._count % LEAD:
            self.is_behind = True

    async def catch_up(self) -> None:
        self.is_behind = False
        await asyncio.sleep(0)

    def join(
        self, after: int | None, snapshots: Sequence[AgentEvent]
    ) -> tuple[Sequence[AgentEvent], int]:
        """What a new reader gets first, and the `seq` that it has then read up to."""
        if not isinstance(after, int | None):
            raise UsageError(f"after is the seq of an event, an integer, not {after!r:.40}")
        missed = list(self.events) if after is None else self._since(after)
        # A snapshot is of now. Older custom events would spoil it, so it follows them again.
        again = snapshots if any(event.type == "custom" for event in missed) else []
        return [*snapshots, *missed, *again], max(self._count - 1, -1 if after is None else after)

    async def take(self, after: int) -> Sequence[AgentEvent]:
        """The events after this `seq`, once there are any."""
        while self._count - 1 <= after and not self._has_ended:
            await self._news()
        return self._since(after)

    def _since(self, after: int) -> list[AgentEvent]:
        wanted = max(self._count - 1 - max(after, -1), 0)
        if wanted > len(self.events):
            raise EventsLost(
                f"a run keeps its last {BACKLOG} events, and those after {after} are gone: "
                "read agent.history(), and attach again"
            )
        return list(islice(reversed(self.events), wanted))[::-1]
