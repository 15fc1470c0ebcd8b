"""The kit's model. It plays a step's words, has a context window, and refuses some content."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from covo_fsm._support.json import dumps
from covo_fsm.errors import ContextOverflow, ProviderError, UsageError
from covo_fsm.hooks.contexts import current_run
from covo_fsm.messages import Image, ToolCall, ToolResult, Usage
from covo_fsm.model import Delta, Finish, ModelRequest, ReplyItem, ToolSpec
from covo_fsm.testing.faults import PLAYING
from covo_fsm.testing.samples import TEXTS, VARIANTS, made_up_arguments
from covo_fsm.testing.scenario import (
    BAD_CALL_WORDS,
    CALL_WORDS,
    ENDING_WORDS,
    RARE_CALL_WORDS,
    Word,
    words_of,
)
from covo_fsm.testing.scripted import ScriptedProvider
from covo_fsm.testing.seen import BROKEN, Seen, Sent, SessionLog
from covo_fsm.tools.examples import example

KIT_TOOLS = {f"kit_{word}" for word in (*CALL_WORDS, *RARE_CALL_WORDS, "returns", "any", "extra")}
SAME = "same"  # the note of a call that is alike in all sessions
SESSIONLESS = "Hello, with no session"
MOST_CALLS = {"one": 1, "own": 20}  # of the user's tools, for each of these words
USAGE = Usage(10, 5)  # of each request
DOLLARS = 2**-30  # for each token of input; sums of it are exact

# Only the kit's own bulk fills the window, so that a user's long texts are never too long.
BULK, WINDOW = "kit-bulk ", 500
HUGE = BULK * 3 * WINDOW
REFUSED = "kit-refused"
BAD_IMAGE = Image(b"kit-corrupt", "image/png")


class Unplayable(UsageError):
    """The kit needs more from its user. No component is to blame."""


class Model:
    """Answers each run from the step that is playing in its session."""

    name = "scripted"
    numbers_calls = True

    def __init__(self, arguments: Mapping[str, Mapping[str, Any]]) -> None:
        self.has_sent_odd_arguments = False
        self._arguments = arguments

    def accept_search(self, *_: object) -> None:
        """Take any `WebSearch`, and never search."""

    def price(self, usage: Usage) -> float:
        """In dollars."""
        return DOLLARS * usage.input_tokens

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        context = current_run()
        playing = PLAYING.get(context.session_id if context else None)
        if playing is None or request.purpose:  # a hook asks the run's model something of its own
            _require_acceptable(request)
            calls = request.tools and request.messages[-1].text == SESSIONLESS
            reply = ToolCall("", "kit_any") if calls else _answer(request, "An aside.")
            async for item in ScriptedProvider([reply]).stream(request):
                yield item
            return
        seen = playing.seen
        seen.sent.append(Sent(request, len(seen.events), playing.context.turn))
        seen.open_replies += 1
        try:
            if not playing.replies or "unmetered" not in words_of(playing.replies[0]):
                seen.metered += 1
                yield USAGE
            _require_acceptable(request)
            words = words_of(playing.replies.pop(0) if playing.replies else "text")
            script = ScriptedProvider([[0.0, *self._reply(words, request, seen)]])
            async with aclosing(script.stream(request)) as items:
                async for item in items:
                    if not isinstance(item, Finish):
                        yield item
            playing.reach("model")
            await playing.linger()
            if "silence" not in words:
                yield _finish(words)
        finally:
            seen.open_replies -= 1

    def _reply(self, words: list[Word], request: ModelRequest, seen: Seen) -> list[Any]:
        is_broken = any(word in ENDING_WORDS for word in words)
        pieces: list[Any] = [BROKEN] if is_broken else []
        for word in words:
            if isinstance(word, ToolCall):
                pieces.append(word)
            elif word not in (*ENDING_WORDS, "unmetered"):
                pieces += self._pieces(word, request, seen, is_broken)
        return [] if "empty" in words else pieces

    def _pieces(self, word: str, request: ModelRequest, seen: Seen, is_broken: bool) -> list[Any]:
        name, _, variant = word.partition(":")
        session, tools = seen.session, seen.tools
        if name in tools and variant == "usual":  # also if its name is one of the words
            return [self._own_call(tools[name].spec, variant, session)]
        match name, variant:
            case "text" | "refused" | "oversize", "":
                return [_answer(request, f"About {session.marker}"), 0.0]
            case "text", _ if variant in TEXTS:
                return [Delta("text", _answer(request, TEXTS[variant]))]
            case "echo", "":
                return [Delta("text", _answer(request, seen.step.prompt))]
            case "thinking", "":
                return [Delta("thinking", f"Thinking of {session.marker}")]
            case "returns", _:
                return [ToolCall("", "kit_returns", {"sample": variant})]
            case "any", _:
                return [self._own_call(tools["kit_any"].spec, variant, session)]
            case "one" | "own" | "all", _:
                specs = [spec for spec in request.tools if spec.name not in KIT_TOOLS]
                specs.sort(key=lambda spec: spec.name not in self._arguments)
                specs = specs[: MOST_CALLS.get(name)]
                calls = [self._own_call(spec, variant, session) for spec in specs]
                return calls or [_call("tool", session, is_broken)]
            case _, "same" if name in CALL_WORDS:
                return [ToolCall("", f"kit_{name}", {"note": SAME})]
            case _, "" if name in CALL_WORDS + RARE_CALL_WORDS + BAD_CALL_WORDS:
                return [_call(name, session, is_broken)]
            case _ if name in tools and variant in VARIANTS:
                return [self._own_call(tools[name].spec, variant, session)]
        raise Unplayable(f"{word!r} is no word of a reply, and no tool of the agent's")

    def _own_call(self, spec: ToolSpec, variant: str, session: SessionLog) -> ToolCall:
        given = self._arguments.get(spec.name)
        self.has_sent_odd_arguments |= variant not in ("", "usual")
        return ToolCall("", spec.name, made_up_arguments(spec, variant, session.marker, given))


def _answer(request: ModelRequest, text: str) -> str:
    return dumps(example(request.output.schema, text)).decode() if request.output else text


def _call(word: str, session: SessionLog, is_broken: bool) -> ToolCall:
    """A call of a kit's tool. Ids are empty or repeated, as some servers' are."""
    session.notes.add(note := f"{session.marker} {len(session.notes)}")
    if is_broken or word in BAD_CALL_WORDS:
        session.unrunnable.add(note)
    if word == "invalid":
        return ToolCall("", "kit_tool", {}, malformed="cut")
    if word == "mistyped":
        return ToolCall("", "kit_tool", {"note": note, "copies": 0.5})
    return ToolCall("same", f"kit_{word}", {"note": note})


def _finish(words: list[Word]) -> Finish:
    if "retryable" in words or "fatal" in words:
        raise ProviderError("failed for the kit", retryable="fatal" not in words, retry_after=0)
    if "cut" in words:
        return Finish("length")
    if "filtered" in words:
        return Finish("filter")
    return Finish("refusal" if "refusal" in words else "stop")


def _require_acceptable(request: ModelRequest) -> None:
    text = " ".join([request.system_prompt, *(each.text for each in request.messages)]).lower()
    if text.count(BULK) > WINDOW:
        raise ContextOverflow("the request does not fit the kit's model", status_code=400)
    if REFUSED in text:
        raise ProviderError("the kit's model refuses some of this text", status_code=400)
    for message in request.messages:
        is_result = isinstance(message, ToolResult)
        if BAD_IMAGE in getattr(message, "attachments" if is_result else "parts", ()):
            raise ProviderError("the kit's model cannot read an image", status_code=400)
