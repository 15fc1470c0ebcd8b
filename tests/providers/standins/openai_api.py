"""OpenAI: Chat Completions and Responses."""

import re
from itertools import pairwise

from tests.providers.sdk_types import CHECKS
from tests.providers.standins.service import (
    Asked,
    Rules,
    Service,
    digest,
    has_dangling_reference,
    is_a,
    misfits,
    parts_of,
    record,
)

PROFILES = "pydantic-ai 2.85, profiles/openai.py"
STRICT = "OpenAI's guide to structured outputs, as openai.lib._pydantic and pydantic-ai follow it"

# Each model's default effort, and the efforts that it takes. From PROFILES.
MODELS = {
    "gpt-4.1": (None, []),
    "gpt-5.4-mini": ("none", ["none", "low", "medium", "high", "xhigh"]),
    "gpt-5.5": ("medium", ["none", "low", "medium", "high", "xhigh"]),
    "gpt-5.6-terra": ("medium", ["none", "low", "medium", "high", "xhigh", "max"]),
    "gpt-6-luna": ("medium", ["none", "low", "medium", "high", "xhigh", "max"]),
    "gpt-6.3-astra": ("medium", ["low", "medium", "high", "xhigh", "max"]),
}
HELLO = {"role": "user", "content": "Hello"}
chat, responses = Rules(), Rules()


def effort_given(asked):
    return asked.body.get("reasoning_effort") or asked.body.get("reasoning", {}).get("effort")


def reasons(asked):
    return (effort_given(asked) or MODELS[asked.model][0]) not in (None, "none")


def functions(asked):
    tools = asked.body.get("tools", [])
    return [tool.get("function", tool) for tool in tools if tool["type"] == "function"]


def strict_parts(asked):
    given = asked.body.get("response_format", {}).get("json_schema")
    given = given or asked.body.get("text", {}).get("format", {})
    return list(parts_of(given["schema"])) if given.get("strict") else []


def both(message, source, *, tool=None, output=None, effort=None, **example):
    """A rule of both protocols. Its example is put in the words of each."""
    for_chat, for_responses = dict(example), dict(example)
    if tool:
        function = {"name": "f", "parameters": record(), "strict": False} | tool
        for_chat["tools"] = [{"type": "function", "function": function}]
        for_responses["tools"] = [{"type": "function", **function}]
    if output:
        mode = {"name": "answer", "schema": output, "strict": True}
        for_chat["response_format"] = {"type": "json_schema", "json_schema": mode}
        for_responses["text"] = {"format": {"type": "json_schema", **mode}}
    if effort:
        for_chat["reasoning_effort"], for_responses["reasoning"] = effort, {"effort": effort}
    add_to_chat = chat.add(message, source, **for_chat)
    return lambda broken: responses.add(message, source, **for_responses)(add_to_chat(broken))


@both("The model does not exist", "openai.types.shared.chat_model, by shutdown date", model="gpt-5")
def unknown_model(asked):
    return asked.model not in MODELS


@chat.add("Unrecognized request argument", "the SDK's completion_create_params", top_k=1)
def not_of_chats_types(asked):
    return misfits(CHECKS["openai-chat"], asked.body)


@responses.add("Unknown parameter", "the SDK's response_create_params", stop=["END"])
def not_of_responses_types(asked):
    return misfits(CHECKS["openai-responses"], asked.body)


@both("Unsupported value: 'reasoning.effort'", PROFILES, model="gpt-6.3-astra", effort="none")
def unsupported_effort(asked):
    return effort_given(asked) not in (None, *MODELS[asked.model][1])


@both("Unsupported parameter: 'temperature'", PROFILES, model="gpt-5.5", temperature=0)
def sampling_while_reasoning(asked):
    return reasons(asked) and asked.body.keys() & {"temperature", "top_p"}


@both("Invalid function name", "openai.types.shared_params.function_definition", tool={"name": "."})
def function_name(asked):
    return any(not re.fullmatch(r"[\w-]{1,64}", each["name"], re.A) for each in functions(asked))


@both(
    "schema must have type 'object' and not have 'oneOf'/'anyOf'/'allOf'/'enum'/'not' at the top",
    "langchain-ai/langchainjs#9804",
    tool={"parameters": record() | {"anyOf": [record()]}},
)
def choice_at_the_root(asked):
    return any(
        root.get("type") != "object" or root.keys() & {"oneOf", "anyOf", "allOf", "enum", "not"}
        for root in (each["parameters"] for each in functions(asked))
    )


@both("object schema missing properties", "users' reports", tool={"parameters": {"type": "object"}})
def root_without_properties(asked):
    return any("properties" not in each["parameters"] for each in functions(asked))


@both(
    "array schema missing items",
    "PrefectHQ/fastmcp#2464",
    tool={"parameters": record(at={"type": "array", "prefixItems": [{"type": "number"}]})},
)
def array_without_items(asked):
    parts = [part for each in functions(asked) for part in parts_of(each["parameters"])]
    arrays = [part for part in parts + strict_parts(asked) if is_a(part, "array")]
    return any(not isinstance(array.get("items"), dict) for array in arrays)


@both("reference not found", "JSON Schema", tool={"parameters": record(a={"$ref": "#/$defs/A"})})
def dangling_reference(asked):
    return any(has_dangling_reference(each["parameters"]) for each in functions(asked))


