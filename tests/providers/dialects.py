"""One reply, written in each of the four protocols, streamed or whole."""

import json
from collections.abc import Callable
from typing import NamedTuple

from covo_fsm.providers import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from tests.providers.mocks import DONE, Mock, delta, piece, sse

SIGNATURE = "c2lnbmVkIGJ5IG1l"


class Say(NamedTuple):
    """A reply. Each call is an id, a name and arguments; text and arguments stream in pieces."""

    text: str = ""
    calls: tuple = ()
    thinking: str = ""
    ending: str = "stop"
    piece_size: int = 4

    def pieces(self, text):
        return [text[at : at + self.piece_size] for at in range(0, len(text), self.piece_size)]


def _chat(say):
    reason = {"stop": "stop", "length": "length", "filter": "content_filter", "refusal": "stop"}
    detail = {"type": "reasoning.text", "text": say.thinking, "signature": SIGNATURE}
    message = {"reasoning_details": [detail]} if say.thinking else {}
    message |= {"refusal": "I cannot"} if say.ending == "refusal" else {}
    events = [delta(**message), *(delta(content=text) for text in say.pieces(say.text))]
    calls = []
    for index, (id, name, arguments) in enumerate(say.calls):
        calls.append({"id": id, "function": {"name": name, "arguments": json.dumps(arguments)}})
        events.append(piece(name, index=index, id=id))
        events += [piece(None, text, index=index) for text in say.pieces(json.dumps(arguments))]
    usage = {"prompt_tokens": 10, "completion_tokens": 5}
    usage["prompt_tokens_details"] = {"cached_tokens": 4}
    usage["completion_tokens_details"] = {"reasoning_tokens": 2}
    message |= {"content": say.text, "tool_calls": calls}
    choice = {"message": message, "finish_reason": reason[say.ending]}
    last = delta(reason[say.ending]) | {"usage": usage}
    return [*events, last], {"choices": [choice], "usage": usage}


def _responses(say):
    items = []
    if say.thinking:
        summary = [{"type": "summary_text", "text": say.thinking}]
        item = {"type": "reasoning", "summary": summary, "encrypted_content": SIGNATURE}
        items.append((item, "reasoning_summary_text", say.thinking))
    if say.text or say.ending == "refusal":
        content = [{"type": "output_text", "text": say.text, "annotations": []}]
        content += [{"type": "refusal", "refusal": "I cannot"}] * (say.ending == "refusal")
        item = {"type": "message", "role": "assistant", "status": "completed", "content": content}
        items.append((item, "output_text", say.text))
    for id, name, arguments in say.calls:
        text = json.dumps(arguments)
        item = {"type": "function_call", "call_id": id, "name": name, "arguments": text}
        items.append((item, "function_call_arguments", text))
    events = []
    for index, (item, kind, text) in enumerate(items):
        item["id"] = f"item_{index}"
        at = {"output_index": index, "item_id": item["id"]}
        begun = {key: item[key] for key in ("type", "id", "call_id", "name") if key in item}
        events.append({"type": "response.output_item.added", "item": begun, **at})
        events += [{"type": f"response.{kind}.delta", "delta": p, **at} for p in say.pieces(text)]
        events.append({"type": "response.output_item.done", "item": item, **at})
    usage = {"input_tokens": 10, "output_tokens": 5, "input_tokens_details": {"cached_tokens": 4}}
    usage["output_tokens_details"] = {"reasoning_tokens": 2}
    response = {"status": "completed", "output": [item for item, *_ in items], "usage": usage}
    if reason := {"length": "max_output_tokens", "filter": "content_filter"}.get(say.ending):
        response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
    return [*events, {"type": f"response.{response['status']}", "response": response}], response


