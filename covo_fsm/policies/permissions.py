"""Which tools may run."""

from collections.abc import Awaitable, Callable, Mapping
from fnmatch import fnmatchcase
from itertools import combinations
from typing import Any, Literal, get_args

from covo_fsm import Agent, ApprovalRequired, Deny, ToolContext, ToolHook, UsageError, WebSearch
from covo_fsm._support.callbacks import awaited

Permission = Literal["allow", "deny", "ask"]
Rule = Permission | Callable[[ToolContext[Any]], Permission | Awaitable[Permission]]


class ToolPermissions:
    """An extension that allows a call, denies it, or asks for a person's approval.

    `rules` maps a tool's name, or a pattern like "read_*", to a permission or to a function of the
    context that gives one. The name goes before the patterns, and those go in order. The rules also
    bind the agent's sub-agents. `default` is for its own tools that no rule names.

    Two of these in one agent each need a `name` of their own.
    """

    shareable = True

    def __init__(
        self,
        rules: Mapping[str, Rule] | None = None,
        *,
        default: Rule = "deny",
        name: str = "permissions",
    ) -> None:
        if not isinstance(rules, Mapping | None):
            raise UsageError("rules maps tool names to rules; for one function, use default=")
        self.name = name
        self._rules = dict(rules or {})
        self._default = default
        for key in self._rules:
            if not isinstance(key, str):
                raise UsageError(f"{name}: a rule's key is a tool's name, not {key!r:.60}")
        patterns = [key for key in self._rules if set(key) & set("*?[")]
        for earlier, later in combinations(patterns, 2):
            if earlier.endswith("*") and later.startswith(earlier[:-1]):
                raise UsageError(f"{name}: {later!r} can never apply; put it before {earlier!r}")
        for rule in (*self._rules.values(), default):
            if not callable(rule):
                self._checked(rule)

    def init(self, agent: object) -> None:
        """Nothing to set up."""

    async def after_init(self, agent: Agent[Any, Any]) -> None:
        """Raise `UsageError` for a rule that fits no tool: a mistyped denial would deny nothing."""
        tools = list(agent.tools)
        if self._unused([tool.name for tool in tools]):
            tools = await agent.reachable_tools()
        for search in (tool for tool in tools if isinstance(tool, WebSearch)):
            if any(fnmatchcase(search.name, key) for key in self._rules):
                raise UsageError(
                    f"{self.name}: no rule may fit {search.name}, which runs at the provider. "
                    "Use its enabled=; for all other tools, use default="
                )
        names = [tool.name for tool in tools]
        if agent.config.choose_tools and self._default == "deny":
            return  # the tools are not known yet, and a mistyped name lets nothing through
        for key in self._unused(names):
            raise UsageError(
                f"{self.name}: the rule for {key!r} fits no tool. "
                f"The tools: {', '.join(names) or 'none':.2000}"
            )

    def _unused(self, names: list[str]) -> list[str]:
        return [key for key in self._rules if not any(fnmatchcase(name, key) for name in names)]

    def dispose(self) -> None:
        """Nothing to clean up."""

    def before_hooks(self) -> list[ToolHook]:
        """The guard on every tool call."""
        return [self._permit]

    async def _permit(self, context: ToolContext[Any]) -> None:
        context.pass_down(guard=self._permit_in_subagent)
        await self._apply(context, self._default)

    async def _permit_in_subagent(self, context: ToolContext[Any]) -> None:
        await self._apply(context, "allow")

    async def _apply(self, context: ToolContext[Any], default: Rule) -> None:
        matching = (rule for key, rule in self._rules.items() if fnmatchcase(context.name, key))
        rule = self._rules.get(context.name) or next(matching, default)
        answer = rule(context) if callable(rule) else rule
        permission = self._checked(await awaited(answer))
        if permission == "deny":
            raise Deny(f"This call of {context.name} is not permitted.")
        if permission == "ask" and not context.approved:
            raise ApprovalRequired(f"{context.name} needs approval")

    def _checked(self, permission: object) -> object:
        if permission not in get_args(Permission):
            raise UsageError(f'{self.name}: a rule is "allow", "deny" or "ask", not {permission!r}')
        return permission
