"""Anthropic's Messages API, at Anthropic, on Vertex AI and on Bedrock."""

import re
from itertools import pairwise

import jsonschema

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

PROFILES = "pydantic-ai 2.85, profiles/anthropic.py"
SCHEMAS = "Anthropic's guide to structured outputs, and anthropic.lib._parse._transform"
CLOUDS = "Anthropic's pages on Bedrock and Vertex AI: features not supported"
BETA = "thinking-binding-controls-2026-08-01"

# The kinds of `thinking` that each model takes, and its efforts. From PROFILES.
ALL = ["low", "medium", "high", "xhigh", "max"]
MODELS = {
    "claude-haiku-4-5": (["enabled", "disabled"], []),
    "claude-sonnet-4-6": (["enabled", "disabled", "adaptive"], ["low", "medium", "high", "max"]),
    "claude-opus-4-8": (["disabled", "adaptive"], ALL),
    "claude-sonnet-5": (["disabled", "adaptive"], ALL),
    "claude-haiku-5-5": (["disabled", "adaptive"], ALL),
    "claude-sonnet-5-5": (["between_tools", "adaptive"], ALL),
    "claude-fable-5-1": (["adaptive"], ALL),
    "claude-sonnet-5-6": (["adaptive"], ALL),
    "claude-opus-5-6": (["adaptive"], ALL),
}
TAKE_SAMPLING = ("claude-haiku-4-5", "claude-sonnet-4-6")
NEVER_FORCED = ("claude-sonnet-5-5", "claude-fable-5-1", "claude-sonnet-5-6", "claude-opus-5-6")
BINDING = ("claude-haiku-5-5", *NEVER_FORCED)

HELLO = {"role": "user", "content": [{"type": "text", "text": "Hello"}]}
BUDGET = {"type": "enabled", "budget_tokens": 1024}
DROP = {"prefix_mismatch_behavior": "drop_block"}
rules = Rules()


def thinking(asked):
    default = "adaptive" if re.match(r"claude-\w+-5", asked.model) else "disabled"
    return asked.body.get("thinking", {}).get("type", default)


