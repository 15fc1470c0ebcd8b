"""The vendors that a model string can name, and how each differs from its protocol's origin."""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from covo_fsm.errors import UsageError


class Vendor(NamedTuple):
    """One service. Its key from the environment is sent to its own address, and nowhere else."""

    protocol: str
    base_url: str | Callable[[], str] | None  # a function reads the environment
    key_variable: str
    url_variable: str | None = None
    default_path: str = ""  # for an address that is given without a path
    address_variable: str = ""  # what must be set, where each customer has their own address
    hosts: str = ""  # a pattern of its own, which want a key
    maker: str = ""  # of the models there: an unknown one is taken for their newest
    responses: bool = False  # its model string means Responses at those hosts
    cloud: str = ""  # it takes a bearer token, whatever the protocol
    images: str = "image/.+"  # the media types that it takes, of those that its protocol can carry
    files: str = ".+"
    urls: bool = True  # it fetches an attachment
    json_schema: bool = True  # it holds the answer to one
    search: str = ""  # the name of its web search in `search.py`, if it has one
    # The rest is about Chat Completions.
    document_url: bool = False  # the form of a PDF, in place of `file`
    token_limit: str = "max_tokens"
    seed: str = "seed"
    call_id: str = "(?s).+"  # the ids that it takes
    asks_for_usage: bool = True  # by `stream_options`
    echoes_reasoning: bool = True
    reasoning_with_calls: bool = False  # every reply with calls needs `reasoning_content`
    user_after_result: bool = True  # or else an assistant message must come between
    json_schema_with_tools: bool = True
    shows_schema: bool = True  # to the model, besides enforcing it


CHAT, RESPONSES = "openai-chat", "openai-responses"
NEW_LIMIT = "max_completion_tokens"
WEB_IMAGES = "image/(jpeg|png|gif|webp)"

_OPENAI = Vendor(
    CHAT,
    "https://api.openai.com/v1",
    "OPENAI_API_KEY",
    "OPENAI_BASE_URL",
    hosts=r"([\w-]+\.)?api\.openai\.com",
    maker="openai",
    search="openai",
    responses=True,
    images=WEB_IMAGES,
    token_limit=NEW_LIMIT,
    call_id=".{1,40}",
)
_GEMINI = Vendor(
    "gemini",
    "https://generativelanguage.googleapis.com",
    "GEMINI_API_KEY",
    "GOOGLE_GEMINI_BASE_URL",
    "/v1beta",
    hosts=r"generativelanguage\.googleapis\.com",
    maker="google",
    search="google",
    images=f"{WEB_IMAGES}|image/hei[cf]",
    files="(audio|video|text)/.+|application/(pdf|json)",
)
_ANTHROPIC = Vendor(
    "anthropic",
    "https://api.anthropic.com",
    "ANTHROPIC_API_KEY",
    "ANTHROPIC_BASE_URL",
    "/v1",
    hosts=r"api\.anthropic\.com",
    maker="anthropic",
    search="anthropic",
    images=WEB_IMAGES,
)
# Any other server: what most of them take. Local ones hold every token to a schema, which would
# silently shut out the tools, and never show it to the model.
GENERIC = Vendor(CHAT, None, "", json_schema_with_tools=False, shows_schema=False)


def _local(name: str, port: int) -> Vendor:
    return GENERIC._replace(
        base_url=f"http://localhost:{port}",
        key_variable=f"{name}_API_KEY",
        url_variable=f"{name}_BASE_URL",
        default_path="/v1",
    )


def _place(*variables: str, default: str = "") -> str:
    """A project or a region, from the first of some variables that is set."""
    for variable in variables:
        if value := os.environ.get(variable, "").strip():
            if not re.fullmatch(r"[\w.:-]+", value, re.ASCII):
                raise UsageError(f"{variable} must be one name, such as my-project or us-east-1")
            return value
    return default


def _vertex_address() -> str:
    project = _place("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")
    region = _place("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION", default="global")
    hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
    host = hosts.get(region, f"{region}-aiplatform")
    return project and f"https://{host}.googleapis.com/v1/projects/{project}/locations/{region}"


def _bedrock_address() -> str:
    region = _place("AWS_REGION", "AWS_DEFAULT_REGION")
    return region and f"https://bedrock-mantle.{region}.api.aws"


