"""The two ways to reach a server. Each knows which of its settings are secret."""

import asyncio
import json
import logging
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from typing import Any
from urllib.parse import parse_qsl

import httpx2
from mcp.client.stdio import get_default_environment
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from covo_fsm import CovoError, UsageError
from covo_fsm._support.callbacks import Source, fresh
from covo_fsm._support.credentials import checked_headers, without_secrets
from covo_fsm._support.log import log
from covo_fsm.integrations.mcp.child import MAX_REPLY_BYTES, TOO_LARGE, child_streams

THREAD_NAME = "covo-fsm-mcp"
HTTP_TIMEOUT = httpx2.Timeout(30, read=None)  # each call has a timeout of its own
SHORTEST_SECRET = 6
MAX_SECRETS = 1000  # of those that a function has given, the newest are remembered

call_headers: ContextVar[dict[str, str]] = ContextVar("covo_fsm_mcp_headers")


class MCPConnectionError(CovoError):
    """An MCP server could not be started or reached, or did not list its tools."""


class Refused(httpx2.RequestError):
    """A server turned a request away before it acted on it."""


class Stdio:
    """A server to start as a child process, with no shell.

    Args:
        command: The program and its arguments, as a list.
        env: Its variables. Of our own it gets only the likes of `PATH` and `HOME`.
        cwd: Its working directory.
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> None:
        listed = isinstance(command, list | tuple) and command
        if not listed or not all(isinstance(word, str | os.PathLike) for word in command):
            raise UsageError('command is a list of words, such as ["python", "server.py"]')
        self._env = dict(env or {})
        for name, value in self._env.items():
            if not isinstance(name, str) or not isinstance(value, str):
                raise UsageError(f"env[{name!r}] must be text, not {type(value).__name__}")
        self._command = [os.fspath(word) for word in command]
        self._cwd = os.fspath(cwd) if cwd else None

    def __repr__(self) -> str:
        return f"Stdio({self._command[0]!r})"  # arguments may hold keys

    def _masked(self, text: str) -> str:
        return without_secrets(text, self._env.values(), SHORTEST_SECRET)

    async def _ask_headers(self, _timeout: float) -> dict[str, str]:
        return {}

    def _open(self, lost: Callable[[str], None]) -> AbstractAsyncContextManager[Any]:
        return child_streams(self._command, get_default_environment() | self._env, self._cwd, lost)


class Http:
    """A server that speaks streamable HTTP at `url`.

    `headers` go with every request. For keys that expire, give a sync or async function that
    returns them. It is asked before connecting, before each call, and before disconnecting.
    """

    def __init__(self, url: str, *, headers: Source[Mapping[str, str]] | None = None) -> None:
        try:
            self._url = httpx2.URL(url)
        except (httpx2.InvalidURL, TypeError):
            self._url = httpx2.URL()
        if self._url.scheme not in ("http", "https") or not self._url.host or self._url.userinfo:
            raise UsageError("url is like https://example.com/mcp, with no user or password")
        self._headers: Source[Mapping[str, str]] = (
            headers if callable(headers) else checked_headers(headers)
        )
        self._latest: dict[str, str] = {}  # for the requests that are part of no call
        self._secrets: deque[str] = deque(maxlen=MAX_SECRETS)

    def __repr__(self) -> str:
        return f"Http('{self._url.scheme}://{self._url.netloc.decode()}')"  # so may the path

    def _masked(self, text: str) -> str:
        query = [value for _, value in parse_qsl(self._url.query.decode())]
        return without_secrets(text, [*self._secrets, *query], SHORTEST_SECRET)

    async def _ask_headers(self, timeout: float) -> dict[str, str]:
        """For the caller's loop, not the connection's: an async function may be bound to it."""
        try:
            async with asyncio.timeout(timeout):
                headers = checked_headers(await fresh(self._headers))
        except Exception as error:  # its text is not for the model
            log.error("could not get the headers for %r", self, exc_info=error)
            why = error if isinstance(error, UsageError) else type(error).__name__
            raise MCPConnectionError(f"could not get the headers for {self!r}: {why}") from error
        tokens = [value.rpartition(" ")[2] for value in headers.values()]
        self._secrets.extend({*headers.values(), *tokens})
        self._latest = headers
        return headers

    def _add_headers(self, request: httpx2.Request) -> httpx2.Request:
        for name, value in call_headers.get(self._latest).items():
            if name not in ("accept", "content-type"):  # these are the protocol's
                request.headers[name] = value
        return request

    @asynccontextmanager
    async def _open(self, _lost: Callable[[str], None]) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                auth=self._add_headers,
                timeout=HTTP_TIMEOUT,
                event_hooks={"response": [_check_status, _limit_size]},
            ) as client,
            streamable_http_client(
                str(self._url),
                http_client=client,
                max_sse_event_size=MAX_REPLY_BYTES,
                keep_open_on_network_error=True,  # one broken call must not end the others
            ) as streams,
        ):
            yield streams


def _shorten_logged_url(record: logging.LogRecord) -> bool:
    """The HTTP library logs each request's URL, and a server's key may be in its path or query."""
    if record.threadName == THREAD_NAME and isinstance(record.args, tuple):
        record.args = tuple(
            each.copy_with(raw_path=b"/") if isinstance(each, httpx2.URL) else each
            for each in record.args
        )
    return True


logging.getLogger("httpx2").addFilter(_shorten_logged_url)


async def _check_status(response: httpx2.Response) -> None:
    """The library's own error gives no status, and so does not tell whether a call may have run."""
    request, status = response.request, response.status_code
    if request.method != "POST":
        return
    if status in (401, 403):
        raise Refused(f"HTTP {status}, so check the headers")
    # The protocol says 404 for a session that is gone. The reference server says 400.
    if status in (400, 404) and MCP_SESSION_ID in request.headers:
        raise Refused(f"HTTP {status}, so the session has ended. The next call opens another")
    if status >= 500 and json.loads(await request.aread()).get("method") == "tools/call":
        raise httpx2.RequestError(f"HTTP {status}")


async def _limit_size(response: httpx2.Response) -> None:
    """The library limits each event of a stream, and reads any other body whole."""
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        response.stream = _Limited(response)
        response.headers.pop("content-encoding", None)


class _Limited(httpx2.AsyncByteStream):
    """A response's body, decompressed, so that the limit is on what is kept."""

    def __init__(self, of: httpx2.Response) -> None:
        self._source = httpx2.Response(200, headers=of.headers, stream=of.stream)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        async for chunk in self._source.aiter_bytes():
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise httpx2.RequestError(TOO_LARGE)
            yield chunk

    async def aclose(self) -> None:
        await self._source.aclose()
