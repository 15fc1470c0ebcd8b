"""One connection to a server.

The library's client must be entered and left by one task, while an agent is used from any task,
loop or thread. So a connection has an owner task, on a loop and a thread of its own.
"""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context
from typing import Any, TypeVar

import anyio
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from opentelemetry import context as tracing

from covo_fsm import OutcomeUnknown, ToolError, ToolTimeout
from covo_fsm._support.forks import BackgroundThread
from covo_fsm._support.process import ExitStage, PerProcess, at_exit
from covo_fsm.integrations.mcp.listing import Listed, Listing
from covo_fsm.integrations.mcp.transports import (
    THREAD_NAME,
    Http,
    MCPConnectionError,
    Refused,
    Stdio,
    call_headers,
)

MAX_SILENCE = 120.0  # seconds with no result and no progress, for a call that has no timeout
PING_TIMEOUT = 1.0
CLOSING_GRACE = 1.0  # seconds in which cancellations and the goodbye can still reach the server
NOT_BEGUN = (types.INVALID_REQUEST, types.METHOD_NOT_FOUND, types.INVALID_PARAMS)
LOST = "The connection to the tool's server was lost: outcome unknown. It may have taken effect."

T = TypeVar("T")

_open: PerProcess[set["Connection"]] = PerProcess(set)


