"""An open agent's hold on a server: one connection after another, as they are lost."""

import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mcp import types

from covo_fsm import ToolError
from covo_fsm._support.log import log
from covo_fsm.integrations.mcp.connection import CLOSING_GRACE, Connection
from covo_fsm.integrations.mcp.listing import Listed
from covo_fsm.integrations.mcp.transports import Http, MCPConnectionError, Stdio

RETRY_SECONDS = 30.0  # so that a server which is down does not hold up every turn


class Link:
    """It refers to no agent and no hook, so that it can outlive an agent that is dropped."""

    def __init__(self, server: Stdio | Http, connect_timeout: float) -> None:
        self._server = server
        self._connect_timeout = connect_timeout
        self._lock = threading.Lock()
        self._connections: list[Connection] | None = []  # the last is in use; None once closed
        self._next_try = 0.0

    async def tools(self) -> dict[str, Listed]:
        """Connect, and list the tools. Raises `MCPConnectionError`."""
        await self._server._ask_headers(self._connect_timeout)
        await (connection := self._connection()).refresh()
        return connection.tools

    async def latest_tools(self) -> dict[str, Listed] | None:
        """The tools, with no request unless they may have changed. `None` if that fails."""
        for connection in (self._connections or [])[-1:]:
            if connection.is_current:
                return connection.tools
        if time.monotonic() < self._next_try:
            return None
        try:
            return await self.tools()
        except MCPConnectionError as error:
            log.warning("the tools stay as they were: %s", error)
            self._next_try = time.monotonic() + RETRY_SECONDS
            return None

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        update: Callable[[Any], None],
        timeout: float | None,
    ) -> types.CallToolResult:
        """Send a call, on a new connection if need be. Raises `ToolError` if it gets no result."""
        try:
            headers = await self._server._ask_headers(self._connect_timeout)
            await self._connection().checked()
            connection = self._connection()
            await connection.ready()
        except MCPConnectionError as error:
            raise ToolError(f"The call was not run: {error}") from None
        return await connection.call(name, arguments, headers, update, timeout)

    async def close(self) -> None:
        """Disconnect, and wait until a child process is gone."""
        with self._lock:
            connections, self._connections = self._connections or [], None
        try:
            with suppress(MCPConnectionError):  # the request that ends a session needs them too
                await self._server._ask_headers(CLOSING_GRACE)
        finally:
            for connection in connections:
                connection.close()
        for connection in connections:
            await connection.closed()

    def abandon(self) -> None:
        """Begin to disconnect. The garbage collector calls this anywhere, so it must not wait."""
        left_open = [each for each in self._connections or () if each.is_open]
        for connection in left_open:
            connection.close()
        if left_open:
            message = f"an agent with the MCP server {self._server!r} was never closed"
            warnings.warn(message, ResourceWarning, stacklevel=1)

    def _connection(self) -> Connection:
        with self._lock:
            if self._connections is None:
                raise MCPConnectionError(f"the connection to {self._server!r} is closed")
            if not self._connections or not self._connections[-1].is_usable:
                closing = [each for each in self._connections if each.is_open]
                self._connections = [*closing, Connection(self._server, self._connect_timeout)]
            return self._connections[-1]
