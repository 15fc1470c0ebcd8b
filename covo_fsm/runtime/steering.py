"""User messages that arrive while a run is under way."""

import threading

from covo_fsm.errors import RunEnded, UsageError
from covo_fsm.messages import UserMessage

MAX_STEERING = 1000


class Steering:
    """The door to a session's inbox. Any thread may add to it, until the run shuts it."""

    def __init__(self, inbox: list[UserMessage], is_open: bool) -> None:
        self.from_earlier_runs = len(inbox)
        self._inbox = inbox
        self._is_open = is_open
        self._lock = threading.Lock()

    def add(self, message: UserMessage) -> None:
        """Accept a message, or raise `RunEnded`."""
        with self._lock:
            if not self._is_open:
                raise RunEnded("the run takes no more input; send it as the next prompt")
            if len(self._inbox) >= MAX_STEERING:
                raise UsageError(f"{MAX_STEERING} steering messages are waiting already")
            self._inbox.append(message)

    def shut(self) -> None:
        """Accept no more."""
        with self._lock:
            self._is_open = False

    def shut_if_empty(self) -> bool:
        """Accept no more, unless a message waits. Returns whether none does."""
        with self._lock:
            self._is_open = self._is_open and bool(self._inbox)
            return not self._inbox
