"""One response: the frames that wait to be sent to one client."""

import asyncio
from collections.abc import AsyncIterator, Callable

from ag_ui import core as ui
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from covo_fsm.integrations.agui.outbound import Ending, encode

BACKLOG = 4 * 2**20  # characters, besides a few of the largest frame: a conversation has any size

# The second keeps nginx from holding the stream back.
HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


class Listener(StreamingResponse):
    """A stream from `RUN_STARTED` to its ending. A slow one is ended, and never slows a run."""

    def __init__(self, thread_id: str, run_id: str, keep_alive: float) -> None:
        super().__init__(self._chunks(keep_alive), headers=HEADERS, media_type="text/event-stream")
        self.ended = False
        self.on_leaving: Callable[[Listener], None] = lambda _: None
        self._ids = thread_id, run_id
        self._frames = [encode(ui.RunStartedEvent(thread_id=thread_id, run_id=run_id))]
        self._queued = self._largest = 0
        self._news = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # From version 2.4 on, Starlette would learn of a hang-up only at its next write.
            await super().__call__({**scope, "asgi": {"spec_version": "2.3"}}, receive, send)
        finally:
            self.on_leaving(self)

    def send(self, frame: str) -> None:
        """Queue a frame."""
        self._queued += len(frame)
        self._largest = max(self._largest, len(frame))
        if self._queued - 3 * self._largest > BACKLOG and not self.ended:
            message = "This connection fell too far behind. Reconnect."
            self.end(ui.RunErrorEvent(code="behind", message=message))
        elif not self.ended:
            self._frames.append(frame)
            self._news.set()

    def end(self, ending: Ending) -> None:
        """Queue the last frame."""
        if self.ended:
            return
        thread_id, run_id = self._ids
        last = (
            ending
            if isinstance(ending, ui.RunErrorEvent)
            else ui.RunFinishedEvent(thread_id=thread_id, run_id=run_id, outcome=ending)
        )
        self._frames.append(encode(last))
        self.ended = True
        self._news.set()

    async def _chunks(self, keep_alive: float) -> AsyncIterator[str]:
        """All that waits as one chunk, again and again; or a comment, after a silence."""
        while self._frames or not self.ended:
            if self._frames:
                chunk, self._frames = "".join(self._frames), []
                self._queued = self._largest = 0
                yield chunk
                continue
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(keep_alive, self._news.set)
            try:
                await self._news.wait()
            finally:
                timer.cancel()
            if not self._frames:
                yield ": keep-alive\n\n"
