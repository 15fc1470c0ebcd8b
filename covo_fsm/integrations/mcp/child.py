"""A child process as a transport for the library's client.

The library's own has no limit on a line, and waits for ever on a reply that it cannot parse, or on
a dead server whose own child still holds the pipe.
"""

import json
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream
from mcp import types
from mcp.os.posix.utilities import terminate_posix_process_tree
from mcp.os.win32 import utilities as windows
from mcp.shared.message import SessionMessage

from covo_fsm._support.log import log

MAX_REPLY_BYTES = 32 * 2**20
TOO_LARGE = f"a reply is over the limit of {MAX_REPLY_BYTES} bytes"
EXIT_GRACE = 2.0  # seconds in which a child may exit by itself, once its input is closed
POLL = 0.1
CLOSED = (anyio.BrokenResourceError, anyio.ClosedResourceError, anyio.IncompleteRead, OSError)


@asynccontextmanager
async def child_streams(
    command: list[str], env: dict[str, str], cwd: str | None, lost: Callable[[str], None]
) -> AsyncIterator[Any]:
    """Messages from and to a new child. `lost` is told why no more will come."""
    to_client, incoming = anyio.create_memory_object_stream[SessionMessage]()
    outgoing, from_client = anyio.create_memory_object_stream[SessionMessage]()

    def hang_up(why: str) -> None:
        lost(why)
        to_client.close()

    async def read() -> None:
        lines = BufferedByteReceiveStream(child.stdout)
        try:
            while True:
                if message := _parse(await lines.receive_until(b"\n", MAX_REPLY_BYTES)):
                    await to_client.send(SessionMessage(message))
        except anyio.DelimiterNotFound:
            hang_up(TOO_LARGE)
        except RecursionError:
            hang_up("a reply is nested too deep")
        except CLOSED:
            hang_up("Connection closed")
        with suppress(*CLOSED):  # a child that is stuck on a full pipe could not exit
            async for _ in child.stdout:
                pass

    async def write() -> None:
        try:
            async for each in from_client:
                line = each.message.model_dump_json(by_alias=True, exclude_unset=True)
                await child.stdin.send(f"{line}\n".encode())
            await child.stdin.aclose()
        except CLOSED:
            hang_up("Connection closed")

    async def watch() -> None:
        await _exit_of(child, POLL)
        await _end_group(child)  # which closes the pipe, after what is in it
        await anyio.sleep(EXIT_GRACE)  # unless a process outside the group holds it
        hang_up("Connection closed")

    with to_client, incoming, outgoing, from_client:
        child = await _start(command, env, cwd)
        pipes = anyio.CancelScope(shield=True)  # they work on while the child is seen out

        async def serve() -> None:
            with pipes:
                async with anyio.create_task_group() as group:
                    for job in (read, write, watch):
                        group.start_soon(job)

        async with anyio.create_task_group() as group:
            group.start_soon(serve)
            try:
                yield incoming, outgoing
            finally:
                with anyio.CancelScope(shield=True):
                    incoming.close()
                    outgoing.close()
                    with anyio.move_on_after(EXIT_GRACE):
                        await _exit_of(child, POLL / 10)
                    await _end_group(child)
                    pipes.cancel()
                    with anyio.move_on_after(EXIT_GRACE, shield=True):
                        await child.aclose()


def _parse(line: bytes) -> types.JSONRPCMessage | None:
    """A reply that is not valid becomes an error, since a call waits for it."""
    data = None
    try:
        data = json.loads(line.decode(errors="replace"))
        return types.jsonrpc_message_adapter.validate_python(data, by_name=False)
    except ValueError:
        if isinstance(data, dict) and "jsonrpc" in data and "method" not in data:
            error = types.ErrorData(code=types.PARSE_ERROR, message="its reply is not valid")
            with suppress(ValueError):
                return types.JSONRPCError(jsonrpc="2.0", id=data.get("id"), error=error)
    log.debug("an MCP server wrote a line that is no message")
    return None


async def _exit_of(child: Any, interval: float) -> None:
    while child.returncode is None:  # `wait` would also wait for the pipes
        await anyio.sleep(interval)


async def _start(command: list[str], env: dict[str, str], cwd: str | None) -> Any:
    if sys.platform == "win32":
        program = windows.get_windows_executable_command(command[0])
        return await windows.create_windows_process(program, command[1:], env, None, cwd)
    return await anyio.open_process(command, env=env, cwd=cwd, stderr=None, start_new_session=True)


async def _end_group(child: Any) -> None:
    if sys.platform == "win32":
        await windows.terminate_windows_process_tree(child)
    else:
        await terminate_posix_process_tree(child, EXIT_GRACE)
