"""The grammar of a run as a recursive-descent parser. It knows nothing of the table.

run     = agent_start resumed? turn* agent_end
resumed = turn_start call+ turn_end
turn    = turn_start message(failed)*
          ( message(completed) call* | message(rejected | cancelled) )? turn_end
message = message_start message_update* message_end
call    = tool_execution_start tool_execution_update* tool_execution_end | tool_skipped

The calls of a turn are those that its reply made or that it took up, and they may interleave.
"""

import re

# The events that the grammar leaves out, by where they may stand.
IN_TURN = {"custom", "history_append", "history_replace"}
BETWEEN_TURNS = {*IN_TURN, "stage_change"}
AMONG_CALLS = {"custom", "history_append", "stage_change"}
IN_MESSAGE = {"custom", "message_update"}

LETTERS = {
    "tool_execution_start": "s",
    "tool_execution_update": "u",
    "tool_execution_end": "e",
    "tool_skipped": "k",
}
WHOLE_CALL, BEGUN_CALL = re.compile("su*e|k"), re.compile("su*e?|k")


class _Illegal(Exception):
    pass


def judge(events):
    """Gives "complete" for a whole run, "prefix" for the beginning of one, or else "illegal"."""
    rest = iter(events)
    try:
        _run(rest)
    except StopIteration:
        return "prefix"
    except _Illegal:
        return "illegal"
    return "illegal" if list(rest) else "complete"


def _require(condition):
    if not condition:
        raise _Illegal


def _take(rest, passing):
    while (event := next(rest)).type in passing:
        pass
    return event


def _run(rest):
    _require(next(rest).type == "agent_start")
    first = True
    while (event := _take(rest, BETWEEN_TURNS)).type == "turn_start":
        if event.turn.open_calls:
            _require(first)
            _calls(rest, event.turn.open_calls)
        else:
            _turn(rest)
        first = first and bool(event.turn.purpose)
    _require(event.type == "agent_end")


def _turn(rest):
    while (event := _take(rest, IN_TURN)).type == "message_start":
        end = _take(rest, IN_MESSAGE)
        _require(end.type == "message_end")
        if end.status == "failed":
            continue
        _require(end.status in ("completed", "rejected", "cancelled"))
        if end.status == "completed" and end.message.tool_calls:
            _calls(rest, [call.id for call in end.message.tool_calls])
            return
        event = _take(rest, IN_TURN)
        break
    _require(event.type == "turn_end")


def _calls(rest, ids):
    spelt = dict.fromkeys(ids, "")
    _require(len(spelt) == len(ids))
    while (event := _take(rest, AMONG_CALLS)).type != "turn_end":
        _require(event.type in LETTERS and event.call_id in spelt)
        spelt[event.call_id] += LETTERS[event.type]
        _require(BEGUN_CALL.fullmatch(spelt[event.call_id]))
    _require(all(map(WHOLE_CALL.fullmatch, spelt.values())))