def blocks(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def every_block(asked):
    outer = [block for message in asked.body["messages"] for block in blocks(message)]
    results = [block for block in outer if block["type"] == "tool_result"]
    return outer + [block for result in results for block in blocks(result)]


def tool_schemas(asked):
    return [tool["input_schema"] for tool in asked.body.get("tools", ()) if "input_schema" in tool]


def output_parts(asked):
    return list(parts_of(asked.body.get("output_config", {}).get("format", {}).get("schema")))


def tool(schema):
    return [{"name": "f", "input_schema": schema}]


def output(schema):
    return {"format": {"type": "json_schema", "schema": schema}}


def said(*content):
    return [HELLO, {"role": "assistant", "content": list(content)}, HELLO]


def signature(asked, before):
    """What binds a block: the system prompt, the tools, and the other blocks before it."""
    prefix = [
        [message["role"], block]
        for message in asked.body["messages"][:before]
        for block in blocks(message)
        if block["type"] != "thinking"
    ]
    return digest(asked.body.get("system"), asked.body.get("tools"), prefix)


def thinking_blocks(asked):
    """For each, whether it is still valid."""
    return [
        block["signature"] == signature(asked, at)
        for at, message in enumerate(asked.body["messages"])
        for block in blocks(message)
        if block["type"] == "thinking"
    ]


@rules.add("model not found", "anthropic.types.model", model="claude-3-opus")
def unknown_model(asked):
    return asked.model not in MODELS


@rules.add(
    "Extra inputs are not permitted",
    "the SDK's message_create_params, and its beta's",
    model="claude-opus-5-6",
    thinking={"type": "adaptive", "block_binding": DROP},
)
def not_of_the_sdks_types(asked):
    left_out = ("temperature", "top_p", "anthropic_version")  # for older models, and for Vertex
    body = {"model": "m"} | {key: value for key, value in asked.body.items() if key not in left_out}
    is_beta = BETA in asked.headers.get("anthropic-beta", "").split(",")
    return misfits(CHECKS["anthropic-beta" if is_beta else "anthropic"], body)


@rules.add("this thinking.type is not supported", PROFILES, thinking={"type": "adaptive"})
def kind_of_thinking(asked):
    return thinking(asked) not in MODELS[asked.model][0]


@rules.add(
    "This model does not support that effort",
    f"{PROFILES}; the recording anthropic-*-3e34-0",
    output_config={"effort": "low"},
)
def effort(asked):
    return asked.body.get("output_config", {}).get("effort") not in (None, *MODELS[asked.model][1])


@rules.add(
    "budget_tokens must be at least 1024, and less than max_tokens",
    "anthropic.types.thinking_config_enabled_param",
    thinking=BUDGET,
    max_tokens=1024,
)
def budget(asked):
    tokens = asked.body.get("thinking", {}).get("budget_tokens")
    return tokens is not None and not 1024 <= tokens < asked.body["max_tokens"]


@rules.add("max_tokens is over the model's limit", PROFILES, max_tokens=64_001)
def too_many_tokens(asked):
    return asked.body["max_tokens"] > (64_000 if asked.model == "claude-haiku-4-5" else 128_000)


@rules.add("`temperature` is deprecated", PROFILES, model="claude-opus-4-8", temperature=0)
def sampling(asked):
    return asked.model not in TAKE_SAMPLING and asked.body.keys() & {"temperature", "top_p"}


@rules.add("`temperature` and `top_p` cannot both be given", PROFILES, temperature=0, top_p=1)
def two_samplers(asked):
    return {"temperature", "top_p"} <= asked.body.keys()


@rules.add("`temperature` may only be 1 when thinking", PROFILES, temperature=0, thinking=BUDGET)
def sampling_while_thinking(asked):
    is_plain = asked.body.get("temperature", 1) == 1 and asked.body.get("top_p", 1) >= 0.95
    return thinking(asked) != "disabled" and not is_plain


@rules.add(
    "tool_choice may not force a call here",
    PROFILES,
    model="claude-opus-5-6",
    tool_choice={"type": "any"},
)
def forced_call(asked):
    forced = asked.body.get("tool_choice", {}).get("type") in ("any", "tool")
    return forced and (asked.model in NEVER_FORCED or thinking(asked) == "enabled")


@rules.add(
    "Invalid `signature` in `thinking` block. The block is bound to a different conversation.",
    "Anthropic's guide to preserved thinking; beta_thinking_block_binding_param in the SDK",
    model="claude-opus-5-6",
    messages=said(
        {"type": "thinking", "thinking": "", "signature": "other"}, {"type": "text", "text": "Hi"}
    ),
)
def stale_thinking(asked):
    drops = asked.body.get("thinking", {}).get("block_binding") == DROP
    return asked.model in BINDING and not drops and not all(thinking_blocks(asked))


@rules.add(
    "The final block in an assistant message cannot be `thinking`",
    "users' reports",
    messages=said({"type": "thinking", "thinking": "", "signature": "any"}),
)
def thinking_at_the_end(asked):
    return any(blocks(message)[-1]["type"] == "thinking" for message in asked.body["messages"])


@rules.add(
    "text content blocks must contain non-whitespace text",
    "users' reports",
    messages=said({"type": "text", "text": "\n"}),
)
def blank_text(asked):
    texts = [block["text"] for block in every_block(asked) if block["type"] == "text"]
    return not all(text.strip() for text in texts)


@rules.add(
    "`tool_use` ids were found without `tool_result` blocks immediately after",
    "Anthropic's guide to handling tool calls",
    messages=said({"type": "tool_use", "id": "a", "name": "f", "input": {}}),
)
def unanswered_call(asked):
    for message, following in pairwise([HELLO, *asked.body["messages"], HELLO]):
        calls = sorted(block["id"] for block in blocks(message) if block["type"] == "tool_use")
        results = [block for block in blocks(following) if block["type"] == "tool_result"]
        if calls != sorted(block["tool_use_id"] for block in results):
            return True
        if blocks(following)[: len(results)] != results:
            return True
    return False


@rules.add(
    "a server's tool use was found without a corresponding result block",
    "pydantic/pydantic-ai#6401",
    messages=said({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}),
)
def unanswered_server_call(asked):
    found, last = every_block(asked), asked.body["messages"][-1]
    calls = {block["id"] for block in found if block["type"] == "server_tool_use"}
    results = {b["tool_use_id"] for b in found if re.fullmatch(r"(?!mcp).+_tool_result", b["type"])}
    is_paused = last["role"] == "assistant"
    has_server_tools = any("type" in each for each in asked.body.get("tools", ()))
    waits = has_server_tools and all(block["type"] == "tool_result" for block in blocks(last))
    return results - calls or (calls - results and not is_paused and not waits)


@rules.add(
    "input_schema does not support oneOf, allOf, or anyOf at the top level",
    "nspady/google-calendar-mcp#39",
    tools=tool(record() | {"anyOf": [record()]}),
)
def choice_at_the_root(asked):
    return any(root.keys() & {"oneOf", "allOf", "anyOf"} for root in tool_schemas(asked))


@rules.add(
    "JSON schema is invalid. It must match JSON Schema draft 2020-12",
    "Dokploy/mcp#74",
    tools=tool(record(n={"minimum": 0, "exclusiveMinimum": True})),
)
def older_draft(asked):
    draft = jsonschema.Draft202012Validator(jsonschema.Draft202012Validator.META_SCHEMA)
    return any(
        not draft.is_valid(schema) or has_dangling_reference(schema)
        for schema in tool_schemas(asked)
    )


@rules.add(
    "Property keys should match pattern '^[a-zA-Z0-9_.-]{1,64}$'",
    "users' reports",
    tools=tool(record(**{"$filter": {}})),
)
def property_name(asked):
    names = [name for schema in tool_schemas(asked) for name in schema.get("properties", ())]
    return not all(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name) for name in names)


