"""The events in a file that a command is given: JSON Lines, or a trace database."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from covo_fsm.errors import StoreError, UsageError
from covo_fsm.machine.events import AgentEnd, AgentEvent, AgentStart
from covo_fsm.machine.follow import read_trace
from covo_fsm.messages import Message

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
        on_new_session: Gets each session that begins in a database, and its history by then.
        session_id: The one session of a database to read.

    Attributes:
        line: That of the latest event.
    """

    def __init__(
        self,
        file: str,
        on_new_session: Callable[[str, Sequence[Message]], None] = lambda *_: None,
        session_id: str | None = None,
    ) -> None:
        self.line = 0
        self.is_database = is_database(file)
        self._file = file
        self._session_id = session_id
        self._on_new_session = on_new_session
        self._is_rewound: dict[str, bool] = {}  # by session: whether that has left it empty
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
                    if event is run.start:
                        self._begin(run.start, run.history)
                    elif isinstance(event, AgentEnd) and event.session_id:  # a pause may give one
                        self._is_rewound.setdefault(event.session_id, False)
                    yield event
        except StoreError as error:  # the file is what the user gave
            raise UsageError(str(error)) from None

    def _begin(self, start: AgentStart, history: Sequence[Message]) -> None:
        """A prompt with no history begins its session again, unless a rewind explains that."""
        if (id := start.session_id) is None:
            return
        was_rewound = self._is_rewound.get(id)
        if was_rewound is None or (start.entry == "prompt" and not history and not was_rewound):
            self._on_new_session(id, history)
        self._is_rewound[id] = start.entry == "rewind" or (bool(was_rewound) and not history)
