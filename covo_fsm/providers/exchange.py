"""One request and its response, on a user's client or on our own connections."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from covo_fsm._support.threads import wait_out

if TYPE_CHECKING:
    import httpx

    from covo_fsm.providers.connections import Pool

MAX_REST_BYTES = 2**20
MAX_PLAIN_BYTES = 2**20  # aiohttp warns of a larger body, unless it stays a stream
WAIT_FOR_CLOSE = 0.25  # after a stream's last word, so that its connection can be used again


class Exchange:
    """Sends a request, and gives its `response` and the `chunks` of the body. Close it after."""

    response: "httpx.Response | None" = None
    chunks: AsyncGenerator[bytes, None]

    async def send(
        self, url: "httpx.URL", headers: "httpx.Headers", body: bytes, connect_timeout: float
    ) -> "httpx.Response":
        """Send the request, and wait for the response's head."""
        raise NotImplementedError

    async def aclose(self) -> None:
        """Let go of the connection, even if cancelled."""
        raise NotImplementedError

    async def rest(self, seconds: float = WAIT_FOR_CLOSE) -> bytes:
        """As much of the remaining body as comes in this time, and within the limit."""
        body = bytearray()
        with suppress(Exception):
            async with asyncio.timeout(seconds):
                async for chunk in self.chunks:
                    body += chunk
                    if len(body) > MAX_REST_BYTES:
                        break
        return bytes(body)

    def _opened(self, response: "httpx.Response") -> "httpx.Response":
        # Unless the body is compressed, the layers that httpx puts over it would do nothing.
        plain = "content-encoding" not in response.headers and not response.is_stream_consumed
        raw: Any = aiter(response.stream) if plain else None  # type: ignore[arg-type]
        self.chunks = raw if hasattr(raw, "aclose") else response.aiter_bytes()  # type: ignore[assignment]
        self.response = response
        return response

    async def _close_response(self) -> None:
        if self.response is not None:
            with suppress(Exception):
                await self.response.aclose()
            # Only an exception from within ends all of httpx's nested generators. Any that is
            # left would be closed by a task of the loop's, after the run.
            if self.chunks.ag_frame is not None:  # type: ignore[attr-defined]
                await self.rest(0)
                await self.chunks.aclose()


class ClientExchange(Exchange):
    """On a user's client, which may be httpx2's: so it is given no headers of httpx's type."""

    def __init__(self, client: "httpx.AsyncClient") -> None:
        self._client = client

    async def send(
        self, url: "httpx.URL", headers: "httpx.Headers", body: bytes, connect_timeout: float
    ) -> "httpx.Response":
        timeout = connect_timeout, None, None, None
        request = self._client.build_request(
            "POST", url, headers=headers.raw, content=body, timeout=timeout
        )
        return self._opened(await self._client.send(request, stream=True, follow_redirects=False))

    async def aclose(self) -> None:
        if self.response is not None:
            # If httpx is cancelled as it closes a response, the socket stays open for good.
            await wait_out(asyncio.create_task(self._close_response()))
            await asyncio.sleep(0)  # where a cancellation that was put off strikes


class PoolExchange(Exchange):
    """On a pool's transport. A client over it would add only cookies and redirects, at a cost."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool

    async def send(
        self, url: "httpx.URL", headers: "httpx.Headers", body: bytes, connect_timeout: float
    ) -> "httpx.Response":
        import httpx

        # Given as a stream, the body spares httpx working out headers that aiohttp sets anyway.
        request = httpx.Request("POST", url, headers=headers, stream=httpx.ByteStream(body))
        request.extensions["timeout"] = {"connect": connect_timeout}
        request.headers.encoding = "ascii"  # or httpx would try each header to find out
        if len(body) > MAX_PLAIN_BYTES:
            request.headers["content-length"] = str(len(body))
        else:
            request.read()
        response = await self._pool.transport.handle_async_request(request)
        response.headers.encoding = "latin-1"
        if response.headers.get("server") == "llama.cpp":
            self._pool.retire()  # it offers to keep the connection, and then hangs up
        return self._opened(response)

    async def aclose(self) -> None:
        try:
            await self._close_response()  # aiohttp lets go of the socket before it first waits
        finally:
            await self._pool.release()
