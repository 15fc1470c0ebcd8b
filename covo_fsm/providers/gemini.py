"""Google's Gemini protocol, `generateContent`."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote, urlsplit

from attrs import evolve

from covo_fsm._support.json import dumps
from covo_fsm.messages import AssistantMessage, Message, Part, ToolCall, UserMessage
from covo_fsm.model import ModelRequest, ToolSpec
from covo_fsm.providers import schemas
from covo_fsm.providers.gemini_reader import SIGNATURE, GeminiReader
from covo_fsm.providers.http import HttpProvider
from covo_fsm.providers.layout import Block, laid_out
from covo_fsm.providers.wire import Wire, array, by_role, fitting_name, present, spliced

# Gemini 3 refuses a call with no signature. It takes this one for a call that it did not make.
FOREIGN_SIGNATURE = b64encode(b"context_engineering_is_the_way_to_go").decode()


class GeminiWire(Wire):
    name = "gemini"
    reader = GeminiReader
    maker = "google"
    key_header = "x-goog-api-key"
    lacks = ("parallel_tool_calls",)

    def path(self) -> tuple[str, str]:
        folder = "publishers/google/models" if self.vendor.cloud == "vertex" else "models"
        model = quote(self.model if "/" in self.model else f"{folder}/{self.model}", safe="/@")
        if self.streaming:
            return f"/{model}:streamGenerateContent", "alt=sse"
        return f"/{model}:generateContent", ""

    def fields(self, request: ModelRequest) -> dict[str, Any]:
        settings, one_or_other = request.settings, not self.family.json_schema_with_tools
        if one_or_other and request.reformatting:
            request = evolve(request, tools=())
        tools = self.each_once(request.tools, _tool)
        schema = request.output and schemas.fitted(request.output, schemas.GEMINI)
        if one_or_other and (tools or settings.extra.get("tools")):
            schema = None
        effort = settings.reasoning_effort and settings.reasoning_effort.upper()
        budget = settings.thinking_budget  # the API refuses the two together
        thinking = present(
            {"thinkingLevel": effort} if budget is None else {"thinkingBudget": budget}
        )
        generation = {
            "temperature": settings.temperature,
            "topP": settings.top_p,
            "maxOutputTokens": settings.max_tokens,
            "stopSequences": settings.stop,
            "seed": settings.seed,
            "thinkingConfig": {"includeThoughts": any(thinking.values()), **thinking}
            if thinking
            else None,
            "responseMimeType": "application/json" if schema else None,
            "responseJsonSchema": schema,
        }
        system = schemas.instructions(request, schema)
        return {
            "contents": array(self.conversation(request.messages, self._turns)),
            "systemInstruction": {"parts": [{"text": system}]} if system else None,
            "tools": array([dumps({"functionDeclarations": array(tools)})]) if tools else None,
            "toolConfig": _tool_config(request.tool_choice),
            "generationConfig": present(generation) or None,
        }

    def _turns(self, messages: Sequence[Message]) -> list[bytes]:
        return by_role(self.encoded(messages), b"parts")

    def encode(self, message: Message) -> tuple[bytes, ...]:
        """A message's role, and its parts."""
        if isinstance(message, AssistantMessage):
            pieces = laid_out(message, self.native(message))
            parts = [part for each in pieces if (part := self._model_part(*each))]
            calls = [part for part in parts if "functionCall" in part]
            if calls and self.family.signs_calls:
                calls[0].setdefault(SIGNATURE, FOREIGN_SIGNATURE)
            return b"model", spliced(parts)
        if isinstance(message, UserMessage):
            return b"user", spliced(_part(part) for part in message.parts if part)
        response = {"error" if message.is_error else "output": message.text}
        result = self._call(message.call_id, message.name) | {"response": response}
        # Gemini takes a turn with results for the model's own, so all else goes in the next.
        attached = (dumps(_part(part)) for part in message.attachments)
        return b"tool", dumps({"functionResponse": result}), *attached

    def _call(self, id: str, name: str) -> Block:
        takes_ids = self.family.signs_calls or self.vendor.cloud != "vertex"
        return present({"id": id if takes_ids else None, "name": fitting_name(name)})

    def _model_part(self, value: str | ToolCall | None, rest: Block) -> Block:
        if isinstance(value, ToolCall):
            call = self._call(value.id, value.name) | {"args": value.arguments}
            return {"functionCall": call, **rest}
        return {"text": value, **rest} if value or (value == "" and rest) else rest


def _part(part: Part) -> Block:
    if isinstance(part, str):
        return {"text": part}
    if part.url:
        from mimetypes import guess_type

        media_type = part.media_type or guess_type(urlsplit(part.url).path)[0]  # Vertex needs it
        return {"fileData": present({"fileUri": part.url, "mimeType": media_type})}
    return {"inlineData": {"mimeType": part.media_type, "data": part.base64}}


def _tool(tool: ToolSpec) -> bytes:
    described = {"name": tool.name, "description": tool.description}
    return dumps({**described, "parametersJsonSchema": schemas.parameters(tool, schemas.GEMINI)})


def _tool_config(choice: str | None) -> Block | None:
    if choice is None or choice == "auto":  # the default, which beside a search may not be named
        return None
    mode = {"none": "NONE", "required": "ANY"}.get(choice)
    named = {"mode": "ANY", "allowedFunctionNames": [choice]}
    return {"functionCallingConfig": {"mode": mode} if mode else named}


class Gemini(HttpProvider):
    """Google's Gemini API, or Gemini on Vertex AI."""

    wire_class = GeminiWire
    default_vendor = "gemini"
