"""The flow and the rules that bind one run: its agent's own, and its callers' rules."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from attrs import evolve

from covo_fsm.errors import InvalidArguments, UsageError
from covo_fsm.flows.graph import Graph
from covo_fsm.hooks.host import Host
from covo_fsm.messages import ToolCall
from covo_fsm.model import ToolSpec
from covo_fsm.rules.declaring import Rule
from covo_fsm.rules.footprint import Footprint
from covo_fsm.rules.keys import ANY_KEY, key_of
from covo_fsm.rules.rulebook import Rulebook
from covo_fsm.runtime.config import Config
from covo_fsm.sessions.records import MemoryRecord
from covo_fsm.tools.definition import Tool

STAGE = ""  # in a footprint; no rule has this name


def governor_of(host: Host, config: Config) -> "Governor | None":
    """A run's governor, if there is anything to govern."""
    if config.flow or config.rules or host.rulebooks or has_rules_below(config):
        return Governor(host, config)
    return None


def has_rules_below(config: Config) -> bool:
    """Whether a sub-agent has rules, which the caller's session must remember for."""
    agents = config.tools.agents
    return bool(agents) and any(agent.config.rules for agent in with_subagents(agents))


def with_subagents(agents: Iterable[Any]) -> list[Any]:
    """Some agents, and all that their tools can reach."""
    found = list(dict.fromkeys(agents))
    for agent in found:
        found += [each for each in dict.fromkeys(agent.tools.agents) if each not in found]
    return found


class Governor:
    """It knows which calls are governed, and how they bear on each other. See also `Passage`."""

    def __init__(self, host: Host, config: Config) -> None:
        self.graph: Graph | None = config.flow.graph if config.flow else None
        self.config = config  # in no stage
        self._host = host
        if self.graph:
            host.session.begin_in(self.graph.initial)
        self._keeper = keeper = host.keeper()
        self._own = rules = config.rules
        if rules and host.caller and keeper is not host:
            host.memory_prefix = f"{host.caller.known_as}/"
            self._own = Rulebook(evolve(rule, prefix=host.memory_prefix) for rule in rules)
            rules = Rulebook([*host.rulebooks.get(keeper, ()), *self._own])
        if rules:
            host.rulebooks = host.rulebooks | {keeper: rules}

    def concerns(self, name: str) -> bool:
        """Whether the flow or a rule has this tool."""
        if self.graph and name in self.graph.tools:
            return True
        return any(name in rules.by_tool for rules in self._host.rulebooks.values())

    def footprint(self, call: ToolCall) -> Footprint:
        """What a call may be judged by, and what it may change."""
        footprint = Footprint()
        if (tool := self.config.tools.get(call.name)) is None:
            return footprint
        if self.graph and call.name in self.graph.tools:
            footprint.add(STAGE, ANY_KEY, reads=True, writes=call.name in self.graph.movers)
        rulebooks = self._host.rulebooks.values()
        for rules in rulebooks:
            for rule in rules.by_tool.get(call.name, ()):
                footprint.add_rule(rule, [call.name], self._key(rule, tool, call))
        if tool.agent is not None:
            agents = with_subagents([tool.agent])
            names = {each.name for agent in agents for each in agent.tools}
            for rule in (rule for rules in rulebooks for rule in rules):
                footprint.add_rule(rule, names, ANY_KEY)
            for rule in (rule for agent in agents for rule in agent.config.rules):
                footprint.add_rule(rule, rule.tool_names, ANY_KEY)
        return footprint

    def _key(self, rule: Rule, tool: Tool, call: ToolCall) -> str:
        if isinstance(rule.same, str) and not self.config.middleware:  # which may change it
            with suppress(InvalidArguments, UsageError):
                return key_of(tool.value_of(rule.same, call.arguments))
        return ANY_KEY

    def owed(self, offered: Sequence[ToolSpec]) -> list[Rule]:
        """The agent's own `always` rules that stand in the way of an answer."""
        memory = self._keeper.session.memory
        return [
            rule
            for rule in self._own.demands
            if rule.stored_as in memory
            and any(each.name == tool.name for each in rule.tools for tool in offered)
        ]

    async def drop_debts(self, rules: Iterable[Rule]) -> None:
        """Forget what is owed, so that a model that will not pay cannot ruin the session."""
        news = MemoryRecord({rule.stored_as: None for rule in rules})
        await self._keeper.remember(lambda: [news])
