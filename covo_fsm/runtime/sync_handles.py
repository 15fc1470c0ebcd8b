"""The handles of a run, for sync code. Events cross between the threads in batches."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Generic, Self

from covo_fsm.machine.events import AgentEvent
from covo_fsm.result import Output, RunResult
from covo_fsm.runtime.bridge import Bridge, call_sync
from covo_fsm.runtime.handles import Controls, DetachedRun, StreamedRun


class _SyncRun(Controls, Iterable[AgentEvent], Generic[Output]):
    @abstractmethod
    def result(self) -> RunResult[Output]:
        """Wait for the end. Returns the result of a completed or paused run, and else raises."""

    def partial_output(self) -> Iterator[Output]:
        """The answer so far, each time that it has grown, and last the validated output."""
        so_far = self._partial()
        for event in self:
            yield from so_far.after(event)
        if (result := self.result()).status == "completed":
            yield result.output


class SyncStreamedRun(_SyncRun[Output]):
    """What `agent.stream_sync` gives. Iterate over it for the events."""

    def __init__(self, handle: StreamedRun[Output], bridge: Bridge) -> None:
        super().__init__(handle._run)
        self._handle = handle
        self._bridge = bridge
        self._events: deque[AgentEvent] = deque()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> AgentEvent:
        if not self._events:
            self._events += self._bridge.call(self._handle._pipe.take())
        if not self._events:
            raise StopIteration
        return self._events.popleft()

    def result(self) -> RunResult[Output]:
        """Wait for the end. Returns the result of a completed or paused run, and else raises."""
        wait = call_sync if self._handle._ended.is_set() else self._bridge.call
        return wait(self._handle.result())


class SyncDetachedRun(_SyncRun[Output]):
    """What `agent.start_sync` and `agent.attach_sync` give."""

    def __init__(self, handle: DetachedRun[Output]) -> None:
        super().__init__(handle._run)
        self._handle = handle

    def events(self, after: int | None = None) -> Iterator[AgentEvent]:
        """The snapshots, then the events after that `seq` (or all that are kept), to the end."""
        batch, position = call_sync(self._handle._join(after))
        yield from batch
        while batch := call_sync(self._handle._take(position)):
            position += len(batch)
            yield from batch

    def __iter__(self) -> Iterator[AgentEvent]:
        return self.events()

    def result(self) -> RunResult[Output]:
        """Wait for the end. Returns the result of a completed or paused run, and else raises."""
        return call_sync(self._handle.result())
