"""Hundreds of tools, of which the model is shown only those that it has looked for."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from covo_fsm import RunContext, Tool, ToolContext, ToolError, ToolProvider, Tools, UsageError, tool
from covo_fsm._support.callbacks import awaited

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W\d_]+")  # also within camelCase
ENDING = re.compile(r"(?<=\w{3})(ing|ed|ies|es|s|e|y)$")


class ToolSearch:
    """An extension that offers `search_tools`, and the tools that this has found in the session.

    Rules, permissions and `prove` know all of the tools from the start.

    Args:
        tools: The tools; or an extension that has only tools, such as `MCPTools`.
        max_results: How many tools one search finds.
        max_offered: How many of those found stay on offer. The ones found longest ago go first.
        name: The extension's name, and its key in `context.state`.
    """

    def __init__(
        self,
        tools: Iterable[Callable[..., Any]] | ToolProvider,
        *,
        max_results: int = 5,
        max_offered: int = 30,
        name: str = "tool_search",
    ) -> None:
        if not all(type(n) is int for n in (max_results, max_offered)) or not (
            0 < max_results <= max_offered
        ):
            raise UsageError("max_results is at least 1, and max_offered at least as many")
        self.name = name
        self._source: Any = tools if isinstance(tools, ToolProvider) else None
        self._tools = Tools(() if isinstance(tools, ToolProvider) else tools)
        for part in ("before_hooks", "after_hooks", "middleware", "lifecycle_hook"):
            if hasattr(self._source, part):  # it would be a guard that never runs
                raise UsageError(
                    f"ToolSearch takes an extension's tools alone, but this has {part}"
                )
        self._max_results = max_results
        self._max_offered = max_offered
        self._search = tool(self._find, name="search_tools")
        self._words: dict[Tool, Counter[str]] = {}

    async def init(self, agent: object) -> None:
        """Open the extension whose tools these are, if they are one's."""
        if self._source:
            await awaited(self._source.init(agent))
            self._tools = Tools(self._source.tools())

    async def dispose(self) -> None:
        """Close it."""
        if self._source:
            await awaited(self._source.dispose())

    def tools(self) -> list[Tool]:
        """All that a turn may have."""
        return [self._search, *self._tools]

    async def tools_for_turn(self, context: RunContext[Any]) -> list[Tool]:
        """The search, and what it has found."""
        if choose := getattr(self._source, "tools_for_turn", None):
            self._tools = Tools(await awaited(choose(context)))
        found = map(self._tools.get, context.state.get(self.name, ()))
        return [self._search, *filter(None, found)]

    async def _find(self, context: ToolContext[Any], query: str) -> dict[str, str]:
        """Find more tools, which you can then call. Use it when you have no tool for the task.

        Args:
            query: A few keywords for what the tool should do, or its name.
        """
        enabled = {spec.name for spec in await self._tools.enabled(context)}
        ranked = [each for each in self._ranked(query) if each.name in enabled]
        if not (best := ranked[: self._max_results]):
            raise ToolError("No tool matches. Try other words.")
        names = [each.name for each in best]
        earlier = [name for name in context.state.get(self.name, ()) if name not in names]
        context.state[self.name] = [*earlier, *names][-self._max_offered :]
        return {each.name: each.description.partition("\n")[0][:200] for each in best}

    def _ranked(self, query: str) -> list[Tool]:
        """Rare words count for more, as do those in a tool's name."""
        self._words = words = {t: self._words.get(t) or _words_of(t) for t in self._tools}
        scores = dict.fromkeys(words, 0.0)
        for word in list(dict.fromkeys(_stems(query)))[:50]:
            having = [each for each in words if word in words[each]]
            for each in having:
                scores[each] += math.log(1 + len(words) / len(having)) * (
                    1 + math.log(words[each][word])
                )
        if named := self._tools.get(query.strip()):
            scores[named] = math.inf
        return sorted(filter(scores.get, scores), key=lambda each: -scores[each])


def _words_of(tool: Tool) -> Counter[str]:
    parameters = " ".join(tool.parameters.get("properties", ()))
    return Counter(_stems(f"{tool.name} {tool.name} {tool.name} {tool.description} {parameters}"))


def _stems(text: str) -> list[str]:
    return [ENDING.sub("", word.lower()) for word in WORD.findall(text)]
