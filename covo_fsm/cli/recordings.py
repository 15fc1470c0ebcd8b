"""The events in a file that a command is given: JSON Lines, or a trace database."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from covo_fsm.errors import StoreError, UsageError
from covo_fsm.machine.events import AgentEvent
from covo_fsm.machine.follow import read_trace

SQLITE = b"SQLite format 3\0"


def is_database(file: str) -> bool:
    """Whether a file is SQLite's. A pipe is not looked into, as it can be read only once."""
    if not Path(file).is_file():
        return False
    with open(file, "rb") as start:
        return start.read(len(SQLITE)) == SQLITE


class Recording:
    """Iterate for each event with its line, or in a database, its number.

    Args:
        on_new_session: Each is called with the id of a session that begins, if the file shows that.
        session_id: The one session of a database to read.

    Attributes:
        line: That of the latest event.
    """

    def __init__(
        self,
        file: str,
        on_new_session: Iterable[Callable[[str], None]] = (),
        session_id: str | None = None,
    ) -> None:
        self.line = 0
        self.is_database = is_database(file)
        self._file = file
        self._session_id = session_id
        self._on_new_session = on_new_session
        if session_id is not None and not self.is_database:
            raise UsageError(f"--session needs a trace database, and {file} is none")

    def __iter__(self) -> Iterator[tuple[int, AgentEvent]]:
        events = enumerate(self._stored(), 1) if self.is_database else read_trace(self._file)
        for self.line, event in events:
            yield self.line, event

    def _stored(self) -> Iterator[AgentEvent]:
        from covo_fsm.tracing import Traces

        try:
            with Traces(self._file) as traces:
                for run, event in traces.events(self._session_id):
                    is_new = event is run.start and event.entry == "prompt" and not run.history
                    for begin in self._on_new_session if is_new else ():
                        begin(event.session_id or "")
                    yield event
        except StoreError as error:  # the file is what the user gave
            raise UsageError(str(error)) from None
