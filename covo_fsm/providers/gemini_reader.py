"""Google's Gemini protocol: the replies."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from covo_fsm.messages import Usage
from covo_fsm.model import Delta, Finish, ReplyItem
from covo_fsm.providers.failures import Failed, error_in
from covo_fsm.providers.layout import Block, Layout, call_mark, kept_whole, text_mark, without
from covo_fsm.providers.reader import BREAK, Count, Reader, arguments_text, decoder, text_of

SIGNATURE = "thoughtSignature"
CUT_BY_LIMIT = ("MAX_TOKENS", "CONTINUATION")
MALFORMED = ("MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL")


class _Content(Struct, gc=False):
    parts: list[Block] | None = None


class _Candidate(Struct, gc=False, rename="camel"):
    index: int = 0
    content: _Content | None = None
    finish_reason: str | None = None
    grounding_metadata: Block | None = None
    citation_metadata: Block | None = None


class _Usage(Struct, gc=False, rename="camel"):
    prompt_token_count: Count = 0
    tool_use_prompt_token_count: Count = 0
    candidates_token_count: Count = 0
    thoughts_token_count: Count = 0
    cached_content_token_count: Count = 0


class _Chunk(Struct, gc=False, rename="camel"):
    candidates: list[_Candidate] | None = None
    usage_metadata: _Usage | None = None
    response_id: Any = None
    model_version: Any = None
    prompt_feedback: dict[str, Any] | None = None
    error: Any = None


_parse = decoder(_Chunk)


class GeminiReader(Reader):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._layout: Layout = []
        self._thought: list[str] = []  # the pieces of one that is not yet in the layout
        self._has_text = self._needs_break = False
        self._finish_reason = ""
        self._first_event = self._last_event = b""
        self._blocked = ""
        self._usage: _Usage | None = None
        self._searches = 0

    def event(self, data: bytes) -> Sequence[ReplyItem] | None:
        chunk = _parse(data)
        # A finish reason may be on every chunk, so only a repeat or another reply is left out.
        if self._finish_reason and (
            data in (self._first_event, self._last_event)
            or (self.response_id and chunk.response_id not in (None, self.response_id))
        ):
            self.done = True
            return None
        self._first_event, self._last_event = self._first_event or data, data
        entries = len(self._layout)
        items = self._read(chunk)
        return items if items or len(self._layout) > entries else None

    def whole(self, body: bytes) -> Sequence[ReplyItem]:
        if (
            body.startswith(b"[")
            and isinstance(error := error_in(body), dict)
            and "message" in error
        ):
            raise Failed(error)
        chunk = _parse(body)
        if not (chunk.candidates or chunk.prompt_feedback or chunk.error):
            raise ValueError("it has no candidates")
        return self._read(chunk)

    def _read(self, chunk: _Chunk) -> list[ReplyItem]:
        if chunk.error:
            raise Failed(chunk.error)
        if not (self.response_id and self.model):
            self.identify(chunk.response_id, chunk.model_version)
        items: list[ReplyItem] = []
        searches = self._searches
        for candidate in chunk.candidates or ():
            if candidate.index == 0:
                for part in (candidate.content and candidate.content.parts) or ():
                    items += self._read_part(part)
                if grounding := candidate.grounding_metadata:
                    self.cite(grounding.get("groundingChunks"))
                    queries = set(map(text_of, grounding.get("webSearchQueries") or ()))
                    searches = len(queries - {""}) or searches
                if quoted := candidate.citation_metadata:  # Vertex has the second name
                    self.cite(quoted.get("citationSources") or quoted.get("citations"))
                if candidate.finish_reason and self._finish_reason in ("", "STOP"):
                    self._finish_reason = candidate.finish_reason
        if chunk.prompt_feedback:
            self._blocked = text_of(chunk.prompt_feedback.get("blockReason")) or self._blocked
        usage = chunk.usage_metadata or self._usage
        if usage and (usage, searches) != (self._usage, self._searches):
            self._usage, self._searches, thoughts = usage, searches, usage.thoughts_token_count
            if self.model.startswith("gemini-2"):  # it charges for the request, not for each query
                searches = min(searches, 1)
            given = usage.prompt_token_count + usage.tool_use_prompt_token_count
            made = usage.candidates_token_count + thoughts
            cached = usage.cached_content_token_count
            items.append(Usage(given, made, cached, 0, thoughts, searches))
        return items

    def _read_part(self, part: Block) -> Sequence[Delta]:
        text = text_of(part.get("text"))
        if part.get("thought") and SIGNATURE not in part and "text" in part:
            self._thought.append(text)
            return (Delta("thinking", text),) if text else ()
        if self._thought:
            self._close_thought()
        if (function := part.get("functionCall")) is not None:
            self._layout.append(call_mark(without(part, "functionCall")))
            self._needs_break = self._has_text
            call = self.calls.begin(text_of(function.get("id")), text_of(function["name"]))
            return self.calls.add(call, arguments_text(function.get("args")))
        if part.get("thought") or "text" not in part:
            self._layout.append(kept_whole(part))
            if without(part, "text", "thought", SIGNATURE):  # such as code that the server ran
                self._needs_break = self._has_text
            return (Delta("thinking", text),) if text else ()
        return self._read_text(text, part)

    def _read_text(self, text: str, part: Block) -> Sequence[Delta]:
        """Pieces of text join up, except that a signature must go back on the part it came on."""
        layout, lead = self._layout, ""
        if text and self._needs_break:
            layout.append(text_mark(len(BREAK), {}))
            lead, self._needs_break = BREAK, False
        if len(part) == 1 and layout and "text" in layout[-1] and not layout[-1]["block"]:
            layout[-1]["text"] += len(text)
        elif text or len(part) > 1:
            layout.append(text_mark(len(text), without(part, "text")))
        if not text:
            return ()
        self._has_text = True
        return (Delta("text", lead + text),)

    def _close_thought(self) -> None:
        self._layout.append(kept_whole({"text": "".join(self._thought), "thought": True}))
        self._thought = []

    def finish(self) -> Finish | None:
        reason = self._finish_reason
        if self._blocked:
            return Finish("refusal", f"the prompt was blocked: {self._blocked}")
        if not reason:
            return None
        if reason != "STOP" and reason not in MALFORMED:
            return Finish("length" if reason in CUT_BY_LIMIT else "filter", reason)
        if self._thought:
            self._close_thought()
        native = self.native(self._layout)
        # The call of an undeclared tool is there, and the model can be told which tools exist.
        if reason == "STOP" or (reason == "UNEXPECTED_TOOL_CALL" and self.calls.all):
            return Finish(native=native)
        return Finish("malformed", f"it, or a call in it, could not be read ({reason})", native)
