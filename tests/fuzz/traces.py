"""A trace file: read, followed, shown and written again."""

import json
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

from covo_fsm import Agent, Approve, CovoError, InvalidFormat, from_json, public_view, to_json, tool
from covo_fsm.machine.event_json import PRIVATE_FIELDS
from covo_fsm.machine.follow import TraceViolation, follow, read_trace
from tests.fuzz.mutations import labelled, unlabelled
from tests.fuzz.streams import searched
from tests.properties.grammar import judge
from tests.providers.dialects import DIALECTS, TWO_CALLS
from tests.support import ROOT, add, record


async def seeds():
    """The fixtures, and in each protocol a run that pauses and the one that resumes it."""
    for path in sorted(ROOT.glob("tests/fixtures/events-*.jsonl")):
        yield labelled("trace", path.read_bytes())
    for name, dialect in DIALECTS.items():
        _, model = dialect.serving(TWO_CALLS._replace(piece_size=99), searched(name))
        agent = Agent(model, tools=[tool(needs_approval=True)(add)])
        events = record(agent)
        paused = await agent.run("hi", session_id="s")
        await agent.resume("s", {call.id: Approve() for call in paused.pending})
        names = {id: f"run-{n}" for n, id in enumerate(dict.fromkeys(e.run_id for e in events))}
        steady = (
            json.loads(to_json(e)) | {"run_id": names[e.run_id], "timestamp": 1.5} for e in events
        )
        yield labelled("trace", "\n".join(map(json.dumps, steady)).encode())


async def check(data):
    """Gives the outcome's name."""
    _, body = unlabelled(data)
    for line in body.splitlines():
        _check_line(line)
    with TemporaryDirectory() as folder:
        (path := Path(folder, "trace.jsonl")).write_bytes(body)
        try:
            numbered = list(read_trace(path))
        except InvalidFormat as error:
            assert str(error).startswith("line ")
            return "InvalidFormat"
    events = [event for _, event in numbered]
    try:
        list(follow(numbered))
    except TraceViolation:
        assert not _is_legal(events), "a legal trace was refused"
        return "TraceViolation"
    assert _is_legal(events), "an illegal trace passed"
    return "completed"


def _check_line(line):
    try:
        value = from_json(line)
    except CovoError:
        return
    assert from_json(to_json(value)) == value
    if hasattr(value, "type"):
        json.dumps(public_view(value, list(PRIVATE_FIELDS)), allow_nan=False)
        shown = public_view(value)
        assert value.type == "custom" or not {"error", "arguments", "result"} & shown.keys()


def _is_legal(events):
    """By the grammar, which knows nothing of the table."""
    runs = defaultdict(list)
    for event in events:
        if event.type != "custom" or event.seq is not None:
            runs[event.run_id].append(event)
    return all(
        judge(run) == "complete" and all(event.seq in (None, n) for n, event in enumerate(run))
        for run in runs.values()
    )
