"""On random small flows and rules, `prove` says what the real engine does.

The engine is run on every sequence of calls, outcomes, signals and answers up to some length, and
`audit` judges each history. Sequences that leave a session as another did are not extended twice.
"""

import asyncio
import json
from itertools import count, pairwise

import pytest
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


def any_rule(random):
    def some():
        return random.sample(NAMES, random.choice([1, 1, 1, 2]))

    kind = random.choice([only, only, never, always, at_most])
    return at_most(random.randint(0, 2), some()) if kind is at_most else kind(some(), after=some())


def any_agent(random):
    flow, stages = Flow(), STAGES[: random.randint(1, 3)]
    own = random.sample(NAMES, random.randint(0, 2))
    free = [name for name in NAMES if name not in own]
    ends = [(random.choice(stages), random.choice(stages)) for _ in range(random.randint(0, 3))]
    ends += pairwise(stages)  # so that each can be reached
    edges = {(source, random.choice([*free, "go"])): dest for source, dest in ends}
    for stage in stages:
        extra = free if stage == stages[-1] else random.sample(free, random.randint(0, 1))
        flow.stage(stage, tools=[TOOLS[name] for name in extra])
    for (source, trigger), dest in edges.items():
        if trigger == "go":
            flow.edge(source, dest, signal="go")
        else:
            flow.edge(source, dest, on=TOOLS[trigger], unknown=random.choice([*stages, "stay"]))
    enforced = {rule.name: rule for rule in map(any_rule, [random] * random.randint(0, 3))}
    tools = [TOOLS[name] for name in own]
    return Agent(flow=flow, tools=tools, rules=enforced.values(), max_corrections=0)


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


@pytest.mark.usefixtures("quiet_log")
@given(st.randoms(use_true_random=True))
def test_prove_agrees_with_the_engine(random):
    agent = any_agent(random)
    rule = random.choice([*agent.config.rules, any_rule(random), any_rule(random)])
    shortest, reached = asyncio.run(Engine(agent, rule).search())
    failure = outcome_of(agent, holds=[rule])
    length = failure and len(failure.splitlines()[2].split(" → "))
    assert shortest == (length if length and length <= LONGEST else None), failure
    for target in [*agent.config.flow.stages, *NAMES] if reached else ():
        if target in reached or "more" not in reached:
            assert (outcome_of(agent, reaches=[target]) is None) == (target in reached), target
