"""The kit's model. It plays a step's words, has a context window, and refuses some content."""

from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from covo_fsm._support.json import dumps
from covo_fsm.errors import ContextOverflow, ProviderError
from covo_fsm.hooks.contexts import current_run
from covo_fsm.messages import Image, ToolCall, ToolResult, Usage
from covo_fsm.model import Finish, ModelRequest, ReplyItem
from covo_fsm.testing.faults import PLAYING
from covo_fsm.testing.scenario import BAD_CALL_WORDS, CALL_WORDS, ENDING_WORDS
from covo_fsm.testing.scripted import ScriptedProvider
from covo_fsm.testing.seen import BROKEN, Sent, SessionLog
from covo_fsm.tools.examples import example

KIT_TOOLS = {f"kit_{word}" for word in CALL_WORDS}
MOST_OWN_CALLS = 20  # in a reply that says `own`
USAGE = Usage(10, 5)  # of each request

# Only the kit's own bulk fills the window, so that a user's long texts are never too long.
BULK, WINDOW = "kit-bulk ", 500
HUGE = BULK * 3 * WINDOW
REFUSED = "kit-refused"
BAD_IMAGE = Image(b"kit-corrupt", "image/png")


class Model:
    """Answers each run from the step that is playing in its session."""

    name = "scripted"

    def __init__(self, arguments: Mapping[str, Mapping[str, Any]]) -> None:
        self._arguments = arguments

    def accept_search(self, *_: object) -> None:
        """Take any `WebSearch`, and never search."""

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        context = current_run()
        playing = PLAYING.get(context.session_id if context else None)
        if playing is None or request.purpose:  # a hook asks the run's model something of its own
            _require_acceptable(request)
            async for item in ScriptedProvider([_answer(request, "An aside.")]).stream(request):
                yield item
            return
        seen = playing.seen
        seen.sent.append(Sent(request, len(seen.events)))
        seen.open_replies += 1
        try:
            yield USAGE
            _require_acceptable(request)
            words = playing.replies.pop(0).split() if playing.replies else ["text"]
            script = ScriptedProvider([[0.0, *self._reply(words, request, seen.session)]])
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

    def _reply(self, words: list[str], request: ModelRequest, session: SessionLog) -> list[Any]:
        is_broken = any(word in ENDING_WORDS for word in words)
        pieces: list[Any] = [BROKEN] if is_broken else []
        for word in words:
            if word in ("text", "refused", "oversize"):
                pieces += [_answer(request, f"About {session.marker}"), 0.0]
            elif word in ("own", "all"):
                own = self._own_calls(request, session)[: MOST_OWN_CALLS if word == "own" else None]
                pieces += own or [_call("tool", session, is_broken)]
            elif word in CALL_WORDS + BAD_CALL_WORDS:
                pieces.append(_call(word, session, is_broken))
            elif word not in ENDING_WORDS:
                raise ValueError(f"{word!r} is not a word of a reply; see Step")
        return [] if "empty" in words else pieces

    def _own_calls(self, request: ModelRequest, session: SessionLog) -> list[ToolCall]:
        given = self._arguments
        specs = [spec for spec in request.tools if spec.name not in KIT_TOOLS]
        specs.sort(key=lambda spec: spec.name not in given)
        return [
            ToolCall("", s.name, dict(given.get(s.name, example(s.parameters, session.marker))))
            for s in specs
        ]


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


def _finish(words: list[str]) -> Finish:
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
