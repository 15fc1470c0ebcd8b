"""Hypothesis strategies for traces, scripts, histories and faults."""

from typing import Any, get_args

from attrs import evolve

from covo_fsm._support.extras import needs
from covo_fsm.errors import IllegalTransition, ProviderError
from covo_fsm.machine import events as e
from covo_fsm.machine.dispatch import TRIGGERS, take_now
from covo_fsm.machine.lifecycle import Lifecycle
from covo_fsm.machine.position import Position
from covo_fsm.messages import AssistantMessage, Message, ToolCall, ToolResult, Usage, UserMessage
from covo_fsm.model import Finish
from covo_fsm.testing.samples import ARGUMENTS, PROMPTS, RESULTS, TEXTS
from covo_fsm.testing.scenario import (
    ACTIONS,
    CONTENT_WORDS,
    ENDING_WORDS,
    GOING_BACK,
    KINDS,
    RARE_CALL_WORDS,
    Fault,
    Own,
    Step,
)

with needs("testing"):
    from hypothesis import strategies as st

__all__ = [
    "faults",
    "histories",
    "illegal_traces",
    "legal_traces",
    "model_scripts",
    "scenarios",
    "steps",
]

IDS = ("a", "b", "c")
_texts = st.text(max_size=20).filter(str.strip)


def _alphabet() -> list[e.AgentEvent]:
    """One event of each sort that the table tells apart. Those that close come first."""
    calls = [AssistantMessage(tool_calls=[ToolCall(id, "tool") for id in IDS[:n]]) for n in (1, 3)]
    return [
        e.AgentEnd(),
        e.TurnEnd(),
        e.MessageEnd(message=AssistantMessage("Hello")),
        *(e.ToolExecutionEnd(call_id=id) for id in IDS),
        *(e.ToolSkipped(id) for id in IDS),
        e.AgentStart(),
        e.TurnStart(),
        e.TurnStart(e.TurnContext(open_calls=IDS[:2])),
        e.MessageStart(),
        e.MessageUpdate("text", "Hello"),
        *(e.MessageEnd(message=message) for message in calls),
        *(e.MessageEnd(status) for status in ("failed", "rejected", "cancelled", "denied")),
        *(e.ToolExecutionStart(id) for id in IDS),
        *(e.ToolExecutionUpdate(id) for id in IDS),
        e.HistoryAppend(UserMessage("Hello")),
        e.HistoryReplace((UserMessage("Hello"),)),
        e.StageChange("open", "closed", "close"),
        e.Custom("note"),
    ]


def _is_legal(position: Position, event: e.AgentEvent) -> bool:
    try:
        TRIGGERS[event.type].edge(position, event)
    except IllegalTransition:
        return False
    return True


@st.composite
def legal_traces(draw: st.DrawFn, max_events: int = 40) -> list[e.AgentEvent]:
    """The events of one whole run. After `max_events`, it closes by the shortest way."""
    lifecycle = Lifecycle("run")
    trace: list[e.AgentEvent] = []
    lifecycle.subscribe(trace.append)
    length = draw(st.integers(0, max_events))
    while lifecycle.state != "agent_end":
        legal = [event for event in _alphabet() if _is_legal(lifecycle, event)]
        going_on = [event for event in legal if not isinstance(event, e.AgentEnd)]
        lifecycle.fire(draw(st.sampled_from(going_on)) if len(trace) < length else legal[0])
    return [evolve(event, timestamp=0.0) for event in trace]


@st.composite
def illegal_traces(draw: st.DrawFn, max_events: int = 40) -> list[e.AgentEvent]:
    """A legal run that stops short, or that has one event put in where it is illegal.

    `max_events` is as in `legal_traces`.
    """
    trace = draw(legal_traces(max_events))
    place = draw(st.integers(0, len(trace)))
    if 0 < place < len(trace) and draw(st.booleans()):
        return trace[:place]
    position = Position()
    for event in trace[:place]:
        take_now(position, event)
    trace.insert(
        place, draw(st.sampled_from([x for x in _alphabet() if not _is_legal(position, x)]))
    )
    return [evolve(event, run_id="run", seq=seq) for seq, event in enumerate(trace)]


