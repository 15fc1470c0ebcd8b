"""All that an agent is told about how to run, as one frozen value."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import time
from typing import Any, Self

from attrs import evolve, field, frozen

from covo_fsm._support.json import is_large, json_copy
from covo_fsm._support.threads import off_loop_if
from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow, Stage
from covo_fsm.hooks.chain import LifecycleChain, Pair, name_of
from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.hooks.extensions import Extension, Middleware
from covo_fsm.hooks.host import Host, PassedDown
from covo_fsm.machine.events import Custom
from covo_fsm.machine.table import PHASES, TOOL
from covo_fsm.messages import Message
from covo_fsm.model import ModelSettings, Provider, ToolSpec
from covo_fsm.rules.rulebook import Rulebook
from covo_fsm.runtime.choosing import Chooser, chosen_tools
from covo_fsm.sessions.session import Session
from covo_fsm.sessions.store import Store
from covo_fsm.tools.collection import Tools
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.execution import Execution, Surroundings
from covo_fsm.tools.output import OutputShape

Owned = tuple[tuple[str, Callable[..., Any]], ...]  # functions, each with its extension's name


@frozen(kw_only=True, eq=False)
class Config:
    """An agent's options. Opening it, `evolve` and a run's own options each make a changed copy.

    The first group of fields has the arguments of `Agent`, checked.
    """

    models: tuple[Provider, ...]
    system_prompt: str | Callable[[RunContext[Any]], Any] | None
    tools: Tools
    extensions: tuple[Extension, ...]
    hooks: tuple[object, ...]
    middleware: tuple[Middleware, ...]
    flow: Flow | None
    rules: Rulebook
    store: Store
    settings: ModelSettings
    output_type: Any
    validate_output: Callable[[Any], object] | None
    max_turns: int
    max_retries: int
    max_corrections: int
    max_parallel_tools: int
    tool_timeout: float | None
    tools_on_calling_thread: bool | None

    choose_tools: Callable[[RunContext[Any]], Any] | None  # if `tools` was given as a function

    # Made from `hooks` and `output_type`.
    chain: LifecycleChain[Any]
    output: OutputShape | None

    # Only extensions have these. They add to `tools`, `middleware` and `chain` too.
    tool_hooks: tuple[Pair, ...] = ()
    prompt_suffixes: Owned = ()
    transforms: Owned = ()
    snapshot_sources: Owned = ()
    added_tools: tuple[Tool, ...] = ()  # those in `tools` that are the flow's or an extension's
    tool_choosers: tuple[Chooser, ...] = ()

    # What one run has chosen, which wins over what a stage does.
    run_models: tuple[Provider, ...] = ()
    run_settings: ModelSettings | None = None
    asks_no_other_model: bool = False  # not even in an aside, as under `forced_model`

    # In a stage of the flow. `tools` still has those of all stages.
    stage: Stage | None = None
    stage_tools: Tools | None = None
    _stages: dict[str, "Config"] = field(factory=dict, init=False, repr=False)

    def for_run(
        self, models: tuple[Provider, ...] = (), settings: ModelSettings | None = None, **rest: Any
    ) -> Self:
        """A copy with a run's own options."""
        rest |= {"models": models or self.models, "settings": _overlaid(self.settings, settings)}
        config = evolve(self, run_models=models, run_settings=settings, **rest)
        return config._with_tools([*config.tools, *self.added_tools]) if "tools" in rest else config

    @property
    def choosers(self) -> Sequence[Chooser]:
        """Whatever chooses tools anew for each turn."""
        if self.choose_tools is None:
            return self.tool_choosers
        own = [tool for tool in self.tools if tool not in self.added_tools]
        return [Chooser("tools", self.choose_tools, own, is_own=True), *self.tool_choosers]

    async def chosen_tools(self, context: RunContext[Any]) -> list[Any]:
        """The tools, or the functions to make into tools, that a turn has."""
        return await chosen_tools(self.tools, self.choosers, context)

    def with_chosen(self, tools: Iterable[Any]) -> Self:
        """A copy with what `chosen_tools` gave."""
        config = evolve(self, choose_tools=None, tool_choosers=())._with_tools(tools)
        config.require_search()
        return config

    def _with_tools(self, given: Iterable[Any]) -> Self:
        """What is checked as an agent opens is checked for these too."""
        tools = Tools(given)
        self.rules.check(tools, may_be_absent=True)
        if self.flow:
            below = (tool for agent in tools.agents for tool in agent.tools)
            require_apart(self.flow, below)
        return evolve(self, tools=tools)

    async def tools_for(self, session: Session, deps: Any) -> Tools:
        """The tools that the session's next turn would have."""
        if not self.choosers:
            return self.tools
        return Tools(await self.chosen_tools(RunContext(Host(session, deps, 0))))

    def in_stage(self, name: str | None) -> "Config":
        """A copy for a stage of the flow, or for the first. Without such a stage, this one."""
        graph = self.flow.graph if self.flow else None
        if graph is None or (stage := graph.stages.get(name or graph.initial)) is None:
            return self
        if stage.name not in self._stages:
            own = [tool for tool in self.tools if tool.name not in graph.tools]
            self._stages[stage.name] = evolve(
                self,
                stage=stage,
                stage_tools=Tools([*own, *graph.offers[stage.name]]),
                models=self.run_models or stage.models or self.models,
                settings=_overlaid(self.settings, stage.settings, self.run_settings),
            )
        return self._stages[stage.name]

    @property
    def on_offer(self) -> Tools:
        """The tools that a request may have."""
        return self.tools if self.stage_tools is None else self.stage_tools

    def is_locked(self, name: str) -> bool:
        """Whether this is a tool of the flow's other stages."""
        return self.stage_tools is not None and name not in self.stage_tools and name in self.tools

    def with_flow_tools(self) -> Self:
        """A copy whose `tools` has the flow's too."""
        if self.flow is None:
            return self
        require_apart(self.flow, self.tools)
        return self.with_more_tools(self.flow.graph.tools)

    def with_more_tools(self, more: Iterable[Tool]) -> Self:
        """A copy with tools that are not the agent's own, and that a run's `tools` leave alone."""
        added = tuple(tool for tool in more if tool not in self.tools)
        tools = Tools([*self.tools, *added])
        return evolve(self, tools=tools, added_tools=self.added_tools + added)

    def with_tools_of_rules(self) -> Self:
        """A copy that knows the tools which its rules have. A function may choose any of them."""
        if self.choose_tools is None:
            return self
        given = (each for rule in self.rules for each in rule.tools + rule.after if each.tool)
        below = {tool.name for agent in self.tools.agents for tool in agent.tools}
        known = {each.name: each.tool for each in given if each.name not in self.tools}
        more: Any = (tool for name, tool in known.items() if name not in below)
        return evolve(self, tools=Tools([*more, *self.tools]))

    def bound_by(self, bindings: list[PassedDown]) -> Self:
        """A copy for a sub-agent, with what its callers have passed down."""
        if not bindings:
            return self
        hooks = [each.hook for each in bindings if each.hook is not None]
        guards = (Pair(name_of(each.guard), (each.guard,), ()) for each in bindings if each.guard)
        return evolve(
            self,
            chain=LifecycleChain([*hooks, self.chain]),
            tool_hooks=(*guards, *self.tool_hooks),
            middleware=(*self.middleware, *filter(None, (each.middleware for each in bindings))),
        )

    async def admit(
        self, context: ToolContext[Any], offered: tuple[ToolSpec, ...] | None = None
    ) -> Execution:
        """Find a call's tool among those `offered`, and validate it. Raises `InvalidArguments`."""
        tools = self.on_offer
        if self.is_locked(context.name):
            tools, offered = self.tools, None  # an earlier call of the reply may have unlocked it
        tool = await tools.available(context.name, context, offered)
        around = self.tool_hooks, self.middleware, self.tool_timeout, self.tools_on_calling_thread
        validate = partial(Execution, tool, context, Surroundings(*around))
        return await off_loop_if(is_large(context.arguments), validate)

    def require_sendable(self, message: Message) -> None:
        """Raise `UnsupportedContent` unless every model can take this message."""
        for model in self.models:
            if accept := getattr(model, "accept", None):
                accept(message)

    def require_search(self) -> None:
        """Raise `UsageError` unless every model can run the `WebSearch` that it would be given."""
        if self.tools.search:
            for config in map(self.in_stage, self.flow.stages) if self.flow else [self]:
                config.on_offer.require_search(config.models)

    def output_of(self, text: str) -> Any:
        """An answer as the caller gets it. Raises `InvalidOutput`."""
        return text if self.output is None else self.output.parse(text)

    def snapshots(self, context: RunContext[Any]) -> list[Custom]:
        """What the extensions tell a new listener."""
        header: Any = {"run_id": context.run_id, "session_id": context.session_id}
        events = []
        for owner, source in self.snapshot_sources:
            for item in source(context) or ():
                match item:
                    case Custom(name=str(name), data=data) | (str(name), data):
                        events.append(Custom(name, json_copy(data), timestamp=time(), **header))
                    case _:
                        raise UsageError(
                            f"{owner}.snapshot_events must give Custom events or (name, data) "
                            f"pairs, not {item!r:.60}"
                        )
        return events

    def hook_names(self) -> dict[str, tuple[str, ...]]:
        """The owners of the hooks behind each name in the table, in the order that they run."""
        own = [Pair(tool.name, tool.options.before, tool.options.after) for tool in self.tools]
        hooked = {**self.chain.phases, TOOL: (*own, *self.tool_hooks)}
        names = {}
        for phase in PHASES:
            pairs = hooked.get(phase, ())
            names[phase.guard] = tuple(pair.owner for pair in pairs if pair.before)
            if phase.callback:
                names[phase.callback] = tuple(p.owner for p in reversed(pairs) if p.after)
        asking = [tool.name for tool in self.tools if tool.options.needs_approval]
        names[TOOL.guard] += tuple(f"{name} (needs_approval)" for name in asking)
        names["middleware"] = tuple(map(name_of, self.middleware))
        names["transform_context"] = tuple(owner for owner, _ in self.transforms)
        return names


def require_apart(flow: Flow, others: Iterable[Tool]) -> None:
    """Raise `UsageError` if there is a second way to a tool of the flow."""
    for tool in others:
        if tool.name in flow.graph.tools:
            raise UsageError(
                f"the tool {tool.name!r} is in the flow, so it cannot also be one of the agent's "
                "own, or of a sub-agent: it would run in any stage"
            )


def _overlaid(settings: ModelSettings, *others: ModelSettings | None) -> ModelSettings:
    for other in others:
        settings = settings if other is None else settings.overlay(other)
    return settings
