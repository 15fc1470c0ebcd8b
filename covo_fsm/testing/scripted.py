"""A model that says what it is told to."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from typing import Any

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.json import dumps
from covo_fsm.errors import UsageError
from covo_fsm.messages import AssistantMessage, ToolCall, Usage
from covo_fsm.model import Delta, Finish, ModelRequest, ReplyItem

Piece = str | ToolCall | AssistantMessage | ReplyItem | BaseException | float
ScriptedReply = Piece | Iterable[Piece]
Responder = Callable[[ModelRequest], Any]

_PLAIN, _STOP = (str, list, ToolCall), Finish()
WORDS = re.compile(r"\s*\S+|\s+")


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A tool call for a script. The engine gives it an id."""
    return ToolCall("", name, arguments)


class ScriptedProvider:
    """Gives one reply for each request: the next in its `script`, or what that function returns.

    A reply is a piece or a list of pieces. Text streams word by word, a `ToolCall` is called, an
    exception is raised, a number is a pause in seconds, and a `Delta`, `Usage` or `Finish` is
    passed on. A list may also hold functions of the request. `requests` has all that were made.
    """

    name = "scripted"
    numbers_calls = True

    def __init__(self, script: Iterable[ScriptedReply | Responder] | Responder) -> None:
        self.requests: list[ModelRequest] = []
        self._script = (
            script if callable(script) else iter([script] if isinstance(script, str) else script)
        )

    def accept_search(self, search: object, functions: object) -> None:
        """Take any `search`, beside any `functions`. For sources, script a reply's `citations`."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """Note the `request`, and play the next reply."""
        self.requests.append(request)
        reply: Any = self._script if callable(self._script) else next(self._script, None)
        if callable(reply) and not isinstance(reply := reply(request), _PLAIN):
            reply = await awaited(reply)
        if reply is None:
            raise UsageError(f"the script has no reply for request {len(self.requests)}")
        calls, finish = 0, _STOP
        for piece in _pieces(reply):
            if isinstance(piece, str):
                for word in WORDS.findall(piece):
                    yield Delta("text", word)
            elif isinstance(piece, ToolCall):
                text = "{" if piece.malformed else dumps(piece.arguments).decode()
                yield Delta("tool_call", text, calls, piece.id, piece.name)
                calls += 1
            elif isinstance(piece, Finish):
                finish = piece
            elif isinstance(piece, Delta | Usage):
                yield piece
            elif isinstance(piece, BaseException):
                raise piece
            elif isinstance(piece, int | float):
                await asyncio.sleep(piece)
            else:
                raise UsageError(f"a script cannot hold {piece!r:.60}")
        yield finish


def _pieces(reply: Any) -> Iterator[Any]:
    for piece in reply if isinstance(reply, (list, tuple, Iterator)) else (reply,):
        if isinstance(piece, AssistantMessage):
            if piece.thinking:
                yield Delta("thinking", piece.thinking)
            yield from (piece.text, *piece.tool_calls)
            yield Finish(native=piece.native, citations=piece.citations)
        else:
            yield piece