def _anthropic(say):
    blocks = []  # each whole, as it starts, and its deltas
    if say.thinking:
        deltas = [{"type": "thinking_delta", "thinking": p} for p in say.pieces(say.thinking)]
        deltas.append({"type": "signature_delta", "signature": SIGNATURE})
        block = {"type": "thinking", "thinking": say.thinking, "signature": SIGNATURE}
        blocks.append((block, {"thinking": "", "signature": ""}, deltas))
    if say.text:
        deltas = [{"type": "text_delta", "text": p} for p in say.pieces(say.text)]
        blocks.append(({"type": "text", "text": say.text}, {"text": ""}, deltas))
    for id, name, arguments in say.calls:
        pieces = say.pieces(json.dumps(arguments))
        deltas = [{"type": "input_json_delta", "partial_json": p} for p in pieces]
        block = {"type": "tool_use", "id": id, "name": name, "input": arguments}
        blocks.append((block, {"input": {}}, deltas))
    reasons = {"stop": "end_turn", "length": "max_tokens", "filter": "a_new_reason"}
    stop = {"stop_reason": reasons.get(say.ending, say.ending)}
    usage = {"input_tokens": 6, "cache_read_input_tokens": 4, "output_tokens": 1}
    events = [{"type": "message_start", "message": {"content": [], "usage": usage}}]
    for index, (block, empty, deltas) in enumerate(blocks):
        at = {"index": index}
        events.append({"type": "content_block_start", "content_block": block | empty, **at})
        events += [{"type": "content_block_delta", "delta": each, **at} for each in deltas]
        events.append({"type": "content_block_stop", **at})
    made = {"output_tokens": 5, "output_tokens_details": {"thinking_tokens": 2}}
    events += [{"type": "message_delta", "delta": stop, "usage": made}, {"type": "message_stop"}]
    return events, {"content": [block for block, *_ in blocks], "usage": usage | made, **stop}


def _gemini(say):
    parts = [{"text": text} for text in say.pieces(say.text)]
    parts += [{"functionCall": {"id": i, "name": n, "args": args}} for i, n, args in say.calls]
    if say.thinking:
        parts[:1] = [part | {"thoughtSignature": SIGNATURE} for part in parts[:1]]
        parts.insert(0, {"text": say.thinking, "thought": True})

    def chunk(parts, made, **fields):
        usage = {"promptTokenCount": 10, "cachedContentTokenCount": 4, "thoughtsTokenCount": 2}
        return {
            "candidates": [{"content": {"role": "model", "parts": parts}, **fields}],
            "usageMetadata": usage | {"candidatesTokenCount": made},
        }

    events = [chunk([part], made) for made, part in enumerate(parts)]
    if say.ending == "refusal":
        blocked = {"promptFeedback": {"blockReason": "SAFETY"}}
        return [blocked], blocked
    reason = {"stop": "STOP", "length": "MAX_TOKENS", "filter": "SAFETY"}[say.ending]
    return [*events, chunk([], 3, finishReason=reason)], chunk(parts, 3, finishReason=reason)


class Dialect(NamedTuple):
    provider: type
    write: Callable  # a `Say` as its events, and as one object
    history: str  # the field of a request that holds it
    terminator: bytes = b""

    def body(self, say, stream=True):
        events, whole = self.write(Say(say) if isinstance(say, str) else say)
        return sse(*events) + self.terminator if stream else json.dumps(whole).encode()

    def serving(self, *answers, stream=True, **options):
        """A mock and a model on it. An answer is text, a `Say`, or what `Mock` takes."""
        mock = Mock(*(self.body(a, stream) if isinstance(a, str | Say) else a for a in answers))
        return mock, mock.model(self.provider, stream=stream, **options)


DIALECTS = {
    "openai-chat": Dialect(OpenAIChat, _chat, "messages", DONE),
    "openai-responses": Dialect(OpenAIResponses, _responses, "input"),
    "anthropic": Dialect(Anthropic, _anthropic, "messages"),
    "gemini": Dialect(Gemini, _gemini, "contents"),
}
TWO_CALLS = Say(
    "Let me see.", (("a1", "add", {"a": 1, "b": 2}), ("a2", "add", {"a": 3, "b": 4})), "Hmm, sums."
)