@st.composite
def histories(draw: st.DrawFn, max_steps: int = 8) -> list[Message]:
    """A conversation that can be sent, of up to `max_steps` replies.

    Each call has its result, in the order of finishing.
    """
    history: list[Message] = [UserMessage(draw(_texts))]
    for step in range(draw(st.integers(0, max_steps))):
        if history[-1].role == "assistant" or (history[-1].role == "tool" and draw(st.booleans())):
            history.append(UserMessage(draw(_texts)))
        count = draw(st.integers(0, 3))
        calls = [ToolCall(f"c{step}_{n}", "tool", {"text": draw(_texts)}) for n in range(count)]
        history.append(AssistantMessage(draw(_texts), tool_calls=calls))
        history += [ToolResult(c.id, c.name, draw(_texts)) for c in draw(st.permutations(calls))]
    return history


def model_scripts(
    calls: st.SearchStrategy[ToolCall] | None = None, failures: bool = True, max_replies: int = 5
) -> st.SearchStrategy[list[Any]]:
    """Scripts for `ScriptedProvider` that end with an answer.

    Args:
        calls: Draws calls of your tools.
        failures: Whether a reply may fail, or be cut.
        max_replies: The most before the answer.
    """
    usage = st.builds(Usage, st.integers(0, 1000), st.integers(0, 1000))
    replies: list[st.SearchStrategy[Any]] = [st.tuples(_texts, usage)]
    if calls is not None:
        replies.append(st.lists(calls, min_size=1, max_size=3))
    if failures:
        error = st.builds(ProviderError, _texts, retryable=st.booleans(), retry_after=st.just(0))
        cut = st.builds(Finish, st.sampled_from(["length", "filter", "refusal"]))
        replies.append(st.tuples(_texts, error | cut))
    return st.builds(
        lambda script, answer: [*script, answer],
        st.lists(st.one_of(replies), max_size=max_replies),
        _texts,
    )


def faults(latest: int = 40) -> st.SearchStrategy[Fault]:
    """A fault of any kind, at one of a run's first events, hook calls, writes, tools or replies.

    `latest` is the highest number of an event or a hook call, and an eighth of it that of the rest.
    """
    kinds = st.sampled_from(KINDS)
    return st.builds(
        Fault, kinds, st.integers(0, latest), st.sampled_from([None, "event", "hook", "wait"])
    ) | st.builds(
        Fault, kinds, st.integers(0, latest // 8), st.sampled_from(["store", "tool", "model"])
    )


def steps(all_features: bool = False) -> st.SearchStrategy[Step]:
    """One run on one of two sessions.

    With `all_features`, also what not every application uses: deferred calls, tools that end a
    run, rewinds, forks, a run's own options and partial output.
    """
    samples = {"text": TEXTS, "returns": RESULTS, "own": ARGUMENTS, "tool": ["same"]}
    varied = st.sampled_from([f"{word}:{name}" for word in samples for name in samples[word]])
    rare = (*RARE_CALL_WORDS, "once") * 3 if all_features else ()
    more: dict[str, Any] = {"stream": st.booleans()}
    if all_features:
        more["stream"] = st.sampled_from([True, False, "partial"])
        more["before"] = st.sampled_from([-1, -2, -3, -5, *range(6), 1000])
        more["own"] = st.none() | st.sampled_from(get_args(Own))
    plain = st.sampled_from(("approval",) * 3 + CONTENT_WORDS + rare)
    reply = st.builds(
        lambda words, ending: " ".join(words + ending),
        st.lists(
            st.sampled_from([plain] * 3 + [varied]).flatmap(lambda words: words),
            min_size=1,
            max_size=3,
        ),
        st.sampled_from([[]] * 14 + [[word] for word in ENDING_WORDS]),
    )
    return st.builds(
        Step,
        st.sampled_from(("prompt", "prompt", "approve", *ACTIONS, *GOING_BACK * all_features)),
        st.sampled_from("ab"),
        st.lists(reply, max_size=3),
        st.none() | faults() | st.lists(faults(), min_size=2, max_size=4),
        overlap=st.booleans(),
        parallel=st.sampled_from([None, None, 1, 2]),
        upgraded=st.sampled_from([False, False, True]),
        prompt=st.sampled_from([""] * 2 * len(PROMPTS) + list(PROMPTS)),
        restart=st.sampled_from([False] * 5 + [True]),
        **more,
    )


def scenarios(max_steps: int = 5) -> st.SearchStrategy[list[Step]]:
    """Conversations of up to `max_steps` runs, for the `scenario=` of the checks."""
    return st.lists(steps(), min_size=1, max_size=max_steps)