class Connection:
    """Connects at once. Its methods serve any thread."""

    def __init__(self, server: Stdio | Http, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._lock = threading.RLock()  # the garbage collector may close it while this is held
        self._takes_calls = True
        self._why_lost = ""
        self._calls: set[asyncio.Task[Any]] = set()
        self._retired = asyncio.Event()
        self._closing: anyio.CancelScope | None = None
        self.tools: dict[str, Listed] = {}
        self._listing = Listing()
        self._relisting = asyncio.Lock()
        self._listed: Future[None] = Future()
        self._ping: Future[None] | None = None
        self._ended: Future[None] = Future()
        for future in (self._listed, self._ended):
            future.set_running_or_notify_cancel()  # so that a waiter's cancellation leaves it alone
        self._loop = asyncio.new_event_loop()
        self._thread = BackgroundThread(self._main, THREAD_NAME)
        _open.value.add(self)
        self._thread.start()

    @property
    def is_open(self) -> bool:
        """Whether it still holds anything. In a forked process it does not."""
        return self._thread.is_alive()

    @property
    def is_usable(self) -> bool:
        """Whether it takes new calls."""
        return self._takes_calls and self.is_open

    @property
    def is_current(self) -> bool:
        """Whether `tools` is the server's list, as far as we have been told."""
        is_outdated = self._listing.is_stale or self._relisting.locked()
        return self.is_usable and self._listed.done() and not is_outdated

    async def ready(self) -> None:
        """Wait until it has connected. Raises `MCPConnectionError`."""
        await asyncio.wrap_future(self._listed)

    async def refresh(self) -> None:
        """Bring `tools` up to date. Raises `MCPConnectionError`."""
        await self.ready()
        if not self.is_current and (sent := self._start(self._list_again)):
            await asyncio.wait([asyncio.wrap_future(sent)])
            if not sent.cancelled() and (why := sent.result()):
                raise MCPConnectionError(f"{self._server!r} did not list its tools: {why}")

    async def checked(self) -> None:
        """After a timeout, wait until the server has shown that it is alive, or been given up."""
        if self._ping and not self._ping.done():
            await asyncio.wait([asyncio.wrap_future(self._ping)])

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        headers: dict[str, str],
        update: Callable[[Any], None],
        timeout: float | None,
    ) -> types.CallToolResult:
        """Send a call, once. Raises `ToolError` if it gets no result.

        `timeout` is the tool's, at which the engine cancels the call.
        """
        began, span = time.monotonic(), tracing.get_current()

        async def as_caller() -> types.CallToolResult:
            tracing.attach(span)
            call_headers.set(headers)
            return await self._call(name, arguments, update, math.inf if timeout else MAX_SILENCE)

        if (sent := self._start(as_caller)) is None:
            raise ToolError("The call was not run: the tool's server has gone away.")
        answer = asyncio.wrap_future(sent)
        try:
            await asyncio.wait([answer])  # unlike `await`, this tells our cancellation from its
            if answer.cancelled():
                raise OutcomeUnknown(LOST)
            return answer.result()
        except asyncio.CancelledError:
            if timeout and time.monotonic() - began > timeout / 2:  # slow, or else wedged
                self._ping = self._start(self._retire_unless_alive)
            raise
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

    def _start(self, job: Callable[[], Coroutine[Any, Any, T]]) -> Future[T] | None:
        with self._lock:
            if not self._takes_calls:
                return None
            # The library keeps a request's context, and the caller's would keep its agent alive.
            return Context().run(asyncio.run_coroutine_threadsafe, job(), self._loop)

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
            _open.value.discard(self)
            self._ended.set_result(None)

    async def _own(self) -> None:
        try:
            with self._closing_scope(), anyio.move_on_after(self._timeout) as starting:
                transport = self._listing.watching(self._server._open(self._lose))
                # A result that breaks the server's own schema is still what the server returned.
                async with Client(transport, validate_tool_results=False) as self._client:
                    self.tools = await self._listing.read(self._client)
                    starting.deadline = math.inf
                    self._listed.set_result(None)
                    await self._retired.wait()
                    await asyncio.sleep(0)  # for a call that has only just been sent over
                    if self._calls:
                        await asyncio.wait(self._calls)
                    self._hurry()  # a wedged server will not answer the goodbye
            if starting.cancel_called:
                raise TimeoutError(f"no answer within connect_timeout, {self._timeout:g} s")
        finally:
            self.retire()
            await asyncio.sleep(0)  # likewise: as a task, it is cancelled with the loop

    async def _list_again(self) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            with anyio.fail_after(self._timeout):
                async with self._relisting:
                    if self._listing.is_stale:
                        self.tools = await self._listing.read(self._client)
        except Exception as error:
            if isinstance(error, ConnectionClosedError):
                self.retire()
            return self._explain(error)
        return None

    def _lose(self, why: str) -> None:
        self._why_lost = self._why_lost or why
        self.retire()

    def _closing_scope(self) -> anyio.CancelScope:
        self._closing = self._closing or anyio.CancelScope()
        return self._closing

    def _hurry(self) -> None:
        self._closing_scope().deadline = self._loop.time() + CLOSING_GRACE

    async def _retire_unless_alive(self) -> None:
        with anyio.move_on_after(PING_TIMEOUT) as waiting, suppress(MCPError):  # a sign of life too
            await self._client.session.send_ping()
        if waiting.cancel_called:
            self.retire()

    async def _call(
        self, name: str, arguments: dict[str, Any], update: Callable[[Any], None], patience: float
    ) -> types.CallToolResult:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            silence.deadline = self._loop.time() + patience
            update({"progress": progress, "total": total, "message": message})

        task = asyncio.current_task()
        assert task is not None
        self._calls.add(task)
        task.add_done_callback(self._calls.discard)
        try:
            with anyio.move_on_after(patience) as silence:
                return await self._client.call_tool(name, arguments, progress_callback=report)
            self.retire()
            raise ToolTimeout(f"The tool's server was silent for {patience:g} s: outcome unknown.")
        except ConnectionClosedError as error:
            self.retire()
            failure: ToolError = OutcomeUnknown(f"{LOST} ({self._explain(error)})")
            if isinstance(error.__cause__, Refused):
                failure = ToolError(f"The call was not run. ({self._explain(error)})")
        except MCPError as error:
            kind = ToolError if error.code in NOT_BEGUN else OutcomeUnknown
            failure = kind(f"The tool's server answered with an error: {self._explain(error)}")
        except (RuntimeError, ValueError) as error:
            why = self._explain(error)
            failure = OutcomeUnknown(f"The call was made, but its result is not valid: {why}")
        raise failure  # out here it has no context, which could hold the headers

    def _explain(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, ConnectionClosedError):
            if self._why_lost:
                return self._why_lost
            error = error.__cause__ or error
        return self._server._masked(str(error) or type(error).__name__)


@at_exit(ExitStage.CONNECTIONS)
def _close_all() -> None:
    connections = list(_open.value)
    for connection in connections:
        connection.close()
    for connection in connections:
        connection._thread.join()
