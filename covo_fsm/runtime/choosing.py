"""Tools that are chosen anew for each turn."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.log import log
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.tools.collection import functions
from covo_fsm.tools.definition import Tool


class Chooser(NamedTuple):
    """A function of the context that gives a turn some tools, in place of its owner's `usual`."""

    owner: str
    choose: Callable[[RunContext[Any]], Any]
    usual: Collection[Tool]
    is_own: bool = False  # the application's, and not an extension's


async def chosen_tools(
    tools: Iterable[Tool], choosers: Sequence[Chooser], context: RunContext[Any]
) -> list[Any]:
    """The tools, or the functions to make into tools, that a turn has.

    An extension may pass on a server's tools. A new one must not take another tool's name, nor
    fail every run by trying to, so it is left out.
    """
    usual = [tool for chooser in choosers for tool in chooser.usual]
    replaced = set(usual)
    chosen: list[Any] = [tool for tool in tools if tool not in replaced]
    new: list[tuple[str, Any]] = []
    for owner, choose, had, is_own in choosers:
        names = {tool.name for tool in had}
        for tool in functions(await awaited(choose(context)), f"what {owner} returns"):
            chosen.append(tool)
            if not is_own and _name(tool) not in names:
                new.append((owner, tool))
    uses = Counter(map(_name, (*chosen, *usual))) if new else Counter()
    for owner, tool in new:
        if uses[_name(tool)] > 1:
            chosen.remove(tool)
            _warn_once(owner, _name(tool))
    return chosen


def _name(tool: Any) -> object:
    return tool.name if isinstance(tool, Tool) else getattr(tool, "__name__", id(tool))


@lru_cache(maxsize=256)
def _warn_once(owner: str, name: object) -> None:
    log.warning("%r of %s is left out: the agent has another tool of that name", name, owner)
