"""A server's list of tools, as plain data.

The library refuses a whole page if one tool on it is malformed. So we keep a copy of the page as it
passes, and each tool is judged alone, later.
"""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from anyio.abc import ObjectReceiveStream
from mcp import Client

MAX_PAGES = 1000
MAX_TOOLS = 10_000

Listed = dict[str, Any]  # one tool, as the server wrote it


class Listing(ObjectReceiveStream[Any]):
    """Stands between a transport and the client, and remembers the last page of tools."""

    _page: dict[str, Any] | None = None

    @asynccontextmanager
    async def watching(self, transport: AbstractAsyncContextManager[Any]) -> AsyncIterator[Any]:
        """The same transport, with its incoming messages led through here."""
        async with transport as (self._incoming, outgoing):
            yield self, outgoing

    async def receive(self) -> Any:
        item = await self._incoming.receive()  # a message, or an exception
        result = getattr(getattr(item, "message", None), "result", {})
        if isinstance(result.get("tools"), list):
            self._page = result
        return item

    async def aclose(self) -> None:
        await self._incoming.aclose()

    async def read(self, client: Client) -> dict[str, Listed]:
        """Ask for every page, and return the tools by name."""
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
            return (await client.list_tools(cursor=cursor)).model_dump(by_alias=True)
        except ValueError:
            if self._page is None:
                raise
            return self._page


def _is_named(tool: Any) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str)
