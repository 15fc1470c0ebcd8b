"""The one HTTP layer under every provider. httpx is imported at the first request."""

import sys
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from functools import cached_property, partial
from typing import TYPE_CHECKING, ClassVar

from attrs import evolve

from covo_fsm._support.callbacks import Source
from covo_fsm._support.credentials import checked_headers, without_secrets
from covo_fsm._support.json import well_formed
from covo_fsm.errors import ProviderError, TransportError, UsageError
from covo_fsm.messages import Message
from covo_fsm.model import Finish, ModelRequest, ReplyItem, SearchSpec, ToolSpec
from covo_fsm.providers.endpoint import Endpoint
from covo_fsm.providers.exchange import ClientExchange, Exchange, PoolExchange
from covo_fsm.providers.failures import Failed, error_in, provider_error
from covo_fsm.providers.families import family_of
from covo_fsm.providers.reader import Unreadable
from covo_fsm.providers.watchdog import Watchdog
from covo_fsm.providers.wire import Wire

if TYPE_CHECKING:
    import httpx

    from covo_fsm.providers.connections import Route

CONNECT_TIMEOUT = 10.0


class HttpProvider:
    """A model behind an HTTP API.

    Args:
        model: The vendor's name for it.
        base_url: The address up to its version, such as `/v1`. By default, the vendor's.
        api_key: Text, or a sync or async function that is asked for each request. By default
            from the vendor's environment variable, which is sent only to its own address.
        http_client: In place of the shared connections. It stays yours to close.
        stream: With `False`, each reply arrives whole.
        headers: More headers for each request.
        timeout: The longest wait for content, in seconds.
        vendor: Whose address, key variable and quirks to use, such as "azure".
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
        if vendor is None:  # a server that only speaks the protocol may ignore a search
            rules = rules._replace(search=endpoint.owner.search)
        maker = self.wire_class.maker
        family = family_of(model, maker, is_makers_host=endpoint.owner.maker == maker)
        self._wire = self.wire_class(model, endpoint.address, rules, family, stream)
        self._client = http_client
        self._extra_headers = checked_headers(headers)
        self._timeout = timeout
        self._prepared: dict[str, tuple[httpx.URL, httpx.Headers]] = {}  # for the last key

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, base_url={self._endpoint.address!r})"

    @property
    def vendor(self) -> str:
        """Who serves it: the vendor at its address, or else the one named, or the protocol's."""
        return self._endpoint.vendor_name

    @property
    def host(self) -> str:
        """The name of its server, if that is no vendor's that we know."""
        return self._endpoint.foreign_host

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

    def accept_search(self, search: SearchSpec, functions: Sequence[ToolSpec]) -> None:
        """Raise `UsageError` if the model cannot run this search, beside these `functions`."""
        self._wire.search_fields(search, functions)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """Send one request, and yield the pieces of its reply."""
        if self.requests_forbidden:
            raise UsageError(f"real model requests are forbidden here, and {self!r} was asked")
        body = self._wire.body(request)
        reader = self._wire.reader(self._wire.origin)
        key = ""
        async with aclosing(await self._exchange()) as exchange:
            try:
                key = await self._endpoint.key(not self._extra_headers, self._timeout)
                with Watchdog(self._timeout) as watchdog:
                    url, headers = self._prepared.get(key) or self._prepare(key)
                    response = await exchange.send(url, headers, body, CONNECT_TIMEOUT)
                    if response.status_code != 200:
                        watchdog.pause()  # even with no body, the status says enough
                        raise Failed(error_in(await exchange.rest(self._timeout)))
                    async for chunk in exchange.chunks:
                        watchdog.pause()
                        for item in reader.feed(chunk):
                            yield item
                        if reader.done:
                            await exchange.rest()
                            break
                        watchdog.resume(reader.had_content, reader.events.mid_event)
                for item in reader.end():
                    if isinstance(item, Finish) and item.reason != "stop":  # it may reach an error
                        item = evolve(item, detail=self._redact(key, item.detail))
                    yield item
                return
            except (ProviderError, UsageError):
                raise
            except Exception as error:
                failure = self._failure(error, exchange.response, key)
        raise failure  # out here, it has no link to an exception that holds the request's headers

    async def _exchange(self) -> Exchange:
        if self._client is not None:
            return ClientExchange(self._client)
        from covo_fsm.providers.connections import acquire

        return PoolExchange(await acquire(self, self._route))

    @cached_property
    def _route(self) -> "Route":
        from covo_fsm.providers.connections import route_to

        return route_to(self._endpoint.address)

    def _prepare(self, key: str) -> "tuple[httpx.URL, httpx.Headers]":
        import httpx

        url = self._endpoint.url(*self._wire.path())
        headers = {"content-type": "application/json", "user-agent": "covo-fsm"}
        headers |= {"accept-encoding": "identity"} | self._wire.headers(key, self._extra_headers)
        url_type = type(self._client.base_url) if self._client else httpx.URL  # or httpx2's
        prepared = url_type(url), httpx.Headers(headers)
        self._prepared = {key: prepared}
        return prepared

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
        if untrusted := ("CERTIFICATE_VERIFY_FAILED" in text or "SSLCertVerification" in text):
            hint = "check base_url; to trust a private authority, set SSL_CERT_FILE"
        return TransportError(
            f"the request to {address} failed: {type(error).__name__}: {text}".removesuffix(": "),
            retryable=not untrusted,
            hint=hint,
        )

    def _redact(self, key: str, text: str) -> str:
        words = [word for value in self._extra_headers.values() for word in value.split()]
        # The key is a secret for certain. The others may be as plain as a version or a title.
        others = [each for each in self._endpoint.secrets() + words if len(each) > 11]
        return well_formed(without_secrets(text, [key, *others], shortest=4))
