"""The laws about what a run comes to: its output, the results that it awaits, and its cost."""

from itertools import takewhile

from covo_fsm.machine import events as e
from covo_fsm.messages import Message, ToolResult
from covo_fsm.result import Result
from covo_fsm.testing.laws import Law, Violation
from covo_fsm.testing.model import DOLLARS, USAGE, Model
from covo_fsm.testing.own_options import KitAnswer
from covo_fsm.testing.scenario import GOING_BACK
from covo_fsm.testing.seen import Seen, SessionLog
from covo_fsm.testing.session_laws import PERSIST, offered


def _endings(messages: list[Message]) -> list[ToolResult]:
    """Of the results that some messages end in, the successes of the tool that ends a run."""
    latest = takewhile(lambda each: each.role == "tool", reversed(messages))
    results = (each for each in latest if isinstance(each, ToolResult))
    return [each for each in results if each.name == "kit_ends" and not each.is_error]


def output(seen: Seen) -> None:
    """The output is the stored answer, or the result of a tool that ends the run there."""
    if not seen.is_alone or seen.is_errand:
        return
    ended = {end.call_id for end in seen.of_type(e.ToolExecutionEnd)}
    for sent in seen.sent:
        if any(each.call_id in ended for each in _endings(list(sent.request.messages))):
            raise Violation("the model was asked again after a tool had ended the run")
    if seen.result and seen.result.status == "completed":
        answers = [each.text.splitlines()[-1] for each in _endings(list(seen.stored))]
        given, stored = seen.result.output, seen.stored[-1].text
        if seen.step.own == "output_type":
            is_right = isinstance(given, KitAnswer)
        else:
            is_right = given in (answers or [stored])
        if not is_right:
            raise Law.NO_FALSE_SUCCESS.broken("the output is not the answer that was stored")


def partial_outputs(seen: Seen) -> None:
    """Each partial text is the beginning of one attempt's, and the last value is the output."""
    values = list(seen.partial_outputs)
    if seen.step.stream != "partial" or seen.is_errand:
        return
    result = seen.result
    if result and result.status == "completed" and (not values or values.pop() != result.output):
        raise Violation("the last partial output is not the output")
    attempts: list[str] = []
    for event in seen.events:
        if isinstance(event, e.MessageStart):
            attempts.append("")
        elif isinstance(event, e.MessageUpdate) and event.kind == "text":
            attempts[-1] += event.delta
    for value in values if seen.is_alone else ():
        if isinstance(value, str) and not any(text.startswith(value) for text in attempts):
            raise Violation(f"the partial output {value!r:.60} is the beginning of no reply")


def results_arrive_once(seen: Seen) -> None:
    """A deferred call is awaited until its result is taken, and that is stored just once."""
    session = seen.session
    awaited = {call.id for call in seen.pending_before if call.kind == "result"}
    decisions = {id: each for id, each in (seen.decisions or {}).items() if id in awaited}
    ends = seen.of_type(e.ToolExecutionEnd)
    awaited |= {end.call_id for end in ends if (end.name, end.status) == ("kit_later", "paused")}
    for id in awaited:
        is_pending, decision = any(call.id == id for call in seen.pending), decisions.get(id)
        if is_pending and decision and seen.result:
            raise Law.AT_MOST_ONCE.broken("a call still awaits the result that it was given")
        if not (is_pending or decision or seen.action == "rewind"):
            raise Law.FAITHFUL_RESULTS.broken("a deferred call is dropped, with no result")
        if isinstance(decision, Result) and "/" not in id:  # a sub-agent's goes to that agent
            session.given.append(decision.value)
            session.owed |= {} if is_pending else {decision.value: True}
    if seen.step.action in GOING_BACK:  # a late result that this takes back is told again
        session.owed = dict.fromkeys(session.given, False) | session.owed
    stored = [event.message.text for event in seen.of_type(e.HistoryAppend)]
    faults = {kind for kind, point in seen.struck if point.name == PERSIST}
    may_be_refused = not seen.is_alone or faults & {"deny", "error"}
    for value in session.given:
        count = sum(value in text for text in stored)
        if seen.is_alone and count > (value in session.owed):
            raise Law.AT_MOST_ONCE.broken("a deferred call's result is stored, and is not due")
        if count:
            session.owed.pop(value, None)
        elif may_be_refused and value in session.owed:
            session.owed[value] &= not any(value in message.text for message in offered(seen))


def check_results_arrived(session: SessionLog) -> None:
    """Once a later prompt is answered, each result that was taken has reached the history."""
    if any(session.owed.values()):
        raise Law.FAITHFUL_RESULTS.broken("a deferred call's result was taken, and never stored")


def spending(seen: Seen) -> None:
    """A session's total grows by the requests of each run. Only a lost write may lose some."""
    added = seen.spent[len(seen.view_before.spent) :]
    counted = sum(each.usage.input_tokens for each in added if each.model == Model.name)
    due = USAGE.input_tokens * seen.metered
    is_kept = seen.spent[: len(seen.view_before.spent)] == seen.view_before.spent
    is_short = counted < due and not seen.has_lost_writes
    if not is_kept or is_short or (counted > due and seen.is_alone):
        raise Violation("a session's usage is not that of its requests")
    if (result := seen.result) and seen.is_alone:
        tokens = {name: each.input_tokens for name, each in result.usage_by_model.items()}
        if tokens.get(Model.name, 0) != due or result.cost != DOLLARS * due:
            raise Violation("a run's cost, or its usage by model, is not that of its requests")


OUTCOME_LAWS = (output, partial_outputs, results_arrive_once, spending)
