"""Gemini's `generateContent`, at the Gemini API and on Vertex AI."""

import re
from base64 import b64encode
from itertools import pairwise

from tests.providers.sdk_types import CHECKS
from tests.providers.standins.service import (
    Asked,
    Rules,
    Service,
    digest,
    has_dangling_reference,
    misfits,
    parts_of,
    record,
)

PROFILES = "pydantic-ai 2.85, profiles/google.py"
CALLING = "Google's guide to function calling"
SIGNATURES = "Google's guide to thought signatures; the recording google-*-8f42-2"
VERTEX = "aiplatform.googleapis.com"

# The levels of thinking that each model takes, or else its budgets. From PROFILES.
LEVELS = {
    "gemini-3-flash-preview": ["MINIMAL", "LOW", "MEDIUM", "HIGH"],
    "gemini-3.1-pro-preview": ["LOW", "MEDIUM", "HIGH"],
    "gemini-3.8-flash": ["LOW", "MEDIUM", "HIGH"],
    "gemini-4-neon": ["LOW", "MEDIUM", "HIGH", "XHIGH"],
}
BUDGETS = {
    "gemini-2.5-flash-lite": {-1, 0, *range(512, 24_577)},
    "gemini-2.5-flash": {-1, *range(24_577)},
    "gemini-2.5-pro": {-1, *range(128, 32_769)},
}
MODELS = LEVELS | BUDGETS
UNCHECKED = b64encode(b"context_engineering_is_the_way_to_go").decode()

HELLO = {"role": "user", "parts": [{"text": "Hello"}]}
RESULT = {"role": "user", "parts": [{"functionResponse": {"name": "f", "response": {}}}]}
rules = Rules()


def config(asked):
    return asked.body.get("generationConfig", {})


def thinking(asked):
    return config(asked).get("thinkingConfig", {})


def parts(turns, holding):
    return [part for turn in turns for part in turn["parts"] if holding in part]


def functions(asked):
    tools = asked.body.get("tools", ())
    return [each for tool in tools for each in tool.get("functionDeclarations", ())]


def called(call=(), **fields):
    return {"role": "model", "parts": [{"functionCall": {"name": "f", **dict(call)}, **fields}]}


def tool(**fields):
    return [{"functionDeclarations": [{"name": "f", **fields}]}]


def output(schema):
    return {"responseMimeType": "application/json", "responseJsonSchema": schema}


@rules.add("model is not found", "Google's list of models", model="gemini-1.5-pro")
def unknown_model(asked):
    return asked.model not in MODELS


@rules.add("Invalid JSON payload received. Unknown name", "google.genai.types", store=False)
def not_of_the_sdks_types(asked):
    return misfits(CHECKS["gemini"], asked.body)


@rules.add(
    "Thinking level is not supported for this model",
    PROFILES,
    generationConfig={"thinkingConfig": {"thinkingLevel": "LOW"}},
)
def level(asked):
    return thinking(asked).get("thinkingLevel") not in (None, *LEVELS.get(asked.model, ()))


@rules.add(
    "The thinking budget is invalid",
    PROFILES,
    model="gemini-3.1-pro-preview",
    generationConfig={"thinkingConfig": {"thinkingBudget": 0}},
)
def budget(asked):
    tokens = thinking(asked).get("thinkingBudget")
    if asked.model in BUDGETS:
        return tokens is not None and tokens not in BUDGETS[asked.model]
    return tokens == 0 and "pro" in asked.model


@rules.add(
    "Function calling with a response mime type: 'application/json' is unsupported",
    PROFILES,
    tools=tool(),
    generationConfig=output(record()),
)
def schema_beside_tools(asked):
    return asked.model in BUDGETS and functions(asked) and "responseMimeType" in config(asked)


@rules.add(
    "a keyword is not supported",
    "the note on response_json_schema in google.genai.types",
    generationConfig=output(record(a={"$ref": "#", "description": "More"})),
)
def output_keyword(asked):
    return any(
        part.keys() & {"allOf", "not"} or ("$ref" in part and any(key[0] != "$" for key in part))
        for part in parts_of(config(asked).get("responseJsonSchema"))
    )


@rules.add("Invalid function name", "google.genai.types.FunctionDeclaration", tools=tool(name="3d"))
def function_name(asked):
    return any(not re.fullmatch(r"[A-Za-z_][\w.:-]*", f["name"], re.A) for f in functions(asked))


@rules.add(
    "parameters must describe an object, and references must be defined",
    "google.genai.types.FunctionDeclaration",
    tools=tool(parametersJsonSchema={"anyOf": [record()]}),
)
def parameters(asked):
    schemas = [each.get("parametersJsonSchema", record()) for each in functions(asked)]
    return any(each.get("type") != "object" or has_dangling_reference(each) for each in schemas)


@rules.add(
    "The number of function response parts must equal that of the function call turn's",
    CALLING,
    contents=[HELLO, called(), HELLO],
)
def unanswered_call(asked):
    return any(
        len(parts([turn], "functionCall")) != len(parts([following], "functionResponse"))
        for turn, following in pairwise([HELLO, *asked.body["contents"], HELLO])
    )


@rules.add(
    "A function call turn must come right after a user turn or a function response turn",
    CALLING,
    contents=[called(), RESULT],
)
def call_after_no_user(asked):
    return any(
        turn["role"] != "user" and parts([following], "functionCall")
        for turn, following in pairwise([{"role": "model"}, *asked.body["contents"]])
    )


@rules.add(
    "Function call is missing a thought_signature",
    SIGNATURES,
    model="gemini-4-neon",
    contents=[HELLO, called(), RESULT],
)
def unsigned_call(asked):
    turns = asked.body["contents"]
    prompts = [
        at for at, turn in enumerate(turns) if turn["role"] == "user" and parts([turn], "text")
    ]
    steps = [parts([turn], "functionCall") for turn in turns[max(prompts, default=0) :]]
    return asked.model in LEVELS and any("thoughtSignature" not in s[0] for s in steps if s)


@rules.add(
    "Thought signature is not valid",
    "NoeFabris/opencode-antigravity-auth#368",
    contents=[HELLO, called(thoughtSignature=digest("another model")), RESULT],
)
def signature_of_another_model(asked):
    found = {part["thoughtSignature"] for part in parts(asked.body["contents"], "thoughtSignature")}
    return found - {digest(asked.model), UNCHECKED}


@rules.add(
    'Unknown name "id" at function_call',
    "LiteLLM 1.115, llms/vertex_ai/gemini",
    host=VERTEX,
    contents=[HELLO, called({"id": "a"}), RESULT],
)
def call_id_on_vertex(asked):
    calls = [part["functionCall"] for part in parts(asked.body["contents"], "functionCall")]
    return asked.host == VERTEX and asked.model in BUDGETS and any("id" in call for call in calls)


@rules.add(
    "empty mimeType parameter in fileData",
    "google.genai.types.FileData",
    host=VERTEX,
    contents=[{"role": "user", "parts": [{"fileData": {"fileUri": "gs://a/b.png"}}]}],
)
def file_of_no_type(asked):
    files = [part["fileData"] for part in parts(asked.body["contents"], "fileData")]
    return asked.host == VERTEX and any("mimeType" not in file for file in files)


GENERATE = Service(
    "gemini",
    rules,
    Asked("gemini-2.5-flash-lite", {"contents": [HELLO]}, {}),
    lambda asked: digest(asked.model),
)