@both("'required' must include every key", STRICT, output=record(a=record()) | {"required": []})
def optional_property(asked):
    objects = [part for part in strict_parts(asked) if is_a(part, "object")]
    return any({*each.get("required", ())} != {*each.get("properties", ())} for each in objects)


@both("'additionalProperties' must be false", STRICT, output=record(a={"type": "object"}))
def open_object(asked):
    objects = [part for part in strict_parts(asked) if is_a(part, "object")]
    return any(each.get("additionalProperties") is not False for each in objects)


@both("keyword is not permitted", STRICT, output=record(a={"oneOf": [record()]}))
def keyword_in_strict_mode(asked):
    refused = {"oneOf", "allOf", "not", "if", "prefixItems", "uniqueItems", "patternProperties"}
    return any(
        part.keys() & refused or ("$ref" in part and part.keys() - {"$ref", "$defs"})
        for part in strict_parts(asked)
    )


@both("regex lookaround is not supported", PROFILES, output=record(a={"pattern": "^(?!x)"}))
def lookaround(asked):
    patterns = [part.get("pattern", "") for part in strict_parts(asked)]
    return any(start in each for each in patterns for start in ("(?=", "(?!", "(?<=", "(?<!"))


@chat.add(
    "Function tools with reasoning_effort are not supported for this model in /v1/chat/completions."
    " To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
    "BerriAI/litellm#34569, openai/openai-openapi#541",
    model="gpt-5.6-terra",
    tools=[{"type": "function", "function": {"name": "f", "parameters": record()}}],
)
def tools_while_reasoning(asked):
    by_default = asked.model != "gpt-5.5"  # which refuses only an effort that is asked for
    return functions(asked) and reasons(asked) and (by_default or effort_given(asked))


@chat.add("Use 'max_completion_tokens'", "the SDK's note on it", model="gpt-5.5", max_tokens=9)
def old_token_limit(asked):
    return "max_tokens" in asked.body and MODELS[asked.model][1]


@chat.add("Unsupported parameter: 'stop'", "the SDK's note on it", model="gpt-6-luna", stop=["END"])
def stop_sequence(asked):
    return "stop" in asked.body and asked.model in ("gpt-6-luna", "gpt-6.3-astra")


@chat.add(
    "An assistant message with 'tool_calls' must be followed by tool messages for each of them",
    "OpenAI's guide to function calling",
    messages=[HELLO, {"role": "tool", "tool_call_id": "a", "content": "1"}],
)
def unanswered_chat_call(asked):
    waiting = set()
    for message in asked.body["messages"]:
        if message["role"] == "tool" and message["tool_call_id"] in waiting:
            waiting.remove(message["tool_call_id"])
        elif waiting or message["role"] == "tool":
            return True
        else:
            waiting = {call["id"] for call in message.get("tool_calls", ())}
    return waiting


def items(asked, kind):
    return [item for item in asked.body["input"] if item.get("type") == kind]


def reasoning(**fields):
    return {"type": "reasoning", "id": "rs_1", "summary": [], **fields}


SAID = {"type": "message", "role": "assistant", "content": "Hi"}
OURS = digest("gpt-4.1")


@responses.add(
    "No tool output found for function call",
    "OpenAI's guide to function calling",
    input=[HELLO, {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}],
)
def unanswered_call(asked):
    calls, results = items(asked, "function_call"), items(asked, "function_call_output")
    return sorted(each["call_id"] for each in calls) != sorted(each["call_id"] for each in results)


@responses.add(
    "Item of type 'reasoning' was provided without its required following item",
    "the recording openai-*-9239-1",
    input=[HELLO, reasoning(encrypted_content=OURS), HELLO],
)
def reasoning_at_the_end(asked):
    return any(
        item.get("type") == "reasoning" and following.get("role") == "user"
        for item, following in pairwise([*asked.body["input"], HELLO])
    )


@responses.add(
    "Item not found. Items are not persisted when `store` is set to false",
    "the SDK's note on reasoning.encrypted_content",
    store=False,
    input=[HELLO, reasoning(), SAID, HELLO],
)
def reasoning_that_was_not_stored(asked):
    lacking = [item for item in items(asked, "reasoning") if "encrypted_content" not in item]
    return lacking and asked.body.get("store") is False


@responses.add(
    "encrypted reasoning was created for a different account or model",
    "BerriAI/litellm#41792, openai/codex#46474",
    input=[HELLO, reasoning(encrypted_content=digest("gpt-5.5")), SAID, HELLO],
)
def reasoning_of_another_model(asked):
    ours = digest(asked.model)
    return any(item.get("encrypted_content", ours) != ours for item in items(asked, "reasoning"))


@responses.add(
    "Encrypted content is not supported with this model",
    PROFILES,
    include=["reasoning.encrypted_content"],
)
def encrypted_content_of_no_reasoning(asked):
    asks = "reasoning.encrypted_content" in asked.body.get("include", ())
    return asks and not MODELS[asked.model][1]


CHAT = Service(
    "openai-chat", chat, Asked("gpt-4.1", {"model": "m", "messages": [HELLO]}, {}), lambda _: None
)
RESPONSES = Service(
    "openai-responses",
    responses,
    Asked("gpt-4.1", {"model": "m", "input": [HELLO]}, {}),
    lambda asked: digest(asked.model) if reasons(asked) else None,
)
