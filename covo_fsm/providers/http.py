"""The one HTTP layer under every provider. httpx is imported at the first request."""

import asyncio
import json
import sys
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from covo_fsm._support.fresh import Source
from covo_fsm._support.json import well_formed
from covo_fsm._support.threads import wait_out
from covo_fsm.errors import ProviderError, TransportError, UsageError
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest, ReplyItem
from covo_fsm.providers.endpoint import Endpoint, checked_headers
from covo_fsm.providers.failures import Failed, error_in, excerpt, provider_error
from covo_fsm.providers.families import family_of
from covo_fsm.providers.protocol import Wire
from covo_fsm.providers.reader import NONSENSE, Reader
from covo_fsm.providers.sse import EventStream

if TYPE_CHECKING:
    import httpx

MAX_STREAM_BYTES = 256 * 2**20
MAX_ERROR_BYTES = 2**20
LONGEST_REPLY = 3600.0  # seconds, for a server that sends keep-alives for ever
CONNECT_TIMEOUT = 10.0
WAIT_FOR_CLOSE = 0.25  # after a stream's last word, so that its connection can be used again


class Unreadable(Exception):
    """A reply that is not of the protocol."""


class HttpProvider:
    """A model behind an HTTP API.

    `timeout` is the longest silence, in seconds. An `http_client` stays yours to close.
    """

    wire_class: ClassVar[type[Wire]]
    default_vendor: ClassVar[str]
    requests_forbidden: ClassVar[bool] = False

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: Source[str] | None = None,
        http_client: "httpx.AsyncClient | None" = None,
        stream: bool = True,
        headers: Mapping[str, str] | None = None,
        timeout: float = 600.0,
        vendor: str | None = None,
    ) -> None:
        if not isinstance(model, str) or not model.strip():
            raise UsageError(f"a model's name is text, not {model!r}")
        if http_client is not None and not hasattr(http_client, "aclose"):
            raise UsageError("http_client must be an httpx.AsyncClient")
        if not isinstance(timeout, int | float) or not 0 < timeout < float("inf"):
            raise UsageError(f"timeout is a number of seconds above 0, not {timeout!r}")
        self.name = model
        self._endpoint = endpoint = Endpoint(
            vendor or self.default_vendor, model, base_url, api_key
        )
        # With no vendor named, Chat Completions stands for any server, so its address tells.
        any_server = vendor is None and self.default_vendor == "openai"
        rules = endpoint.owner if any_server else endpoint.vendor
        maker = self.wire_class.maker
        family = family_of(model, maker, is_makers_host=endpoint.owner.maker == maker)
        self._wire = self.wire_class(model, endpoint.address, rules, family, stream)
        self._client = http_client
        self._extra_headers = checked_headers(headers or {})
        self._timeout = timeout
        self._prepared: dict[str, tuple[httpx.URL, httpx.Headers, Any]] = {}  # for the last key

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self._endpoint.address!r})"

    @property
    def vendor(self) -> str:
        """Who serves it: the vendor at its address, or else the one named, or the protocol's."""
        return self._endpoint.vendor_name

    @property
    def base_url(self) -> str:
        """Its address, without the query, which may hold a key."""
        return self._endpoint.address

    async def aclose(self) -> None:
        """Close the idle connections. A later request opens new ones."""
        if connections := sys.modules.get("covo_fsm.providers.connections"):
            await connections.leave(self)

    def accept(self, message: Message) -> None:
        """Raise `UnsupportedContent` if this message could not be sent."""
        self._wire.encoded([message])

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """Send one request, and yield the pieces of its reply."""
        if self.requests_forbidden:
            raise UsageError(f"real model requests are forbidden here, and {self!r} was asked")
        body = self._wire.body(request)
        reader = self._wire.reader(self._wire.origin)
        key = await self._endpoint.key(required=not self._extra_headers)
        pool = response = None
        try:
            url, headers, route = self._prepared.get(key) or self._prepare(key)
            if self._client is None:
                from covo_fsm.providers.connections import acquire

                pool = await acquire(self, route)
            response = await self._send(url, headers, body, pool and pool.transport)
            if pool is not None and response.headers.get("server") == "llama.cpp":
                pool.retire()  # it offers to keep the connection, and then hangs up
            async with aclosing(_chunks(response)) as chunks:
                if response.status_code != 200:
                    raise Failed(error_in(await _gather(chunks, MAX_ERROR_BYTES)))
                events, size = EventStream(), 0
                longest = max(LONGEST_REPLY, self._timeout)
                deadline = time.monotonic() + longest
                async for chunk in chunks:
                    size += len(chunk)
                    if size > MAX_STREAM_BYTES or time.monotonic() > deadline:
                        raise _endless(size, longest)
                    for data in events.feed(chunk):
                        try:
                            items = reader.event(data)
                        except NONSENSE as error:
                            raise Unreadable(f"{error}, in: {excerpt(data)}") from None
                        for item in items:
                            yield item
                        if reader.done:
                            break
                    if reader.done:
                        await _drain(chunks)
                        break
                else:
                    for item in _last_items(reader, *events.end()):
                        yield item
            try:
                finish = reader.finish()
            except NONSENSE as error:
                raise Unreadable(str(error)) from None
            if finish:
                yield finish
            return
        except (ProviderError, UsageError):
            raise
        except Exception as error:
            failure = self._failure(error, response, key)
        finally:
            if pool is not None:
                try:
                    await _close(response)  # aiohttp lets go of the socket before it first waits
                finally:
                    await pool.release()
            elif response is not None and not response.is_closed:
                # If httpx is cancelled as it closes a response, the socket stays open for good.
                await wait_out(asyncio.create_task(_close(response)))
                await asyncio.sleep(0)  # where a cancellation that was put off strikes
        raise failure  # out here, it has no link to an exception that holds the request's headers

    def _prepare(self, key: str) -> "tuple[httpx.URL, httpx.Headers, Any]":
        import httpx

        url, route = self._endpoint.url(*self._wire.path()), None
        if self._client is None:
            from covo_fsm.providers.connections import route_to

            route = route_to(url)
        headers = {"content-type": "application/json", "user-agent": "covo-fsm"}
        headers |= {"accept-encoding": "identity"} | self._wire.headers(key, self._extra_headers)
        prepared = httpx.URL(url), httpx.Headers(headers), route
        self._prepared = {key: prepared}
        return prepared

    async def _send(
        self, url: "httpx.URL", headers: "httpx.Headers", body: bytes, transport: Any
    ) -> "httpx.Response":
        import httpx

        silence = self._timeout
        timeout = {"connect": min(CONNECT_TIMEOUT, silence), "read": silence, "write": silence}
        if self._client is None:  # a client would add only cookies and redirects, at a cost
            # Given as a stream, the body spares httpx working out headers that aiohttp sets anyway.
            request = httpx.Request(
                "POST",
                url,
                headers=headers,
                stream=httpx.ByteStream(body),
                extensions={"timeout": timeout},
            )
            request.read()
            response: httpx.Response = await transport.handle_async_request(request)
            return response
        request = self._client.build_request(
            "POST", url, headers=headers, content=body, timeout=httpx.Timeout(silence, **timeout)
        )
        return await self._client.send(request, stream=True, follow_redirects=False)

    def _failure(
        self, error: Exception, response: "httpx.Response | None", key: str
    ) -> ProviderError:
        address, redact = self._endpoint.address, partial(self._redact, key)
        if isinstance(error, Failed):
            assert response is not None
            status = None if response.status_code == 200 else response.status_code
            hint = self._endpoint.key_hint
            return provider_error(error.error, status, response.headers, hint, redact)
        text = redact(" ".join(str(error).split()))[:400]
        if isinstance(error, Unreadable):
            return ProviderError(
                f"cannot read the reply from {address}: {text}",
                hint=f"check that base_url is a server of the {self._wire.name} protocol",
            )
        hint = "check base_url, and that the server is running" if response is None else ""
        if untrusted := "CERTIFICATE_VERIFY_FAILED" in text:
            hint = "check base_url; to trust a private authority, set SSL_CERT_FILE"
        return TransportError(
            f"the request to {address} failed: {type(error).__name__}: {text}".removesuffix(": "),
            retryable=not untrusted,
            hint=hint,
        )

    def _redact(self, key: str, text: str) -> str:
        words = [word for value in self._extra_headers.values() for word in value.split()]
        others = self._endpoint.secrets()
        for secret in [key] * (len(key) > 3) + [s for s in others + words if len(s) > 11]:
            text = text.replace(secret, "[redacted]")
        return well_formed(text)


