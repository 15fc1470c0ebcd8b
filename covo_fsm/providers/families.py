"""The families of models, and which settings each takes.

The facts are from the vendors' guides and SDKs, and from the profiles of Pydantic AI.
"""

import re
from typing import Literal, NamedTuple


class Family(NamedTuple):
    """Models that take the same requests. The defaults send every setting as it is given."""

    maker: str = ""
    efforts: str | None = None  # those that it takes; with "none", thinking can be turned off
    budgets: tuple[int, int] | None = None  # the least and the most tokens, if it takes a budget
    thinks: bool = False  # without being asked to
    sampling: Literal["always", "unless thinking", "never"] = "always"  # temperature and top_p
    one_sampler: bool = False  # it takes either of those, but not both
    stops: bool = True  # at a stop sequence
    forced_calls: bool = True
    json_schema: bool = True
    json_schema_with_tools: bool = True
    # OpenAI
    reasons: bool = False  # it gives encrypted reasoning, and takes no `max_tokens`
    # Anthropic
    strict_budget: bool = False  # one must be under `max_tokens`, and rules out a forced call
    max_tokens: int | None = None  # ours, if the user gives none; thinking comes out of it
    thinking_off: str = "disabled"
    binds_thinking: bool = False  # to the system prompt, the tools and the messages before it
    # Google
    signs_calls: bool = True  # on Vertex, others refuse a call's id too
    search_with_tools: bool = True


ANY = Family()

_GPT = Family(
    "openai",
    efforts="low medium high xhigh max",
    thinks=True,
    sampling="unless thinking",
    stops=False,
    reasons=True,
)
_CLAUDE_4 = Family(
    "anthropic",
    efforts="none",
    budgets=(1024, 55_000),
    sampling="unless thinking",
    one_sampler=True,
    strict_budget=True,
    max_tokens=64_000,
)
_CLAUDE_5 = Family(
    "anthropic", efforts="none low medium high xhigh max", sampling="never", max_tokens=64_000
)
_CLAUDE = _CLAUDE_5._replace(
    efforts="low medium high xhigh max", forced_calls=False, binds_thinking=True
)
_GEMINI_2 = Family(
    "google",
    efforts="none",
    json_schema_with_tools=False,
    signs_calls=False,
    search_with_tools=False,
)
_GEMINI = Family("google", efforts="low medium high")

_NO_MINOR = r"(?![-.]\d\b)"

# The first that matches counts. Each maker's last row is its newest, and takes all later names.
FAMILIES = {
    r"(chat)?gpt-?[34]|gpt-5-chat|gpt-audio": Family("openai", efforts=""),
    r"gpt-oss": Family("openai"),
    r"o[134]\b": _GPT._replace(efforts="low medium high"),
    r"gpt-5-pro": _GPT._replace(efforts="high"),
    r"gpt-5\.\d-pro": _GPT._replace(efforts="medium high xhigh"),
    r"gpt-5\.\d-chat": _GPT._replace(efforts="medium"),
    r"gpt-5(\.1)?-codex": _GPT._replace(efforts="low medium high"),
    r"gpt-5(?!\.\d)": _GPT._replace(efforts="minimal low medium high"),
    r"gpt-5\.1\b": _GPT._replace(efforts="none low medium high", thinks=False),
    r"gpt-5\.[234]": _GPT._replace(efforts="none low medium high xhigh", thinks=False),
    r"gpt-5\.5": _GPT._replace(efforts="none low medium high xhigh"),
    r"gpt-(5\.6|6-sol|6-luna|6\.1-terra)": _GPT._replace(efforts="none low medium high xhigh max"),
    r"gpt-\d": _GPT,
    rf"claude-(3|\w+-4([-.][01]\b|{_NO_MINOR}))": _CLAUDE_4._replace(
        json_schema=False, max_tokens=None
    ),
    r"claude-\w+-4[-.]5": _CLAUDE_4,
    r"claude-\w+-4[-.]6": _CLAUDE_4._replace(efforts="none low medium high max"),
    rf"claude-(\w+-4[-.][78]|(opus|sonnet)-5{_NO_MINOR})": _CLAUDE_5,
    rf"claude-(fable|mythos)-5{_NO_MINOR}": _CLAUDE_5._replace(efforts=_CLAUDE.efforts),
    r"claude-haiku-5[-.]5": _CLAUDE_5._replace(binds_thinking=True),
    r"claude-sonnet-5[-.]5": _CLAUDE._replace(
        efforts=_CLAUDE_5.efforts, thinking_off="between_tools"
    ),
    r"claude-": _CLAUDE,
    r"gemini-(1\.|2\.0)|gemma-[123]": _GEMINI_2._replace(efforts=""),
    r"gemini-2\.5-pro": _GEMINI_2._replace(efforts="", budgets=(128, 32_768)),
    r"gemini-2\.5-flash-lite": _GEMINI_2._replace(budgets=(512, 24_576)),
    r"gemini-2\.5": _GEMINI_2._replace(budgets=(1, 24_576)),
    r"gemini-3-pro": _GEMINI._replace(efforts="low high"),
    r"gemini-3(\.[156])?-flash": _GEMINI._replace(efforts="minimal low medium high"),
    r"gemini-4-(hydrogen|neon)": _GEMINI._replace(efforts="low medium high xhigh"),
    r"gemma-4": _GEMINI._replace(efforts="minimal high"),
    r"gemini-": _GEMINI,
}

# For a name that says nothing, such as an Azure deployment's, at the maker's own service.
NEWEST = {
    "openai": _GPT._replace(reasons=False),
    "anthropic": _CLAUDE,
    "google": _GEMINI,
}


def family_of(model: str, maker: str, is_makers_host: bool) -> Family:
    """The family that a model's name shows, when it is asked in the protocol of `maker`.

    At another's host, a family's name must begin the model's, less any prefix such as "openai/":
    a local model may be named after the one that it imitates.
    """
    start = r"\b" if is_makers_host else r"(^|[/.])"
    for pattern, family in FAMILIES.items():
        if re.search(f"{start}({pattern})", model, re.IGNORECASE):
            if family.maker == maker:
                return family
            # A gateway stands between, and translates the thinking itself.
            return family._replace(efforts=None, strict_budget=False)
    return NEWEST[maker] if is_makers_host else ANY
