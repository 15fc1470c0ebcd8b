"""A server's list of tools, as plain data.

The library refuses a whole page if one tool on it is malformed. So we keep a copy of the page as it
passes, and each tool is judged alone, later.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.abc import ObjectReceiveStream
from mcp import Client
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import MCPError

MAX_PAGES = 1000
MAX_TOOLS = 10_000
CHANGED = "notifications/tools/list_changed"
SUBSCRIBING_SECONDS = 2.0  # after which the tools are listed even so

Listed = dict[str, Any]  # one tool, as the server wrote it


class Listing(ObjectReceiveStream[Any]):
    """Stands between a transport and the client, and remembers the last page of tools.

    It sees a notice before the client sees the result that follows it. So once a call that has
    changed the tools returns, `is_stale` is set.
    """

    is_stale = False
    _page: dict[str, Any] | None = None
    _subscription: asyncio.Task[None] | None = None

    @asynccontextmanager
    async def watching(self, transport: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        """The same transport, with its incoming messages led through here."""
        async with transport as (self._incoming, outgoing):
            yield self, outgoing

    async def receive(self) -> Any:
        item = await self._incoming.receive()  # a message, or an exception
        message = getattr(item, "message", None)
        if getattr(message, "method", None) == CHANGED:
            self.is_stale = True
        result = getattr(message, "result", {})
        if isinstance(result.get("tools"), list):
            self._page = result
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()

    async def read(self, client: Client) -> dict[str, Listed]:
        """Ask for notices and for every page, and return the tools by name."""
        self.is_stale = False
        try:
            await self._subscribe(client)
            return await self._read_pages(client)
        except BaseException:
            self.is_stale = True
            raise

    async def _subscribe(self, client: Client) -> None:
        """Newer versions of the protocol send notices only on a stream that is kept open."""

        async def listen() -> None:
            with suppress(ListenNotSupportedError, MCPError, SubscriptionLost):
                async with client.listen(tools_list_changed=True) as notices:
                    settled.set()
                    with suppress(SubscriptionLost):
                        async for _ in notices:
                            pass
                    self.is_stale |= bool(notices.honored.tools_list_changed)  # as after a restart
            settled.set()

        offer = client.server_capabilities.tools
        if offer and offer.list_changed and (not self._subscription or self._subscription.done()):
            settled = asyncio.Event()
            self._subscription = asyncio.create_task(listen())
            with anyio.move_on_after(SUBSCRIBING_SECONDS):
                await settled.wait()

    async def _read_pages(self, client: Client) -> dict[str, Listed]:
        tools: list[Any] = []
        cursor = None
        for _ in range(MAX_PAGES):
            page = await self._read_page(client, cursor)
            tools += page["tools"]
            if len(tools) > MAX_TOOLS:
                raise ValueError(f"it lists more than {MAX_TOOLS:,} tools")
            if (cursor := page.get("nextCursor")) is None:
                return {each["name"]: each for each in tools if _is_named(each)}
        raise ValueError(f"its list of tools has more than {MAX_PAGES:,} pages")

    async def _read_page(self, client: Client, cursor: str | None) -> dict[str, Any]:
        self._page = None
        try:
            page = await client.list_tools(cursor=cursor, cache_mode="refresh")
            return page.model_dump(by_alias=True)
        except ValueError:
            if self._page is None:
                raise
            return self._page


def _is_named(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str)
