"""What the picture of a flow and its rules shows, whatever its format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from textwrap import wrap
from typing import Any, Literal

from attrs import define, field

from covo_fsm.agent import Agent
from covo_fsm.diagrams.graph import Line, counted, shown
from covo_fsm.diagrams.tally import TOP, Tally
from covo_fsm.flows import Edge, Flow
from covo_fsm.flows.parts import STAY
from covo_fsm.hooks.chain import name_of
from covo_fsm.rules.case import RuleBroken
from covo_fsm.rules.declaring import Rule
from covo_fsm.tools.definition import Tool

# In characters. Mermaid would break a longer line on an arrow again.
BOX_WIDTH, ARROW_WIDTH = 44, 25
ASKS = Line("guard", "(needs approval)")
INDENT = "\N{NO-BREAK SPACE}" * 2


@define(eq=False)
class Node:
    """A box. `agent` names the sub-agent that it belongs to."""

    id: str
    kind: Literal["start", "stage", "tool", "agent", "note"]
    title: str
    lines: list[Line]
    agent: str
    mark: Literal["", "taken", "current"] = ""


@define
class Link:
    """An arrow. `count` is how often a trace took it, if a trace can tell."""

    source: Node
    dest: Node
    kind: Literal["tool", "handoff", "signal", "unknown", "rule", "plain"]
    label: list[Line] = field(factory=list)
    count: int | None = None
    is_mutual: bool = False


class Chart:
    """The boxes and arrows of one agent, and of the sub-agents that it can reach."""

    def __init__(
        self,
        flow: Flow | None,
        tools: Iterable[Tool],
        rules: Sequence[Rule],
        tally: Tally | None,
        current: str | None,
    ) -> None:
        self.nodes: list[Node] = []
        self.links: list[Link] = []
        self._is_traced = tally is not None
        self._tally = tally or Tally(())
        self._current = current
        self._subagents: dict[tuple[str, Agent[Any, Any]], Node] = {}
        self._handoffs: dict[tuple[Node, Node], Link] = {}
        own = _outside(flow, tools)
        if flow is None:
            self._add_tools(own, rules)
        else:
            self._add_flow(flow, TOP)
            if own:
                self._offer(self._node("note", "In every stage"), own)
            if rules:
                self._node("note", "Rules", self._rules(rules))
        if strays := [(move, n) for move, n in self._tally.moves.items() if move[0] == TOP]:
            note = self._node("note", "Moves that passed no edge here")
            for (_, source, trigger, dest, cause), count in strays:
                words = f"{shown(trigger or cause)}: {shown(source)} to {shown(dest)}"
                note.lines.append(Line("when", counted(words, count)))

    @property
    def notes(self) -> list[Node]:
        """The notes that no arrow touches, which stand apart from the rest."""
        callers = {link.source for link in self.links}
        return [node for node in self.nodes if node.kind == "note" and node not in callers]

    @property
    def groups(self) -> dict[str, list[Node]]:
        """The other boxes, by agent."""
        groups: dict[str, list[Node]] = {}
        notes = self.notes
        for node in self.nodes:
            if node not in notes:
                groups.setdefault(node.agent, []).append(node)
        return groups

    def _node(self, kind: Any, title: str, lines: Iterable[Line] = (), agent: str = TOP) -> Node:
        self.nodes.append(Node(f"n{len(self.nodes)}", kind, shown(title), list(lines), agent))
        return self.nodes[-1]

    # A flow

    def _add_flow(self, flow: Flow, agent: str, start: Node | None = None) -> None:
        start = start or self._node("start", "")
        graph = flow.graph
        nodes = {name: self._node("stage", name, agent=agent) for name in graph.stages}
        self.links.append(Link(start, nodes[graph.initial], "plain"))
        for name, stage in graph.stages.items():
            node = nodes[name]
            if (agent, name) == (TOP, self._current):
                node.mark = "current"
            elif (agent, name) in self._tally.visited:
                node.mark = "taken"
            node.lines += (Line("when", f"model {shown(name_of(m))}") for m in stage.models[:1])
            leaving = graph.leaving[name]
            self._offer(node, [tool for tool in stage.tools if tool.name not in leaving])
            for edges in leaving.values():
                self._call(node, edges[0].tool)
                for link in self._links(edges, nodes, agent):
                    if link.dest is node:
                        node.lines += link.label
                    else:
                        self._add_link(link)
            node.lines += _refused(self._tally.refusals.get((agent, name), {}))

    def _add_link(self, link: Link) -> None:
        """A handoff and its way back share an arrow, unless their labels or counts may differ."""
        if link.kind == "handoff" and not self._is_traced:
            self._handoffs[link.source, link.dest] = link
        back = self._handoffs.get((link.dest, link.source))
        if back and (back.kind, back.label) == (link.kind, link.label):
            back.is_mutual = True
        else:
            self.links.append(link)

    def _links(self, edges: list[Edge], nodes: dict[str, Node], agent: str) -> Iterator[Link]:
        """The edges of one trigger. Those to one stage share an arrow, as they do in a trace."""
        first = edges[0]

        def link(dest: str, kind: Any, title: str, lines: Iterable[Line] = ()) -> Link:
            cause = "tool" if kind == "handoff" else kind
            count = self._tally.moves.pop((agent, first.source, first.trigger, dest, cause), 0)
            style: Any = "when" if kind == "unknown" else "trigger"
            label = [Line(style, counted(title, count) if count else title), *lines]
            known = count if self._is_traced else None
            return Link(nodes[first.source], nodes[dest], kind, label, known)

        name = shown(first.trigger)
        title = {"tool": name, "signal": f"signal {name}", "handoff": "handoff"}[first.kind]
        asks = [ASKS] if first.tool and first.tool.options.needs_approval else []
        for dest in dict.fromkeys(edge.dest for edge in edges):
            lines = (line for edge in edges if edge.dest == dest for line in _hooks(edge, edges))
            yield link(dest, first.kind, title, [*asks, *dict.fromkeys(lines)])
        if first.unknown != STAY:
            yield link(first.unknown, "unknown", f"{title}: outcome unknown")

    # Tools, and the agents behind them

    def _add_tools(self, tools: list[Tool], rules: Sequence[Rule]) -> None:
        """With no flow, each tool that a rule names is a box, and the rule an arrow."""
        names = dict.fromkeys(name for rule in rules for name in rule.tool_names)
        nodes = {name: self._node("tool", name) for name in names}
        for rule in rules:
            label = list(self._rules([rule], "", ARROW_WIDTH))
            for name in dict.fromkeys(each.name for each in rule.tools):
                for earlier in dict.fromkeys(each.name for each in rule.after) or [name]:
                    if earlier == name:
                        nodes[name].lines += self._rules([rule])
                    else:
                        self.links.append(Link(nodes[earlier], nodes[name], "rule", label))
        refusals = Counter(self._tally.refusals.get((TOP, None), {}))
        for tool in tools:
            if node := nodes.get(tool.name):
                if tool.options.needs_approval:
                    node.lines.append(ASKS)
                node.lines += _refused({tool.name: refusals.pop(tool.name, 0)})
                self._call(node, tool)
        if (others := [tool for tool in tools if tool.name not in nodes]) or not nodes:
            note = self._node("note", "Other tools" if nodes else "Tools" if tools else "No tools")
            self._offer(note, others)
            note.lines += _refused(refusals)

    def _offer(self, node: Node, tools: list[Tool]) -> None:
        free = [tool.name for tool in tools if not tool.options.needs_approval]
        node.lines += _wrapped("text", ", ".join(free))
        for tool in tools:
            if tool.options.needs_approval:
                node.lines.append(Line("guard", f"{tool.name} {ASKS.text}"))
            self._call(node, tool)

    def _call(self, caller: Node, tool: Tool | None) -> None:
        if tool is None or tool.agent is None:
            return
        key = name, agent = tool.name, tool.agent
        if key not in self._subagents:
            flow = agent.config.flow
            node = self._node("agent", f"sub-agent {name}", agent=name if flow else TOP)
            self._subagents[key] = node  # first, since it may call itself
            self._offer(node, _outside(flow, agent.tools))
            node.lines += self._rules(agent.config.rules)
            node.lines += _refused(self._tally.refusals.get((name, None), {}))
            if flow:
                self._add_flow(flow, name, node)
        self.links.append(Link(caller, self._subagents[key], "plain"))

    def _rules(
        self, rules: Iterable[Rule], bullet: str = "\N{BULLET} ", width: int = BOX_WIDTH
    ) -> Iterator[Line]:
        for rule in rules:
            is_named = not rule.name.startswith(f"{rule.kind}(")
            words = f"{shown(rule.name)}: {rule}" if is_named else str(rule)
            yield from _wrapped("text", words, bullet, width)
            if count := self._tally.details[str(RuleBroken(rule))]:
                yield Line("refusal", counted(f"{INDENT}refused", count))


def _outside(flow: Flow | None, tools: Iterable[Tool]) -> list[Tool]:
    return [tool for tool in tools if flow is None or tool.name not in flow.graph.tools]


def _hooks(edge: Edge, siblings: list[Edge]) -> Iterator[Line]:
    def named(hook: object, otherwise: str) -> str:
        return shown(name_of(getattr(hook, "func", hook))).replace("<lambda>", otherwise)

    if edge.when:
        yield Line("when", f"when {named(edge.when, 'a condition holds')}")
    elif edge is not siblings[0]:
        yield Line("when", "otherwise")
    yield from (Line("guard", f"[{named(guard, 'a guard')}]") for guard in edge.guard)
    yield from (Line("callback", f"/ {named(after, 'a callback')}") for after in edge.after)


def _refused(counts: dict[str, int]) -> Iterator[Line]:
    return (Line("refusal", counted(f"{shown(t)} refused", n)) for t, n in counts.items() if n)


def _wrapped(kind: Any, text: str, bullet: str = "", width: int = BOX_WIDTH) -> Iterator[Line]:
    options: Any = {"break_long_words": False, "break_on_hyphens": False}
    indent = INDENT if bullet else ""
    text = " ".join(map(shown, text.split(" "))).strip()
    return (
        Line(kind, line) for line in wrap(bullet + text, width, **options, subsequent_indent=indent)
    )