def _chunks(response: "httpx.Response") -> Any:
    """The body. Unless it is compressed, the layers that httpx puts over it would do nothing."""
    plain = "content-encoding" not in response.headers and not response.is_stream_consumed
    chunks = aiter(response.stream) if plain else None  # type: ignore[arg-type]
    return chunks if hasattr(chunks, "aclose") else response.aiter_bytes()


async def _close(response: "httpx.Response | None") -> None:
    if response is not None:
        with suppress(Exception):
            await response.aclose()


async def _gather(chunks: AsyncIterator[bytes], limit: int) -> bytes:
    body = bytearray()
    with suppress(Exception):  # the status says enough
        async for chunk in chunks:
            body += chunk
            if len(body) > limit:
                break
    return bytes(body)


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    with suppress(Exception):
        async with asyncio.timeout(WAIT_FOR_CLOSE):
            await _gather(chunks, MAX_ERROR_BYTES)


def _endless(size: int, seconds: float) -> ProviderError:
    limit = f"{MAX_STREAM_BYTES} bytes" if size > MAX_STREAM_BYTES else f"{seconds:g} s"
    return ProviderError(f"the reply is over the limit of {limit}")


def _last_items(reader: Reader, unended: bytes, stray: bytes) -> list[ReplyItem]:
    """Read what is left at the end. A reply that was not streamed is all stray text."""
    items: list[ReplyItem] = []
    for read, data in ((reader.event, unended), (reader.whole, stray)):
        try:
            items += read(data) if data else ()
        except NONSENSE as error:
            # An event may have been cut; whether the reply had ended shows next.
            if data is stray or _is_json(data):
                raise Unreadable(f"{error}, in: {excerpt(data)}") from None
    return items


def _is_json(data: bytes) -> bool:
    with suppress(*NONSENSE):
        json.loads(data)
        return True
    return False
