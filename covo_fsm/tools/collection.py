"""The tools of one agent."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from covo_fsm._support.callbacks import awaited
from covo_fsm.errors import InvalidArguments, UsageError
from covo_fsm.hooks.chain import name_of, require_takes
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.model import Provider, SearchSpec, ToolSpec
from covo_fsm.tools.definition import Tool, from_function


def functions(
    things: Any, what: str, arguments: int | None = None
) -> tuple[Callable[..., Any], ...]:
    """A list of functions that user code gave, checked."""
    if not isinstance(things, Iterable) or isinstance(things, str):
        raise UsageError(f"{what} must be a list, not {type(things).__name__}")
    listed = tuple(things)
    for thing in listed:
        if not callable(thing):
            raise UsageError(f"{what} must hold functions, not {thing!r:.60}")
        if arguments is not None:
            require_takes(thing, arguments, f"in {what}, {name_of(thing)}")
        elif isinstance(thing, type) and hasattr(thing, "name"):
            raise UsageError(f"{thing.__name__} is no tool; an extension goes in extensions=")
    return listed


class Tools:
    """Tools with distinct names, in order. Iterate for the tools, or index by name."""

    def __init__(self, tools: Iterable[Callable[..., Any]] = ()) -> None:
        self._by_name: dict[str, Tool] = {}
        for given in tools:
            tool = given if isinstance(given, Tool) else from_function(given)
            if tool.name in self._by_name:
                raise UsageError(f"there are two tools named {tool.name!r}")
            if tool.needs_self:
                raise UsageError(f"tool {tool.name!r} is a method: take it from an instance")
            self._by_name[tool.name] = tool
        self.agents = [tool.agent for tool in self if tool.agent is not None]
        self._specs = tuple(tool.spec for tool in self)
        self.search = next((spec for spec in self._specs if isinstance(spec, SearchSpec)), None)
        self.can_end_run = any(tool.options.ends_run for tool in self)
        self._all_enabled = all(tool.options.enabled is True for tool in self)

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def __getitem__(self, name: str) -> Tool:
        return self._by_name[name]

    def __contains__(self, tool: object) -> bool:
        if isinstance(tool, Tool):
            return self.get(tool.name) is tool
        return tool in self._by_name

    def __repr__(self) -> str:
        return f"Tools({list(self._by_name)})"

    def get(self, name: str) -> Tool | None:
        """The tool of this name, if there is one."""
        return self._by_name.get(name)

    def require_search(self, models: Iterable[Provider]) -> None:
        """Raise `UsageError` if there is a search here that one of these models cannot run."""
        if self.search is None or self[self.search.name].options.enabled is False:
            return
        functions = [spec for spec in self._specs if spec is not self.search]
        for model in models:
            if not hasattr(model, "accept_search"):
                raise UsageError(f"{name_of(model)} cannot run WebSearch: it has no accept_search")
            model.accept_search(self.search, functions)

    async def enabled(self, context: RunContext[Any]) -> tuple[ToolSpec, ...]:
        """What a model is offered now."""
        if self._all_enabled:
            return self._specs
        return tuple([tool.spec for tool in self if await _is_enabled(tool, context)])

    def was_offered(self, name: str, offered: tuple[ToolSpec, ...] | None) -> bool:
        """Whether a request had this function. `None` stands for a request that had them all."""
        if self.search and name == self.search.name:
            return False
        if offered is None or offered is self._specs:
            return name in self._by_name
        return name in self._by_name and any(spec.name == name for spec in offered)

    async def available(
        self, name: str, context: RunContext[Any], offered: tuple[ToolSpec, ...] | None
    ) -> Tool:
        """The tool, if it was offered and is still enabled. Or else `InvalidArguments`."""
        if self.was_offered(name, offered):
            tool = self._by_name[name]
            if self._all_enabled or await _is_enabled(tool, context):
                return tool
        names = [s.name for s in await self.enabled(context) if self.was_offered(s.name, offered)]
        raise InvalidArguments(
            f"There is no tool named {name[:100]!r}. The tools are: {', '.join(names) or 'none'}."
        )


async def _is_enabled(tool: Tool, context: RunContext[Any]) -> bool:
    option = tool.options.enabled
    return bool(await awaited(option(context)) if callable(option) else option)
