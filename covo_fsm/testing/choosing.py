"""Tools that are known only once a function has chosen them, and the sub-agents among them."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any, cast

from covo_fsm._support.callbacks import awaited
from covo_fsm.agent import Agent
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.model import Provider
from covo_fsm.runtime.governor import with_subagents
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.session import Session
from covo_fsm.testing.switches import use_model
from covo_fsm.tools.collection import Tools
from covo_fsm.tools.definition import Tool


def joined(tools: Any, more: Sequence[Tool] | Callable[[RunContext[Any]], Sequence[Tool]]) -> Any:
    """Two values of `tools=` as one. Each is a list, or a function of the context."""

    async def choose(context: RunContext[Any]) -> list[Any]:
        lists = [await awaited(each(context)) if callable(each) else each for each in (tools, more)]
        return [*lists[0], *lists[1]]

    return choose if callable(tools) or callable(more) else [*tools, *more]


async def first_choice(agent: Agent[Any, Any], deps: Any) -> list[Tool]:
    """What an agent's function chooses for a new session, if it can tell outside a run."""
    if agent.config.choose_tools:
        with suppress(Exception):
            chosen = await agent.config.tools_for(Session(), deps)
            return [tool for tool in chosen if tool.name not in agent.tools]
    return []


async def reachable_tools(agent: Agent[Any, Any], deps: Any) -> list[Tool]:
    """As `agent.reachable_tools`, with that first choice and what lies below it."""
    tools = await agent.reachable_tools()
    for chosen in await first_choice(agent, deps):
        tools += [chosen, *(await chosen.agent.reachable_tools() if chosen.agent else ())]
    return tools


def tools_of_turn(context: RunContext[Any]) -> Tools:
    """The tools that a run has just now."""
    return cast(Run, context._host).config.tools


class SubAgents:
    """A hook that gives sub-agents, at any depth, the kit's model.

    Attributes:
        to_dispose: Those whose extensions were not open. No caller closes them, so the kit does.
    """

    def __init__(self, model: Provider) -> None:
        self.to_dispose: list[Agent[Any, Any]] = []
        self._model = model
        self._lent = ExitStack()

    def before_turn(self, context: RunContext[Any]) -> None:
        if agents := tools_of_turn(context).agents:
            context.pass_down(hook=self)
            self.take(agents)

    def take(self, agents: Sequence[Any]) -> None:
        """Lend the model to these, and to those below them."""
        for agent in with_subagents(agents):
            if agent.forced_model is not self._model:
                self._lent.enter_context(use_model(agent, self._model))
                self.to_dispose += [agent] if agent.extensions and not agent._opener.opened else []

    async def give_back(self) -> None:
        """Leave them as they were. They are not closed, since a factory may give them again."""
        with self._lent:
            while self.to_dispose:
                for error in await self.to_dispose.pop()._opener.close():
                    raise error