@rules.add("a keyword is not supported", SCHEMAS, output_config=output(record(n={"minimum": 0})))
def output_keyword(asked):
    refused = {"oneOf", "minimum", "maximum", "multipleOf", "minLength", "maxLength", "maxItems"}
    return any(
        part.keys() & refused
        or "(?" in part.get("pattern", "")
        or (is_a(part, "object") and part.get("additionalProperties") is not False)
        for part in output_parts(asked)
    )


@rules.add(
    "Schemas contain too many optional parameters, or parameters with union types",
    "pydantic-ai 2.85, models/_anthropic_schema_limits.py",
    output_config=output(record(**{f"p{n}": {"type": ["string", "null"]} for n in range(17)})),
)
def complex_output(asked):
    fields = [
        (name not in part.get("required", ()), "anyOf" in field or type(field.get("type")) is list)
        for part in output_parts(asked)
        for name, field in part.get("properties", {}).items()
    ]
    return sum(optional for optional, _ in fields) > 24 or sum(union for _, union in fields) > 16


@rules.add(
    "URL sources are not supported",
    CLOUDS,
    host="aiplatform.googleapis.com",
    messages=[
        {"role": "user", "content": [{"type": "image", "source": {"type": "url", "url": ""}}]}
    ],
)
def url_in_a_cloud(asked):
    by_url = [block for block in every_block(asked) if block.get("source", {}).get("type") == "url"]
    return by_url and asked.host.endswith(("googleapis.com", "api.aws"))


@rules.add(
    "output_config.format: Extra inputs are not permitted",
    CLOUDS,
    host="bedrock-mantle.us-east-1.api.aws",
    output_config=output(record()),
)
def structured_output_on_bedrock(asked):
    return output_parts(asked) and asked.host.endswith("api.aws")


MESSAGES = Service(
    "anthropic",
    rules,
    Asked("claude-haiku-4-5", {"max_tokens": 2000, "messages": [HELLO]}, {}),
    lambda asked: None if thinking(asked) == "disabled" else signature(asked, None),
)
