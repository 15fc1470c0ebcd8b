"""On random small flows and rules, `prove` says what the real engine does.

The engine is run on every sequence of calls, outcomes, signals and answers up to some length, and
`audit` judges each history. Sequences that leave a session as another did are not extended twice.
"""

import asyncio
import json
from itertools import count

from hypothesis import given
from hypothesis import strategies as st

from covo_fsm import Agent, AssistantMessage, CovoError, Flow, RunCancelled, UserMessage, tool
from covo_fsm.rules import always, at_most, audit, never, only
from covo_fsm.sessions import MessageRecord
from covo_fsm.testing import ScriptedProvider, call, prove

LONGEST = 4
NAMES, STAGES = "abc", ["s0", "s1", "s2"]
OUTCOMES = {"a": ("ok", "false", "break"), "b": ("ok", "break"), "c": ("ok", "break")}
REFUSALS = ("Refused by", *(f"{name} is not available" for name in NAMES))
PROMPT, ANSWER = UserMessage("Go."), AssistantMessage("Done.")


async def act(how: str):
    if how == "break":
        raise RuntimeError
    return how == "ok"


async def act_surely(how: str) -> str:
    return str(await act(how))


TOOLS = {name: tool(act if name == "a" else act_surely, name=name) for name in NAMES}
names = st.sampled_from(NAMES)
some = names | st.lists(names, min_size=2, max_size=2)
rules = st.one_of(
    st.builds(only, names, after=st.just("a")),
    st.builds(only, some, after=some),
    st.builds(never, some, after=some),
    st.builds(at_most, st.integers(0, 2), some),
    st.builds(always, names, after=some),
)


@st.composite
def agents(draw):
    flow, stages = Flow(), STAGES[: draw(st.integers(1, 3))]
    own = draw(st.sets(names, max_size=1))
    free = st.sampled_from([name for name in NAMES if name not in own])
    edges = {}
    for number, stage in enumerate(stages[1:]):  # so that each can be reached
        edges[stages[number], draw(free | st.just("go"))] = stage
    places = st.sampled_from(stages)
    edges = (
        draw(st.dictionaries(st.tuples(places, free | st.just("go")), places, max_size=3)) | edges
    )
    unused = {name for name in NAMES if name not in own} - {trigger for _, trigger in edges}
    for stage in stages:
        extra = draw(st.sets(free, max_size=1)) | (unused if stage == stages[-1] else set())
        flow.stage(stage, tools=[TOOLS[name] for name in sorted(extra)])
    for (source, trigger), dest in edges.items():
        if trigger == "go":
            flow.edge(source, dest, signal="go")
        else:
            flow.edge(source, dest, on=TOOLS[trigger], unknown=draw(places | st.just("stay")))
    enforced = draw(st.lists(rules, max_size=3, unique_by=lambda rule: rule.name))
    return Agent(flow=flow, tools=[TOOLS[name] for name in own], rules=enforced, max_corrections=0)


class Engine:
    """Makes one move at a time, each on a copy of the session that it starts from."""

    def __init__(self, agent, rule):
        self.agent, self.rule, self.ids = agent, rule, map(str, count())

    async def after(self, export, move):
        agent, id = self.agent, next(self.ids)
        await agent.import_session(id, export or [MessageRecord(PROMPT)])
        name, how = move
        replies = ["Done."] if name == "answer" else [call(name, how=how), RunCancelled()]
        options = {"session_id": id, "model": ScriptedProvider(replies)}
        try:
            await (agent.signal(id, "go") if name == "go" else agent.continue_run(**options))
        except CovoError as error:
            if name == "answer":  # it was refused, and a new prompt follows
                await agent.replace_history(id, lambda c: [*c.messages, PROMPT])
            elif not isinstance(error, RunCancelled):
                return None
        history = [m for m in await agent.history(id) if not m.text.startswith("[The app")]
        return await agent.export_session(id), history, (await agent.session(id)).stage

    async def search(self):
        """The length of the shortest sequence that breaks the rule, and all that was reached."""
        moves = [(n, how) for n in NAMES for how in OUTCOMES[n]] + [("go", ""), ("answer", "")]
        frontier, seen, reached = [""], set(), {"s0"}
        for length in range(1, LONGEST + 1):
            exports, frontier = frontier, []
            for export, move in ((export, move) for export in exports for move in moves):
                if (found := await self.after(export, move)) is None:
                    continue
                export, history, stage = found
                ran = [m for m in history if m.role == "tool" and not m.text.startswith(REFUSALS)]
                reached |= {stage, *(m.name for m in ran)}
                if audit([self.rule], history):
                    return length, None
                if (key := (stage, memory_in(export), self.own_memory(history, ran))) not in seen:
                    seen.add(key)
                    frontier.append(export)
        return None, (reached if not frontier else reached | {"more"})

    def own_memory(self, history, ran):
        """Enough of a history to tell all that the property may yet say."""
        named = [(m.name, m.text) for m in ran if m.name in self.rule.tool_names]
        if self.rule.kind == "always":
            return bool(audit([self.rule], [*history, ANSWER]))
        if self.rule.kind == "at_most":
            return len(named)
        return frozenset(named)


def memory_in(export):
    records = [json.loads(line) for line in export.splitlines()]
    memory = next((each["data"] for each in records if each["kind"] == "memory"), {})
    counts = {name: values[""] for name, values in memory.items()}
    return frozenset((name, min(n, 2) if type(n) is int else 1) for name, n in counts.items())


def outcome_of(agent, **goals):
    try:
        prove(agent, **goals)
    except AssertionError as failure:
        return str(failure)
    return None


@given(agents(), st.data())
def test_prove_agrees_with_the_engine(agent, data):
    enforced = list(agent.config.rules)  # a property is often near to one of these
    near = [never(each.tools) for each in enforced if each.kind == "only"]
    rule = data.draw(rules | st.sampled_from([*enforced, *near]) if enforced else rules)
    shortest, reached = asyncio.run(Engine(agent, rule).search())
    failure = outcome_of(agent, holds=[rule])
    length = failure and len(failure.splitlines()[2].split(" → "))
    assert shortest == (length if length and length <= LONGEST else None), failure
    for target in [*agent.config.flow.stages, *NAMES] if reached else ():
        if target in reached or "more" not in reached:
            assert (outcome_of(agent, reaches=[target]) is None) == (target in reached), target