_ON_VERTEX: dict[str, Any] = {
    "base_url": _vertex_address,
    "key_variable": "GOOGLE_OAUTH_ACCESS_TOKEN",
    "url_variable": None,
    "address_variable": "GOOGLE_CLOUD_PROJECT",
    "hosts": r"([\w-]+-)?aiplatform(\.\w+\.rep)?\.googleapis\.com",
    "cloud": "vertex",
}
_BEDROCK_URL = "AWS_BEDROCK_BASE_URL"
_ON_BEDROCK: dict[str, Any] = {
    "base_url": _bedrock_address,
    "key_variable": "AWS_BEARER_TOKEN_BEDROCK",
    "address_variable": "AWS_REGION",
    "hosts": r"bedrock-\w+\.[\w-]+\.(api\.aws|amazonaws\.com)",
    "cloud": "bedrock",
    "search": "",
}

VENDORS = {
    "openai": _OPENAI,
    "openai-chat": _OPENAI._replace(responses=False),
    "openai-responses": _OPENAI._replace(protocol=RESPONSES),
    "anthropic": _ANTHROPIC,
    "gemini": _GEMINI,
    "google": _GEMINI._replace(key_variable="GOOGLE_API_KEY"),
    "azure": _OPENAI._replace(
        base_url=None,
        key_variable="AZURE_OPENAI_API_KEY",
        url_variable="AZURE_OPENAI_ENDPOINT",
        default_path="/openai/v1",
        address_variable="AZURE_OPENAI_ENDPOINT",
        hosts=r".+\.(openai|cognitiveservices|services\.ai)\.azure\.(com|us|cn)",
    ),
    "vertex": _GEMINI._replace(**_ON_VERTEX, search="vertex"),
    "bedrock": GENERIC._replace(**_ON_BEDROCK, url_variable=_BEDROCK_URL, default_path="/v1"),
    "deepseek": Vendor(
        CHAT,
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        default_path="/v1",
        hosts=r"api\.deepseek\.com",
        files="",
        reasoning_with_calls=True,
        json_schema=False,
    ),
    "groq": Vendor(
        CHAT,
        "https://api.groq.com/openai/v1",
        "GROQ_API_KEY",
        hosts=r"api\.groq\.com",
        search="groq",
        files="",
        token_limit=NEW_LIMIT,
        echoes_reasoning=False,
        json_schema_with_tools=False,
    ),
    "mistral": Vendor(
        CHAT,
        "https://api.mistral.ai/v1",
        "MISTRAL_API_KEY",
        hosts=r"api\.mistral\.ai",
        files="application/pdf",
        document_url=True,
        seed="random_seed",
        call_id="[A-Za-z0-9]{9}",
        asks_for_usage=False,
        echoes_reasoning=False,
        user_after_result=False,
        json_schema_with_tools=False,
    ),
    "openrouter": Vendor(
        CHAT,
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        hosts=r"openrouter\.ai",
        search="openrouter",
        token_limit=NEW_LIMIT,
    ),
    "qwen": Vendor(
        CHAT,
        "https://dashscope-intl.aliyuncs.com/compatible-mode/v1",
        "DASHSCOPE_API_KEY",
        "DASHSCOPE_BASE_URL",
        hosts=r"dashscope(-\w+)?\.aliyuncs\.com",
        files="",
        json_schema=False,
    ),
    "ollama": _local("OLLAMA", 11434),
    "vllm": _local("VLLM", 8000),
    "llama.cpp": _local("LLAMA_CPP", 8080),
}

# Where a vendor serves some of its models in another way: a pattern of their names, and how.
_CHAT_ONLY = r"-(audio|search)\b"
BY_MODEL = {
    "openai": {_CHAT_ONLY: VENDORS["openai-chat"]},
    "azure": {_CHAT_ONLY: VENDORS["azure"]._replace(responses=False)},
    "vertex": {r"^claude-": _ANTHROPIC._replace(**_ON_VERTEX, urls=False)},
    "bedrock": {
        r"\banthropic\.": _ANTHROPIC._replace(
            **_ON_BEDROCK,
            url_variable="ANTHROPIC_BEDROCK_MANTLE_BASE_URL",
            default_path="/anthropic/v1",
            urls=False,
            json_schema=False,
        ),
        r"\b(openai\.(?!gpt-oss)|xai\.|google\.gemma-4)": _OPENAI._replace(
            **_ON_BEDROCK,
            protocol=RESPONSES,
            url_variable=_BEDROCK_URL,
            default_path="/openai/v1",
            maker="",
        ),
    },
}


def vendor_of(name: str, model: str) -> Vendor:
    """How the vendor of that name serves a model."""
    if name not in VENDORS:
        raise UsageError(f"unknown vendor {name!r}. The vendors: {', '.join(VENDORS)}")
    ways = BY_MODEL.get(name, {}).items()
    return next((way for pattern, way in ways if re.search(pattern, model)), VENDORS[name])
