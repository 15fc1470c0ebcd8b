"""How each vendor's own web search is turned on."""

from collections.abc import Callable
from typing import Any, NamedTuple

from covo_fsm.providers.families import Family
from covo_fsm.providers.vendors import CHAT, RESPONSES

Fields = dict[str, Any]

OPTIONS = ("allowed_domains", "max_uses")  # of `SearchSpec`


class Switch(NamedTuple):
    """One vendor's search, in one protocol."""

    fields: Callable[[Fields, Family], Fields]  # of a request, given the options that are set
    options: tuple[str, ...] = ()  # those that it follows
    models: str = ""  # a word in the name of each model that has it


def _anthropic(options: Fields, _: Family) -> Fields:
    # Later versions filter the results by running code, which older models and Vertex lack.
    return {"tools": [{"type": "web_search_20250305", "name": "web_search", **options}]}


def _responses(options: Fields, _: Family) -> Fields:
    tool: Fields = {"type": "web_search"}
    if domains := options.get("allowed_domains"):
        tool["filters"] = {"allowed_domains": domains}
    return {"tools": [tool], "max_tool_calls": options.get("max_uses")}


def _chat(*_: object) -> Fields:
    return {"web_search_options": {}}


def _vertex(*_: object) -> Fields:
    return {"tools": [{"googleSearch": {}}]}


def _gemini(_: Fields, family: Family) -> Fields:
    # Without this, it refuses a search beside functions. Vertex has no such field.
    config = {"includeServerSideToolInvocations": True} if family.search_with_tools else None
    return _vertex() | {"toolConfig": config}


def _openrouter(options: Fields, _: Family) -> Fields:
    tool: Fields = {"type": "openrouter:web_search"}
    if options:  # by default it may use the model's own search, which need not follow them
        tool["parameters"] = {"engine": "exa", **options}
    return {"tools": [tool]}


def _groq(options: Fields, _: Family) -> Fields:
    domains = options.get("allowed_domains")  # these models search without being asked to
    return {"search_settings": domains and {"include_domains": domains}}


# By `Vendor.search` and the protocol.
SWITCHES = {
    ("anthropic", "anthropic"): Switch(_anthropic, OPTIONS),
    ("openai", RESPONSES): Switch(_responses, OPTIONS),
    ("openai", CHAT): Switch(_chat, models="search"),
    ("google", "gemini"): Switch(_gemini),
    ("vertex", "gemini"): Switch(_vertex),
    ("openrouter", CHAT): Switch(_openrouter, OPTIONS),
    ("groq", CHAT): Switch(_groq, ("allowed_domains",), models="compound"),
}
