"""A provider's pieces, joined into one reply by the same rules for every provider."""

import os
import re
from collections.abc import Sequence, Set

from attrs import evolve

from covo_fsm._support.json import well_formed
from covo_fsm.errors import CutReply, EmptyReply, ProviderError, Refusal, TransportError
from covo_fsm.machine.events import MessageUpdate
from covo_fsm.messages import NO_USAGE, AssistantMessage, Usage
from covo_fsm.model import Delta, Finish, ModelRequest, ToolSpec
from covo_fsm.sessions.shortening import estimate_tokens
from covo_fsm.tools.reading import read_call

MAX_CHARACTERS = 32 * 2**20
MAX_PIECES = 2_000_000
LONG_CHARACTERS = 32 * 1024
MAX_CALLS = 10_000
# How open models begin a call, which a server with the wrong parser leaves in the text.
CALL_MARKUP = re.compile(
    r"<(\w+:)?(tool_calls?|tool_use|function_calls?)>|<function=|<invoke name="
    r"|\[TOOL_(CALLS|REQUEST)]|<[|\uff5c](python_tag|tool.call|DSML)"
)
MARKUP_BEGINS_LINE = re.compile(rf"^[ \t]*({CALL_MARKUP.pattern})", re.MULTILINE)
MARKUP_IN_LINE = re.compile(rf"({CALL_MARKUP.pattern})(?! +\w)")  # with no prose right after it
NAME_IN_MARKUP = re.compile(r'["=>.\]]([\w-]+)(?=["<>({\[:\n])')
NAME_IN_CODE = re.compile(r"(?<![\w-])([\w-]+)\(")
QUOTED = re.compile(r"```.*?(```|\Z)|``?[^`\n]+``?", re.DOTALL)
BARE_CALL = re.compile(
    r'(?:```\w*)?[\s\[]*\{\s*(?:"type":\s*"function",\s*)?'
    r'"name":\s*"([^"]+)",\s*"(?:arguments|parameters)":\s*\{'
)
CALL_AS_TEXT = "it writes a tool call as text, so no tool ran. Make a real call, or just answer"


class _Call:
    __slots__ = ("id", "name", "pieces")

    def __init__(self, id: str) -> None:
        self.id = id
        self.name = ""
        self.pieces: list[str] = []


class Reply:
    """One attempt's reply, so far. Call ids are made unique against `taken`, as they arrive.

    `offered` are the request's tools. `typed` says that it asked for JSON as the answer. A new id
    is random, unless `numbered`. A session can be deleted and begun again under its old name, and
    a late approval must then fit none of its calls.
    """

    def __init__(
        self,
        taken: Set[str],
        offered: Sequence[ToolSpec] = (),
        typed: bool = False,
        numbered: bool = False,
    ) -> None:
        self._numbered = numbered
        self._offered = offered
        self._typed = typed
        self.usage = NO_USAGE
        self.finish: Finish | None = None
        self._taken = taken
        self._texts: dict[str, list[str]] = {"text": [], "thinking": []}
        self._calls: dict[int, _Call] = {}
        self._ids: set[str] = set()
        self._size = self._pieces = 0

    def add(self, delta: Delta) -> MessageUpdate:
        """Take a piece, and return the event that tells of it."""
        kind, text = delta.kind, delta.text
        self._size += len(text)
        self._pieces += 1
        if self._size > MAX_CHARACTERS or self._pieces > MAX_PIECES:
            raise ProviderError(
                f"the reply is over the limit of {MAX_CHARACTERS} characters or {MAX_PIECES} pieces"
            )
        if kind != "tool_call":
            self._texts[kind].append(text)
            return MessageUpdate(kind, text)
        call = self._calls.get(delta.index)
        if call is None:
            if len(self._calls) == MAX_CALLS:
                raise ProviderError(f"the reply is over the limit of {MAX_CALLS} tool calls")
            call = self._calls[delta.index] = _Call(self._unique(delta.call_id))
        if delta.name:
            call.name = delta.name
        call.pieces.append(text)
        return MessageUpdate(kind, text, call.id, call.name)

    def _unique(self, id: str) -> str:
        number = len(self._taken) + len(self._ids)
        while not id or id in self._taken or id in self._ids:
            number += 1
            # Nine letters and digits, which is all that Mistral takes.
            id = f"call{number:05}" if self._numbered else os.urandom(5).hex()[:9]
        self._ids.add(id)
        return id

    @property
    def has_long_calls(self) -> bool:
        """Whether `message` takes long."""
        return bool(self._calls) and self._size > LONG_CHARACTERS

    def estimated_usage(self, request: ModelRequest) -> Usage | None:
        """Most providers count at the end, and charge also for a reply that is cut before that."""
        if self.finish or not self._size:
            return None
        given = self.usage.input_tokens or (
            len(request.system_prompt) // 4 + sum(map(estimate_tokens, request.messages))
        )
        made = max(self.usage.output_tokens, self._size // 4)
        return evolve(self.usage, input_tokens=given, output_tokens=made)

    def message(self) -> AssistantMessage:
        """The reply as far as it has arrived."""
        return AssistantMessage(
            "".join(self._texts["text"]),
            "".join(self._texts["thinking"]),
            [
                read_call(c.id, c.name, "".join(c.pieces), self._offered)
                for c in self._calls.values()
            ],
            self.finish.native if self.finish else None,
            self.finish is not None and self.finish.reason == "pause",
            self.finish.citations if self.finish else (),
        )

    def require_whole(self, message: AssistantMessage) -> None:
        """Raise if the reply failed. If the model can correct it, `finish` becomes `malformed`."""
        if self.finish is None:
            raise TransportError("the stream ended before the reply did", retryable=True)
        reason, detail = self.finish.reason, well_formed(self.finish.detail)
        if reason == "length":
            raise CutReply("the reply was cut by the token limit", hint="raise max_tokens")
        if reason == "filter":
            cut = CutReply(f"the provider cut the reply: {detail or 'content filter'}")
            cut.is_filtered = True
            raise cut
        if reason == "refusal":
            raise Refusal(detail or "the model refused to answer")
        if reason != "stop" or message.tool_calls:
            return
        if not (text := message.text.strip()):
            only = ", only thinking" if message.thinking else ""
            raise EmptyReply(f"the reply has no text and no tool call{only}")
        if self._offered and self._is_call(text):
            self.finish = evolve(self.finish, reason="malformed", detail=CALL_AS_TEXT)

    def _is_call(self, text: str) -> bool:
        """Whether text is a call, or ends in one. One that it quotes or explains does not count."""
        if not text.endswith((">", "]", "}", "```")):
            return False
        unquoted = QUOTED.sub("`", text)
        if MARKUP_BEGINS_LINE.search(unquoted):
            return True
        if self._typed:  # its JSON may look like a call, and anything else is corrected anyway
            return False
        names = set()
        if markup := MARKUP_IN_LINE.search(unquoted):
            names.update(NAME_IN_MARKUP.findall(unquoted, markup.start()))
        if bare := BARE_CALL.match(text):
            names.add(bare[1])
        _, fence, last_block = text.removesuffix("```").rpartition("```")
        if fence and last_block.startswith("tool_code"):  # Gemini's
            names.update(NAME_IN_CODE.findall(last_block))
        return any(tool.name in names for tool in self._offered)
