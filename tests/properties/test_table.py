"""The table against the grammar."""

from functools import cache

import pytest

from covo_fsm import EventType, IllegalTransition
from covo_fsm.machine import MACHINE, TABLE, Lifecycle
from covo_fsm.machine.events import EVENT_CLASSES
from tests.machine.alphabet import ALPHABET, after
from tests.properties.grammar import judge
from tests.runtime.support import Hook, scripted
from tests.support import add

EVENTS = {name: EVENT_CLASSES[type](**data) for name, (type, data) in ALPHABET.items()}
ASIDES = {"append", "replace", "move", "custom", "delta"}


def verdict(trace):
    return judge([EVENTS[name] for name in trace])


def accepts(lifecycle, name):
    try:
        lifecycle.emit(*ALPHABET[name])
    except IllegalTransition:
        return False
    return True


def standing(position):
    return (
        position.state,
        position.answered,
        position.has_had_turn,
        (*sorted(position.waiting), "|", *sorted(position.running)),
    )


@cache
def positions():
    """A shortest trace to every position that the alphabet can reach."""
    traces, seen = [()], {standing(after(()))}
    for trace in traces:
        for name in ALPHABET:
            if accepts(lifecycle := after(trace), name) and standing(lifecycle) not in seen:
                seen.add(standing(lifecycle))
                traces.append((*trace, name))
    return traces


@pytest.mark.parametrize(
    ("trace", "expected"),
    [
        ("", "prefix"),
        ("run /run", "complete"),
        ("run turn message failed message ask_ab start_b skip_a end_b /turn /run", "complete"),
        ("run resume_ab start_a", "prefix"),
        ("run turn /turn resume_ab", "illegal"),
        ("run turn message ask_ab skip_a /turn", "illegal"),
        ("run turn message answer message", "illegal"),
        ("run turn message append", "illegal"),
        ("run /run custom", "illegal"),
    ],
)
def test_the_oracle_judges_known_traces(trace, expected):
    assert verdict(trace.split()) == expected


@pytest.mark.parametrize(
    ("left_out", "length"), [(set(), 6), (ASIDES, 9)], ids=["all", "no asides"]
)
def test_the_table_accepts_exactly_the_grammar_on_every_trace_up_to_a_length(left_out, length):
    """No trace with an illegal prefix is legal, so only legal ones are extended."""
    names = [name for name in ALPHABET if name not in left_out]
    traces, whole = [()], 0
    for trace in traces:
        lifecycle = after(trace)
        assert (lifecycle.state == "agent_end") == (verdict(trace) == "complete"), trace
        whole += lifecycle.state == "agent_end"
        for name in names if len(trace) < length else ():
            longer = (*trace, name)
            assert accepts(lifecycle, name) == (verdict(longer) != "illegal"), longer
            if lifecycle.next_seq > len(trace):
                traces.append(longer)
                lifecycle = after(trace)
    assert whole > 10


@pytest.mark.parametrize("name", ALPHABET)
def test_what_the_grammar_forbids_is_refused_changes_nothing_and_reaches_no_one(name):
    forbidden = [trace for trace in positions() if verdict((*trace, name)) == "illegal"]
    assert forbidden
    for trace in forbidden:
        lifecycle, heard = after(trace), []
        lifecycle.subscribe(heard.append)
        with pytest.raises(IllegalTransition) as caught:
            lifecycle.emit(*ALPHABET[name])
        error = caught.value
        assert (error.state, error.event) == (lifecycle.state, ALPHABET[name][0])
        assert all(word in str(error) for word in (error.state, error.event, *error.legal))
        assert standing(lifecycle) == standing(after(trace))
        assert (heard, lifecycle.next_seq) == ([], len(trace))


def test_the_pairs_of_state_and_event_that_are_ever_accepted_are_those_of_the_table():
    assert {after(trace).state for trace in positions()} == set(MACHINE.states)
    assert {type for type, _ in ALPHABET.values()} == set(EventType)
    accepted = {
        (after(trace).state, ALPHABET[name][0])
        for trace in positions()
        for name in ALPHABET
        if accepts(after(trace), name)
    }
    listed = {(state, row.trigger) for row in TABLE for state in row.sources}
    assert accepted == {pair for pair in listed if pair[1] in set(EventType)}


async def test_every_edge_of_the_machine_is_fired(monkeypatch):
    fired, arrive = set(), Lifecycle.arrive

    def spy(position, row, event):
        fired.add(row)
        arrive(position, row, event)

    monkeypatch.setattr(Lifecycle, "arrive", spy)
    for trace in positions():
        for name in ALPHABET:
            accepts(after(trace), name)
    # Only a run takes the edges that emit no event.
    await scripted(hooks=[Hook()], tools=[add])[0].run("go")
    assert fired == set(TABLE)


def test_a_refusal_lists_exactly_the_events_that_the_grammar_allows_there():
    for trace in positions():
        with pytest.raises(IllegalTransition) as caught:
            after(trace).emit(*ALPHABET["denied"])
        legal = {ALPHABET[name][0] for name in ALPHABET if verdict((*trace, name)) != "illegal"}
        assert set(caught.value.legal) == legal, trace
