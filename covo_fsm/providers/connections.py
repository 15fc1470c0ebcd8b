"""The default HTTP transport: one pool for each event loop and server, closed with its loop."""

import asyncio
import os
import ssl
import sys
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import lru_cache
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import httpx

from covo_fsm._support.process import ExitStage, PerProcess, at_exit
from covo_fsm.errors import UsageError
from covo_fsm.providers.sockets import Transport, slots

Route = tuple[str, str | None, ssl.SSLContext]  # the server, the proxy, and whom to trust

# Each thread's loop has keys of its own, and each use of the dict is one atomic step.
_pools: PerProcess[dict[tuple[asyncio.AbstractEventLoop, Route], "Pool"]] = PerProcess(dict)


@lru_cache(maxsize=8)
def _ssl_context(needed: bool, file: str | None, folder: str | None) -> ssl.SSLContext:
    if not needed:  # loading the certificates takes longer than a whole local run
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    # On Linux, truststore would read OpenSSL's own file again for each connection.
    if file or folder or (sys.platform == "linux" and ssl.get_default_verify_paths().cafile):
        return ssl.create_default_context(cafile=file, capath=folder)
    import truststore

    return truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _proxy_for(parts: SplitResult) -> str | None:
    proxies = getproxies()
    kind = parts.scheme if parts.scheme in proxies else "all"
    proxy = proxies.get(kind)
    if not proxy or proxy_bypass(parts.netloc):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with suppress(httpx.InvalidURL):
        if httpx.URL(proxy).scheme in ("http", "https"):
            return proxy
    raise UsageError(  # without the value, which may hold a password
        f"{kind.upper()}_PROXY must be an http:// or https:// URL. For SOCKS, pass http_client="
    )


def route_to(url: str) -> Route:
    """How the environment says that this URL is reached."""
    parts = urlsplit(url)
    proxy = _proxy_for(parts)
    secure = any(each.startswith("https:") for each in (url, proxy or ""))
    file, folder = (os.environ.get(name) or None for name in ("SSL_CERT_FILE", "SSL_CERT_DIR"))
    try:
        trust = _ssl_context(secure, file, folder)
    except OSError as error:
        raise UsageError(f"cannot load certificates: {error}. Check SSL_CERT_FILE") from None
    return f"{parts.scheme}://{parts.netloc}", proxy, trust


class Pool:
    """Connections that providers share. It closes when none of them has a use for it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, route: Route) -> None:
        _, proxy, trust = route
        self.key = loop, route
        self.users: WeakSet[object] = WeakSet()
        self.requests = 0
        self.transport = Transport(verify=trust, proxy=httpx.Proxy(proxy) if proxy else None)
        self.life = self._live()

    async def _live(self) -> AsyncGenerator[None, None]:
        """An event loop closes the async generators that are suspended in it as it shuts down."""
        try:
            yield
        finally:
            self.retire()
            await self.transport.aclose()

    def retire(self) -> None:
        """Take no more requests."""
        if _pools.value.get(self.key) is self:
            _pools.value.pop(self.key, None)
        self.users.clear()

    async def release(self) -> None:
        """End a request that `acquire` began."""
        slots.value.give_back()
        self.requests -= 1
        await self.close_if_unused()

    async def close_if_unused(self) -> None:
        if not self.requests and not self.users and not self.life.ag_running:  # type: ignore[attr-defined]
            await self.life.aclose()


async def acquire(user: object, route: Route) -> Pool:
    """The running loop's pool for a route, with one more request, which may have to queue."""
    await slots.value.take()
    key = asyncio.get_running_loop(), route
    pool = _pools.value.get(key)
    if pool is None:
        pool = Pool(*key)
        _close_in_closed_loops()
        _pools.value[key] = pool
        await anext(pool.life)
    pool.users.add(user)
    pool.requests += 1
    return pool


async def leave(user: object) -> None:
    """Close the pools that only this provider used."""
    for pool in [pool for pool in _pools.value.copy().values() if user in pool.users]:
        pool.users.discard(user)
        loop = pool.key[0]
        if loop is asyncio.get_running_loop():
            await pool.close_if_unused()
        elif loop.is_running():  # not waited for: that loop may be waiting for us
            asyncio.run_coroutine_threadsafe(pool.close_if_unused(), loop)


def _close_in_closed_loops() -> None:
    """A bare `loop.close()` leaves its pools open. With their loop gone, closing never waits."""
    for key in _pools.value.copy():
        if key[0].is_closed() and (pool := _pools.value.pop(key, None)):
            with suppress(StopIteration, RuntimeError):
                pool.life.aclose().send(None)


@at_exit(ExitStage.CONNECTIONS)
def _close_in_idle_loops() -> None:
    _close_in_closed_loops()
    for (loop, _), pool in _pools.value.copy().items():
        if not loop.is_running():
            loop.run_until_complete(pool.life.aclose())
