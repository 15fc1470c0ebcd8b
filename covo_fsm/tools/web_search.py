"""The web search that a provider runs on its own servers."""

import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, NoReturn

from covo_fsm.errors import UsageError
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.model import SearchSpec
from covo_fsm.tools.definition import Tool

DOMAIN = re.compile(r"[\w-]+(\.[\w-]+)+", re.ASCII)
OUT_OF_REACH = "WebSearch runs at the provider, so nothing here can call, check or count it"


class WebSearch(Tool):
    """In `tools=`, it turns on the provider's own search. The sources are a reply's `citations`.

    A model that has no search, or cannot follow an option, raises `UsageError`.

    Args:
        allowed_domains: The only sites to search, such as "python.org".
        max_uses: The most searches in one request to the model.
        enabled: Whether a turn has it, or a function of the context that says so.
    """

    def __init__(
        self,
        *,
        allowed_domains: Sequence[str] | None = None,
        max_uses: int | None = None,
        enabled: bool | Callable[[RunContext[Any]], bool | Awaitable[bool]] = True,
    ) -> None:
        if max_uses is not None and (type(max_uses) is not int or max_uses < 1):
            raise UsageError(f"max_uses is a whole number above 0, not {max_uses!r:.40}")
        super().__init__("web_search", "Search the web.", {}, _no_function, enabled=enabled)
        domains = None if allowed_domains is None else _domains(allowed_domains)
        self.spec = SearchSpec(self.name, self.description, self.parameters, domains, max_uses)

    def __repr__(self) -> str:
        return "WebSearch()"


def require_governable(tools: Iterable[Tool], by: str) -> None:
    """Raise `UsageError` for a search among these tools: `by` would only seem to govern it."""
    if any(isinstance(tool, WebSearch) for tool in tools):
        raise UsageError(f"{by}: {OUT_OF_REACH}. Use its enabled=, or a stage's tools")


def _domains(given: Sequence[str]) -> tuple[str, ...]:
    """An empty list is refused too: to a provider, it allows every site."""
    domains = tuple(given) if isinstance(given, list | tuple) else ()
    if not domains or not all(isinstance(d, str) and DOMAIN.fullmatch(d) for d in domains):
        raise UsageError(f'allowed_domains is a list such as ["python.org"], not {given!r:.80}')
    return domains


def _no_function() -> NoReturn:
    raise UsageError(OUT_OF_REACH)
