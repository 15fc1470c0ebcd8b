"""Reading a conversation in the form of Chat Completions."""

from base64 import b64decode
from collections.abc import Iterable, Mapping
from itertools import count
from typing import Any

from covo_fsm._support.json import bounded, parse_bounded
from covo_fsm.errors import InvalidHistory
from covo_fsm.messages import (
    AssistantMessage,
    File,
    Image,
    Message,
    Part,
    ToolCall,
    ToolResult,
    UserMessage,
)


def from_chat_completions(messages: Iterable[Mapping[str, Any]]) -> list[Message]:
    """Dicts with a `role` and `content`, as our messages. Raises `InvalidHistory`.

    The system messages at the start are left out, since an agent has its own system prompt. A later
    one becomes a user message in brackets. A call whose id is missing or taken gets a new one.
    """
    reader = _Reader()
    for place, message in enumerate(messages):
        try:
            reader.read(message)
        except (LookupError, ValueError, TypeError, AttributeError, RecursionError) as error:
            problem = f"it has no {error}" if isinstance(error, KeyError) else error
            raise InvalidHistory(f"message {place} is not in Chat form: {problem}") from None
    return reader.messages


class _Reader:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._ids: set[str] = set()
        self._numbers = count(1)
        self._open: dict[object, list[ToolCall]] = {}  # by the id that they were given

    def read(self, message: Mapping[str, Any]) -> None:
        if not isinstance(message, Mapping):
            raise TypeError(f"expected a dict, got {type(message).__name__}")
        match message["role"]:
            case "system" | "developer":
                if self.messages:
                    self.messages.append(UserMessage(f"[{_text(_parts(message['content']))}]"))
            case "user":
                content = message["content"]
                self.messages.append(
                    UserMessage(content if type(content) is str else _parts(content))
                )
            case "assistant":
                self.messages.append(self._reply(message))
            case "tool" | "function":
                self.messages.append(self._result(message))
            case role:
                raise ValueError(f"the role {role!r:.40} is unknown")

    def _reply(self, message: Mapping[str, Any]) -> AssistantMessage:
        given = list(message.get("tool_calls") or ())
        given += [{"function": call} for call in [message.get("function_call")] if call]
        self._open = {}
        calls = list(map(self._call, given))
        text = _text(_parts(message.get("content") or message.get("refusal") or ""))
        if not calls and "content" not in message and not text:
            raise KeyError("content")
        thinking = message.get("reasoning_content") or message.get("reasoning") or ""
        return AssistantMessage(text, thinking, calls)

    def _call(self, given: Mapping[str, Any]) -> ToolCall:
        id, function = given.get("id"), given["function"]
        while not isinstance(id, str) or not id or id in self._ids:
            id = f"call{next(self._numbers):05}"
        self._ids.add(id)
        arguments = function.get("arguments") or {}
        try:
            data = parse_bounded(arguments) if isinstance(arguments, str) else arguments
            call = ToolCall(id, function["name"], bounded({**data}))
        except (ValueError, TypeError):  # models do write such calls, and were told so
            call = ToolCall(id, function["name"], {}, "expected a JSON object")
        self._open.setdefault(given.get("id"), []).append(call)
        return call

    def _result(self, message: Mapping[str, Any]) -> ToolResult:
        if not (waiting := self._open.get(id := message.get("tool_call_id"))):
            raise ValueError(f"the result for {id!r:.80} follows no open call")
        call, parts = waiting.pop(0), _parts(message["content"] or "")
        attachments = tuple(part for part in parts if not isinstance(part, str))
        text = "\n".join(part for part in parts if isinstance(part, str))
        return ToolResult(call.id, call.name, text, attachments=attachments)


def _parts(content: Any) -> list[Part]:
    if not isinstance(content, str | list):
        raise TypeError(f"content is text or a list of parts, not {type(content).__name__}")
    return [content] if isinstance(content, str) else list(map(_part, content))


def _part(part: Any) -> Part:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"refusal": str(text)}:
            return text
        case {"image_url": str(url) | {"url": str(url)}}:
            return Image(*_inline(url)) if url.startswith("data:") else Image(url=url)
        case {"file": {"file_data": str(url)} as file} if url.startswith("data:"):
            return File(*_inline(url), name=file.get("filename"))
        case {"input_audio": {"data": str(data), "format": str(format)}}:
            return File(b64decode(data, validate=True), f"audio/{format}".replace("mp3", "mpeg"))
    raise ValueError(f"this part cannot be imported: {part!r:.100}")


def _inline(url: str) -> tuple[bytes, str]:
    media_type, is_base64, data = url.removeprefix("data:").partition(";base64,")
    if not is_base64:
        raise ValueError("a data: URL must be in base64")
    return b64decode(data, validate=True), media_type.partition(";")[0]


def _text(parts: list[Part]) -> str:
    texts = [part for part in parts if isinstance(part, str)]
    if len(texts) < len(parts):
        raise ValueError("only a prompt or a tool's result can have an attachment")
    return "\n".join(texts)
