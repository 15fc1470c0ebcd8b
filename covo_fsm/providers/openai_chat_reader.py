"""Chat Completions replies, as the many servers that speak the protocol really give them."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from covo_fsm.messages import Usage
from covo_fsm.model import Delta, Finish, FinishReason, ReplyItem
from covo_fsm.providers.calls import Call
from covo_fsm.providers.failures import Failed
from covo_fsm.providers.layout import Block, call_mark
from covo_fsm.providers.reader import NO_CALL, Count, Reader, arguments_text, decoder

FINISH_REASONS: dict[str, FinishReason] = {
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "content_filter": "filter",
    "sensitive": "filter",
    "refusal": "refusal",
}
CALL_ENDINGS = ("tool_call", "function_call", "tool_use")  # or with more, such as "malformed_"
# Endings that mean the server gave up.
FAILURES = {"error", "abort", "network_error", "insufficient_system_resource"}
JOINED = ("text", "summary", "signature")  # the fields of a reasoning detail that come in pieces
LONGEST_NAME = 1000

_Tokens = Count | None


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None
    input: str | None = None


class _Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    custom: _Function | None = None
    extra_content: dict[str, Any] | None = None


class _Piece(Struct, gc=False):
    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: dict[str, Any] | None = None
    annotations: Any = None
    executed_tools: Any = None  # Groq's searches


class _Choice(Struct, gc=False):
    index: int | None = 0
    delta: _Piece | None = None
    message: _Piece | None = None
    finish_reason: str | None = None
    error: Any = None


class _Details(Struct, gc=False):
    cached_tokens: _Tokens = None
    cache_write_tokens: _Tokens = None
    reasoning_tokens: _Tokens = None


class _Usage(Struct, gc=False):
    prompt_tokens: _Tokens = None
    completion_tokens: _Tokens = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Groq(Struct, gc=False):
    usage: _Usage | None = None


class _Chunk(Struct, gc=False):
    id: Any = None
    model: Any = None
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    citations: Any = None  # bare URLs, from Perplexity, xAI and their gateways
    search_results: Any = None  # the same, with titles
    error: Any = None


_parse = decoder(_Chunk)


class ChatReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._finish_reason = ""
        self._refusal: list[str] = []
        self._usage: _Usage | None = None
        self._latest: dict[int | None, Call] = {}  # the call last seen at each of their indexes
        self._by_id: dict[tuple[int | None, str], Call] = {}
        self._extra_content: dict[Call, Block] = {}
        self._echo: dict[str, Any] = {}  # what goes back with the message
        self._details: list[dict[str, Any]] = []

    def event(self, data: bytes) -> Sequence[ReplyItem] | None:
        if data == b"[DONE]":
            self.done = True
            return ()
        items = self._read(_parse(data), streamed=True)
        return items if items or self.calls.is_holding else None

    def whole(self, body: bytes) -> Sequence[ReplyItem]:
        chunk = _parse(body)
        if not chunk.error and not chunk.choices:
            raise ValueError("it has no choices")
        self.done = True
        return self._read(chunk, streamed=False)

    def _read(self, chunk: _Chunk, streamed: bool) -> list[ReplyItem]:
        if chunk.error:
            raise Failed(chunk.error)
        if not (self.response_id and self.model):
            self.identify(chunk.id, chunk.model)
        if chunk.citations or chunk.search_results:
            self.cite(chunk.citations)
            self.cite(chunk.search_results)
        items: list[ReplyItem] = []
        for choice in chunk.choices or ():
            if choice.index:  # with n > 1, the first alone is the reply
                continue
            if choice.error or choice.finish_reason in FAILURES:
                raise Failed(choice.error or f"the reply ended with {choice.finish_reason}")
            if piece := choice.delta or choice.message:
                self._read_piece(piece, items, streamed)
            # A later "stop" must not hide that the reply was cut.
            if choice.finish_reason and self._finish_reason not in FINISH_REASONS:
                self._finish_reason = choice.finish_reason
        usage = chunk.usage or (chunk.x_groq and chunk.x_groq.usage)
        if usage and usage != self._usage:
            self._usage = usage
            items.append(_usage(usage))
        return items

    def _read_piece(self, piece: _Piece, items: list[ReplyItem], streamed: bool) -> None:
        if piece.reasoning_content is not None or piece.reasoning or piece.reasoning_details:
            self._read_reasoning(piece, items, streamed)
        if content := piece.content:
            if isinstance(content, str):
                items.append(Delta("text", content))
            else:
                items += _content_parts(content)
        if piece.annotations or piece.executed_tools:
            self.cite(piece.annotations)
            self.cite(piece.executed_tools)
        if piece.refusal:
            self._refusal.append(piece.refusal)
        if piece.extra_content:
            self._echo["extra_content"] = piece.extra_content
        for call in piece.tool_calls or ():
            items += self._read_call(call, streamed)

    def _read_reasoning(self, piece: _Piece, items: list[ReplyItem], streamed: bool) -> None:
        # OpenRouter sends the same text twice: under `reasoning`, and in the details.
        text = piece.reasoning_content or piece.reasoning
        if text or piece.reasoning_content is not None:
            field = "reasoning" if text and not piece.reasoning_content else "reasoning_content"
            if text or "field" not in self._echo:
                self._echo["field"] = field
        details = piece.reasoning_details or ()
        text = text or "".join(d.get("text") or d.get("summary") or "" for d in details)
        if text:
            items.append(Delta("thinking", text))
        for detail in details:
            if not (streamed and self._details and _continues(self._details[-1], detail)):
                self._details.append({})
            last = self._details[-1]
            for key, value in detail.items():
                if key not in JOINED:
                    if last.get(key) is None:
                        last[key] = value
                elif isinstance(value, str | None):
                    last.setdefault(key, []).extend(filter(None, [value]))
                else:
                    raise ValueError(f"the {key} of a reasoning detail is not text")

    def _read_call(self, piece: _Call, streamed: bool) -> Sequence[Delta]:
        function = piece.function or piece.custom or _Function()
        name, id = function.name or "", piece.id or ""
        text = arguments_text(function.input if function.arguments is None else function.arguments)
        latest = self._latest.get(piece.index) if streamed else None
        if latest and not (name or id or piece.extra_content):  # as nearly every piece
            return self.calls.add(latest, text) if text else ()
        if latest and not id and piece.index is not None:
            id = latest.id
        call = latest and self._continued(latest, (piece.index, id), name, text)
        has_news = call is None or bool(text)
        call = call or self.calls.begin(id, name)
        self._latest[piece.index] = self._by_id[piece.index, id] = call
        if name and name != call.name:  # some servers repeat the name, and some send it in parts
            call.name += name
            has_news = True
        if len(call.name) > LONGEST_NAME:
            raise ValueError(f"a tool's name is over the limit of {LONGEST_NAME} characters")
        if piece.extra_content:
            self._extra_content[call] = piece.extra_content
        return self.calls.add(call, text) if has_news else ()

    def _continued(
        self, latest: Call, place: tuple[int | None, str], name: str, text: str
    ) -> Call | None:
        """The call that a piece belongs to, if it begins none. Indexes and ids may both repeat."""
        id = place[1]
        if id and latest.id not in ("", id):
            return self._by_id.get(place, None if name else latest)
        if not name or not latest.name:
            return latest
        if name == latest.name and (text.lstrip()[:1] != "{" if text else id):
            return latest  # the name is only repeated
        if latest.had_placeholder and not latest.pieces:  # they were all, unless the id says no
            return latest if id and name == latest.name else None
        return None if latest.is_whole() else latest

    def finish(self) -> Finish | None:
        if not self.done and not self._finish_reason:
            return None
        if self._refusal:
            return Finish("refusal", "".join(self._refusal))
        details = [
            {key: "".join(value) if key in JOINED else value for key, value in detail.items()}
            for detail in self._details
        ]
        if signed := [d for d in details if "text" not in d or d.get("signature")]:
            self._echo["reasoning_details"] = signed
        marks = [call_mark(self._extra_content.get(call, {})) for call in self.calls.all]
        marks = self.calls.drop_repeats(marks)
        if extras := {str(n): mark["block"] for n, mark in enumerate(marks) if mark["block"]}:
            self._echo["calls"] = extras
        if self.think_tags.taken:
            self._echo["think_tags"] = True
        native, reason = self.kept(self._echo) if self._echo else None, self._finish_reason
        if not marks and any(word in reason.lower() for word in CALL_ENDINGS):
            return Finish("malformed", NO_CALL, native)
        return Finish(FINISH_REASONS.get(reason, "stop"), reason, native)


def _continues(last: dict[str, Any], detail: dict[str, Any]) -> bool:
    """Whether a streamed detail is more of the last. Encrypted data, or a signature, ends one."""
    ended = "data" in last or (last.get("signature") and detail.get("text"))
    return not ended and all(last.get(key) == detail.get(key) for key in ("index", "type"))


def _content_parts(parts: list[dict[str, Any]]) -> list[Delta]:
    """Mistral's `content` may be a list."""
    deltas = []
    for part in parts:
        if part.get("type") == "thinking":
            deltas += [Delta("thinking", inner.get("text") or "") for inner in part["thinking"]]
        elif part.get("type") == "text":
            deltas.append(Delta("text", part["text"]))
    if not all(isinstance(delta.text, str) for delta in deltas):
        raise ValueError("a content part has no text")
    return [delta for delta in deltas if delta.text]


def _usage(usage: _Usage) -> Usage:
    prompt = usage.prompt_tokens_details or _Details()
    return Usage(
        usage.prompt_tokens or 0,
        usage.completion_tokens or 0,
        prompt.cached_tokens or 0,
        prompt.cache_write_tokens or 0,
        (usage.completion_tokens_details or _Details()).reasoning_tokens or 0,
    )
