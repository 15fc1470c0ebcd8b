"""An agent as a graph that has every move of the real one, and some more where data decides.

Each rule is a counter, and a lower count always allows more:

    only              1 until an earlier call has succeeded, and then 0
    never, at_most    the calls that may have happened
    always            1 while it is owed

Where a rule looks at data, it is taken to go whichever way leaves the counter lower.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

from covo_fsm.agent import Agent
from covo_fsm.flows.parts import STAY
from covo_fsm.hooks.chain import name_of
from covo_fsm.rules import Rule
from covo_fsm.rules.selection import Selection
from covo_fsm.testing.goals import may_return_false
from covo_fsm.tools.definition import Tool

Ending = Literal["returned", "false", "unknown"]  # a call that did not happen changes nothing
Counter = tuple[str, str]  # the name that a rule is stored under, and its kind
SAID = {"returned": "", "false": " returns False", "unknown": " (outcome unknown)"}


class Place(NamedTuple):
    """A stage, and the calls of sub-agents that are under way, the outermost first."""

    stage: str | None
    inside: tuple[Tool, ...] = ()


class Move(NamedTuple):
    """One thing that can happen in a place.

    A call starts and ends in one move, but a sub-agent's has that agent's own calls in between.

    Attributes:
        needs: Counters, each with the limit that it must be under.
        doubts: What might refuse it in truth, or choose another edge.
    """

    words: str
    dest: Place
    starts: str = ""  # a tool's name
    ends: str = ""
    ending: Ending = "returned"
    approved: bool = False
    ends_run: Literal["answer", "failure"] | None = None
    needs: tuple[tuple[Counter, int], ...] = ()
    adds: tuple[Counter, ...] = ()
    clears: tuple[Counter, ...] = ()
    doubts: tuple[str, ...] = ()


class World:
    """The moves from each place, made as they are first asked for.

    Attributes:
        highest: For each counter, the count above which nothing changes.
    """

    def __init__(self, agent: Agent[Any, Any], known: Sequence[Tool]) -> None:
        self._agent = agent
        self._known = known
        self._graph = graph = agent.config.flow.graph if agent.config.flow else None
        self.start = Place(graph.initial if graph else None)
        self.highest: dict[Counter, int] = {}
        self._own = [tool for tool in agent.tools if not graph or tool.name not in graph.tools]
        self._doubts: dict[Agent[Any, Any], tuple[str, ...]] = {}
        self._moves: dict[Place, list[Move]] = {}
        self._calls: dict[tuple[tuple[Tool, ...], Tool], tuple[list[Move], list[Move]]] = {}

    def moves(self, place: Place) -> list[Move]:
        """All that can happen next, if the counters allow."""
        if place not in self._moves:
            self._moves[place] = [*self._of_model(place), *self._signals(place)]
        return self._moves[place]

    def _of_model(self, place: Place) -> Iterator[Move]:
        stage, inside = place
        if inside:  # its flow starts afresh with each call, so any order may come of it
            offered = list(inside[-1].agent.tools)
            outside = Place(stage, inside[:-1])
            for end in self._halves(outside.inside, inside[-1])[1]:
                yield from self._moved(end._replace(words=f"end of {end.words}"), outside)
        else:
            offered = [*self._own, *(self._graph.offers[stage] if self._graph and stage else ())]
            yield from self._ends_of_run(place, offered)
        for tool in offered:
            if tool.options.enabled is not False:
                yield from self._calls_of(tool, place)
        for tool in self._choosable(inside[-1].agent if inside else self._agent):
            for move in self._calls_of(tool, place):
                doubt = f"a function given as tools=, if it chooses {tool.name}"
                yield move._replace(doubts=(*move.doubts, doubt))

    def _choosable(self, agent: Agent[Any, Any]) -> list[Tool]:
        """An agent whose tools a function chooses may get any that another agent has."""
        if agent.config.choose_tools is None:
            return []
        others = (tool for tool in self._known if tool.name not in agent.tools)
        return [tool for tool in others if tool.agent is None]

    def _calls_of(self, tool: Tool, place: Place) -> Iterator[Move]:
        starts, ends = self._halves(place.inside, tool)
        guards = self._graph.guards(place.stage, tool.name) if self._graph else ()
        if guards and not place.inside:
            doubts = tuple(f"the guard {name_of(guard)}" for guard in guards)
            starts = [start._replace(doubts=start.doubts + doubts) for start in starts]
        # An agent that is called from within itself can do nothing that it could not do outside.
        if tool.agent not in (None, self._agent, *(each.agent for each in place.inside)):
            inside = Place(place.stage, (*place.inside, tool))
            yield from (start._replace(dest=inside) for start in starts)
            return
        for start, end in product(starts, ends):
            words = start.words + SAID[end.ending]
            whole = start._replace(words=words, ends=end.ends, ending=end.ending, clears=end.clears)
            yield from self._moved(whole, place)

    def _moved(self, end: Move, place: Place) -> Iterator[Move]:
        """The end of a call, once for each stage that it may lead to."""
        graph, stage = self._graph, place.stage
        edges = graph.leaving[stage].get(end.ends) if graph and stage and not place.inside else None
        if not edges:
            yield end._replace(dest=place)
        elif end.ending == "unknown":
            yield end._replace(dest=place if edges[0].unknown == STAY else Place(edges[0].unknown))
        else:
            doubts = end.doubts + (f"when= on {end.ends}",) * any(edge.when for edge in edges)
            for edge in edges:
                if edge.when or end.ending == "returned":
                    yield end._replace(dest=Place(edge.dest), doubts=doubts)
                if not edge.when and end.ending == "returned":
                    return
            yield end._replace(dest=place, doubts=doubts)

    def _signals(self, place: Place) -> Iterator[Move]:
        """One may come while a sub-agent waits for an approval, too."""
        leaving = self._graph.leaving[place.stage] if self._graph and place.stage else {}
        for edge in (edge for edges in leaving.values() for edge in edges if edge.kind == "signal"):
            doubts = [f"the guard {name_of(guard)}" for guard in edge.guard]
            doubts += [f"when= on {edge.trigger}"] * bool(edge.when)
            dest = Place(edge.dest, place.inside)
            yield Move(f"signal {edge.trigger}", dest, doubts=tuple(doubts))

    def _ends_of_run(self, place: Place, offered: Sequence[Tool]) -> Iterator[Move]:
        certain = {tool.name for tool in offered if tool.options.enabled is True}
        if _chooses_tools(self._agent):
            certain = set()
        debts = self._agent.config.rules.demands
        binding = (rule for rule in debts if any(each.name in certain for each in rule.tools))
        needs = tuple((self._counter(rule), 1) for rule in binding)
        yield Move("answer", place, ends_run="answer", needs=needs)
        if debts:
            dropped = tuple(map(self._counter, debts))
            yield Move("the run fails over a debt", place, ends_run="failure", clears=dropped)

    def _counter(self, rule: Rule, prefix: str = "") -> Counter:
        counter = prefix + rule.name, rule.kind
        self.highest[counter] = max(self.highest.get(counter, 1), rule.limit)
        return counter

    def _halves(self, inside: tuple[Tool, ...], tool: Tool) -> tuple[list[Move], list[Move]]:
        """The ways for a call to start, and to end, in whatever stage."""
        if (inside, tool) not in self._calls:
            owners = [("", self._agent), *((f"{t.agent.known_as}/", t.agent) for t in inside)]
            rules = [
                (self._counter(rule, prefix), rule)
                for prefix, agent in owners
                for rule in agent.config.rules.by_tool.get(tool.name, ())
            ]
            if (owner := owners[-1][1]) not in self._doubts:
                self._doubts[owner] = tuple(_around_calls(owner, bool(inside)))
            starts = [
                s._replace(doubts=s.doubts + self._doubts[owner]) for s in _starts(tool, rules)
            ]
            self._calls[inside, tool] = starts, list(_ends(tool, rules))
        return self._calls[inside, tool]


def _chooses_tools(agent: Agent[Any, Any]) -> bool:
    extensions = (hasattr(each, "tools_for_turn") for each in agent.extensions)
    return agent.config.choose_tools is not None or any(extensions)


def _around_calls(agent: Agent[Any, Any], is_inner: bool) -> Iterator[str]:
    """What may refuse any call of an agent, and is no part of the graph."""
    guards = agent.hook_names_sync()
    for place in ("before_tool_batch", "before_tool", "middleware"):
        yield from (name for name in guards[place] if name.partition(" ")[0] not in agent.tools)
    if is_inner and (agent.config.flow or agent.config.rules.demands):
        yield f"the flow and the always rules of {agent.known_as}"


def _names(selection: Selection, tool: Tool, surely: bool = False) -> bool:
    return any(each.name == tool.name and not (surely and each.predicates) for each in selection)


def _starts(tool: Tool, rules: list[tuple[Counter, Rule]]) -> Iterator[Move]:
    needs: dict[str, list[tuple[Counter, int]]] = {"deny": [], "ask": []}
    adds, doubts = set(), []
    for counter, rule in rules:
        # With `same`, the model can give a new key each time. It must still have met an `only`.
        has_keys = rule.same is not None and rule.kind in ("never", "at_most")
        if rule.kind != "only" and _names(rule.remembered, tool, surely=True) and not has_keys:
            adds.add(counter)
        if rule.kind != "always" and _names(rule.tools, tool, surely=True):
            needs[rule.otherwise].append((counter, 1 if rule.kind == "only" else rule.limit))
        if rule.looks_at_data:
            doubts.append(f"the rule {rule.name}")
    doubts += [f"the guard {name_of(guard)}" for guard in tool.options.before]
    start = Move(tool.name, Place(None), tool.name, adds=tuple(adds), doubts=tuple(doubts))
    if tool.options.needs_approval is not True:
        yield start._replace(needs=(*needs["deny"], *needs["ask"]))
    if tool.options.needs_approval is True or needs["ask"]:
        words = f"{tool.name} (approved)"
        yield start._replace(words=words, approved=True, needs=tuple(needs["deny"]))


def _ends(tool: Tool, rules: list[tuple[Counter, Rule]]) -> Iterator[Move]:
    endings: list[Ending] = ["returned", "false", "unknown"]
    for ending in endings:
        if ending == "false" and not may_return_false(tool):
            continue
        clears = tuple(
            counter
            for counter, rule in rules
            if rule.kind in ("only", "always")
            and _names(rule.after if rule.kind == "only" else rule.tools, tool)
            and (ending == "returned" or (ending == "false" and rule.where))
        )
        yield Move(tool.name + SAID[ending], Place(None), "", tool.name, ending, clears=clears)
