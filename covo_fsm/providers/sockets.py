"""Our sockets, kept within the process's limit on open files, whatever their loop or server."""

import socket
import sys
from contextlib import suppress
from typing import Any
from weakref import WeakSet

import aiohttp
from httpx_aiohttp import AiohttpTransport

from covo_fsm._support.process import PerProcess
from covo_fsm._support.slots import Slots

# A router forgets a connection that is silent for minutes, as it is while a model thinks.
# Each system has some of these: seconds until the first probe (twice), between probes, and probes.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}
IDLE_SECONDS = 5.0  # for which a connection is kept for the next request


def most_requests() -> int:
    """How many may be under way at once. The other files are for idle sockets and the program."""
    if sys.platform == "win32":
        return sys.maxsize
    import resource

    return max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 32, 1)


slots = PerProcess(lambda: Slots(most_requests))
_idle: PerProcess[WeakSet[object]] = PerProcess(WeakSet)


class _Connector(aiohttp.TCPConnector):
    async def connect(self, *args: Any, **kwargs: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(*args, **kwargs)
        protocol, transport, idle = connection.protocol, connection.transport, _idle.value
        if transport is None:  # lost already, as the request will find
            return connection
        if protocol in idle:
            idle.discard(protocol)
        else:
            _keep_alive(transport.get_extra_info("socket"))

        def keep_or_close() -> None:
            if not idle or len(idle) < most_requests() // 2:
                idle.add(protocol)
            else:
                transport.close()

        connection.add_callback(keep_or_close)
        return connection


def _keep_alive(connected: socket.socket) -> None:
    with suppress(OSError):
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in KEEPALIVE.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Transport(AiohttpTransport):
    """aiohttp's transport, on these sockets."""

    def get_client(self) -> aiohttp.ClientSession:
        connector = _Connector(limit=0, keepalive_timeout=IDLE_SECONDS)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())
