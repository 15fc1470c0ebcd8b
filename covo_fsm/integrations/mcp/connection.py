"""One connection to a server.

The library's client must be entered and left by one task, while an agent is used from any task,
loop or thread. So a connection has an owner task, on a loop and a thread of its own.
"""

import asyncio
import atexit
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import anyio
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError

from covo_fsm import CovoError, ToolError
from covo_fsm._support.redaction import MASK
from covo_fsm.integrations.mcp.transports import Http, Refused, Stdio

MAX_PAGES = 1000
MAX_TOOLS = 10_000
CLOSING_GRACE = 1.0  # seconds in which cancellations and the goodbye can still reach the server
SHORTEST_SECRET = 6  # masking a value such as "1" or "true" would only garble the text
LOST = "The connection to the tool's server was lost: outcome unknown. It may have taken effect."

_open: set["Connection"] = set()


class MCPConnectionError(CovoError):
    """An MCP server could not be started or reached, or did not list its tools."""


class Connection:
    """Connects at once. Its methods serve any thread."""

    def __init__(self, server: Stdio | Http, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._lock = threading.Lock()
        self._takes_calls = True
        self._why_lost = ""
        self._calls: set[asyncio.Task[Any]] = set()
        self._retired = asyncio.Event()
        self._closing: anyio.CancelScope | None = None
        self._listed: Future[list[types.Tool]] = Future()
        self._ended: Future[None] = Future()
        for future in (self._listed, self._ended):
            future.set_running_or_notify_cancel()  # so that a waiter's cancellation leaves it alone
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._main, name="covo-fsm-mcp", daemon=True)
        _open.add(self)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        """Whether it still holds anything. In a forked process it does not."""
        return self._thread.is_alive()

    @property
    def is_usable(self) -> bool:
        """Whether it takes new calls."""
        return self._takes_calls and self.is_open

    async def tools(self) -> list[types.Tool]:
        """Wait until it is ready. Raises `MCPConnectionError`."""
        return await asyncio.wrap_future(self._listed)

    async def call(
        self, name: str, arguments: dict[str, Any], update: Callable[[Any], None]
    ) -> types.CallToolResult:
        """Send a call, once. Raises `ToolError` if it gets no result."""
        with self._lock:
            if not self._takes_calls:
                raise ToolError("The call was not run: the tool's server has gone away.")
            sent = asyncio.run_coroutine_threadsafe(self._call(name, arguments, update), self._loop)
        answer = asyncio.wrap_future(sent)
        try:
            await asyncio.wait([answer])  # unlike `await`, this tells our cancellation from its
            if answer.cancelled():
                raise ToolError(LOST)
            return answer.result()
        finally:
            sent.cancel()
            answer.cancel()

    def retire(self) -> None:
        """Take no more calls, and close once those under way have ended."""
        with self._lock:
            self._takes_calls = False
        self._on_loop(self._retired.set)

    def close(self) -> None:
        """Begin to close, whatever is under way."""
        self.retire()
        self._on_loop(self._hurry)

    async def closed(self) -> None:
        """Wait until it has closed, and any child process is gone."""
        if self.is_open:
            await asyncio.wrap_future(self._ended)

    def masked(self, text: str) -> str:
        """An error's text, without the keys that the server was given."""
        for secret in sorted(self._server._secrets, key=len, reverse=True):
            if len(secret) >= SHORTEST_SECRET:
                text = text.replace(secret, MASK)
        return text

    def _on_loop(self, func: Callable[[], None]) -> None:
        if self.is_open:
            with suppress(RuntimeError):  # the loop has just closed
                self._loop.call_soon_threadsafe(func)

    # The rest runs on the connection's thread.

    def _main(self) -> None:
        why = "it was closed while it started"
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._own())
        except Exception as error:  # once connected, it is the calls that tell of a failure
            why = self._explain(error)
        finally:
            if not self._listed.done():
                message = f"cannot connect to the MCP server {self._server!r}: {why}"
                self._listed.set_exception(MCPConnectionError(message))
            _open.discard(self)
            self._ended.set_result(None)

    async def _own(self) -> None:
        try:
            with self._closing_scope(), anyio.move_on_after(self._timeout) as starting:
                async with Client(self._server._open(self._lose)) as self._client:
                    tools = await self._list()
                    starting.deadline = math.inf
                    self._listed.set_result(tools)
                    await self._retired.wait()
                    await asyncio.sleep(0)  # for a call that has only just been sent over
                    if self._calls:
                        await asyncio.wait(self._calls)
            if starting.cancel_called:
                raise TimeoutError(f"no answer within connect_timeout, {self._timeout:g} s")
        finally:
            self.retire()
            await asyncio.sleep(0)  # likewise: as a task, it is cancelled with the loop

    def _lose(self, why: str) -> None:
        self._why_lost = self._why_lost or why
        self.retire()

    def _closing_scope(self) -> anyio.CancelScope:
        self._closing = self._closing or anyio.CancelScope()
        return self._closing

    def _hurry(self) -> None:
        self._closing_scope().deadline = self._loop.time() + CLOSING_GRACE

    async def _list(self) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self._client.list_tools(cursor=cursor)
            tools += page.tools
            if len(tools) > MAX_TOOLS:
                raise ValueError(f"it lists more than {MAX_TOOLS:,} tools")
            if (cursor := page.next_cursor) is None:
                return tools
        raise ValueError(f"its list of tools has more than {MAX_PAGES:,} pages")

    async def _call(
        self, name: str, arguments: dict[str, Any], update: Callable[[Any], None]
    ) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            update({"progress": progress, "total": total, "message": message})

        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        try:
            return await self._client.call_tool(name, arguments, progress_callback=report)
        except ConnectionClosedError as error:
            self.retire()
            outcome = "The call was not run." if isinstance(error.__cause__, Refused) else LOST
            failure = f"{outcome} ({self._explain(error)})"
        except MCPError as error:
            failure = f"The tool's server answered with an error: {self._explain(error)}"
        except (RuntimeError, ValueError) as error:
            failure = f"The call was made, but its result is not valid: {self._explain(error)}"
        raise ToolError(failure)  # out here it has no context, which could hold the headers

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConnectionClosedError):
            if self._why_lost:
                return self._why_lost
            error = error.__cause__ or error
        return self.masked(str(error) or type(error).__name__)


@atexit.register
def _close_all() -> None:
    connections = list(_open)
    for connection in connections:
        connection.close()
    for connection in connections:
        connection._thread.join()
