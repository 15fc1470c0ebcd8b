"""Who listens to a run, and what becomes of the run when no one does.

A client's Stop is a hang-up, and so is a page refresh. Neither starts a tool, and only a client
that comes back in time keeps the run.
"""

import asyncio
from typing import Any

from covo_fsm import Deny, DetachedRun
from covo_fsm.integrations.agui.listener import Listener


class Audience:
    """The listeners of one run. With no `reconnect_within`, the run does not need any."""

    def __init__(self, run: DetachedRun[Any], reconnect_within: float | None) -> None:
        self.listeners: list[Listener] = []
        self.is_stopping = False
        self.may_go_on_until: float | None = None  # if it was stopped short of a call
        self.closed = asyncio.Event()
        self._run = run
        self._reconnect_within = reconnect_within
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_left(self) -> bool:
        """Whether the last listener has hung up, and the run is waiting for one to come back."""
        return self._timer is not None

    def add(self, listener: Listener) -> None:
        """Keep a listener until its response is over."""
        self._stop_waiting()
        self.listeners.append(listener)
        listener.on_leaving = self._remove

    def _remove(self, listener: Listener) -> None:
        self.listeners.remove(listener)
        if not (self.listeners or self._reconnect_within is None or self.closed.is_set()):
            self._timer = asyncio.get_running_loop().call_later(self._reconnect_within, self.stop)

    def _stop_waiting(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def stop(self) -> None:
        """Cancel the run for good."""
        self.is_stopping, self.may_go_on_until = True, None
        self._run.cancel()

    def before_call(self) -> None:
        """A call is about to start, which it must not if Stop may have been pressed."""
        if self._timer and not self.is_stopping:
            self.stop()
            self.may_go_on_until = self._timer.when()

    def before_sub_agents_call(self, context: object) -> None:
        """The same, as a guard."""
        self.before_call()
        if self.is_stopping:
            raise Deny("The run was stopped first.")

    def close(self) -> None:
        """The run is over."""
        self._stop_waiting()
        self.closed.set()
