"""Calls that earlier runs have left open: ending them, going on without them, and their results.

A deferred call stays open until its result comes. If a new prompt comes first, the model is told
that it is still running, and it becomes a `Job`, whose result reaches the model as a note.
"""

from collections.abc import Awaitable
from functools import partial

from attrs import evolve

from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.messages import ToolCall, ToolResult
from covo_fsm.result import Result
from covo_fsm.runtime.answers import as_possible_output
from covo_fsm.runtime.moves import CallEnding, Write
from covo_fsm.runtime.outcomes import marked_if_misleading
from covo_fsm.runtime.passage import Passage
from covo_fsm.runtime.recorder import Also, Recorder
from covo_fsm.runtime.run import Delivery, Run
from covo_fsm.runtime.stop import Stopped
from covo_fsm.runtime.subagent import ended_in
from covo_fsm.sessions.records import Job, JobsRecord, OpenCall
from covo_fsm.sessions.session import Session
from covo_fsm.tools import notes


async def abandon(run: Run, recorder: Recorder, call_id: str) -> None:
    """End an open call without running it. If it may have run, its outcome is unknown."""
    call, record = _open_call(run.session, call_id)
    if record.state == "deferred":
        news = JobsRecord({call_id: Job(call, record)})
        await recorder.result(notes.still_running(call), lambda _: [news])
        return
    result, jobs = notes.abandoned(call, record), _jobs_within(run.session, record)
    ended = ended_in(record.inner)
    if jobs or ended:
        text = notes.of_subagent(result.text, [job.call for job in jobs], ended, record)
        result = evolve(result, text=text, in_doubt=True)

    def write(also: Also) -> Awaitable[ToolResult | None]:
        more = [JobsRecord({job.call.id: job for job in jobs})] if jobs else []
        return recorder.result(result, lambda stored: [*also(stored), *more])

    await _end(run, ToolContext(run, call, record), result, write)


def _jobs_within(session: Session, record: OpenCall) -> list[Job]:
    """What a paused sub-agent awaits. It will not go on, so its caller's model gets the results."""
    return [
        Job(ToolCall(c.id, c.name, c.arguments), OpenCall(c.id, "deferred", data=c.data), True)
        for c in session.pending_in(record)
        if c.kind == "result"
    ]


async def give_up_on(run: Run, recorder: Recorder, job: Job) -> None:
    """Have the flow and the rules take a job as unknown. The model still gets its result."""
    result = notes.still_running(job.call)

    async def write(also: Also) -> ToolResult:
        settled = JobsRecord({job.call.id: evolve(job, is_settled=True)})
        await recorder.save(news=lambda: [*also(result), settled])
        return result

    await _end(run, ToolContext(run, job.call, job.record), result, write)


async def deliver(run: Run, recorder: Recorder, call_id: str, delivery: Delivery) -> None:
    """Store the result of a deferred call, or of a job. It is one write, and so happens once."""
    job = run.session.jobs.get(call_id)
    call, record = (job.call, job.record) if job else _open_call(run.session, call_id)
    decision, context = delivery.decision, ToolContext(run, call, record)
    result = evolve(delivery.result, name=call.name, approved=context.approved)
    if isinstance(decision, Result) and not decision.is_error:
        context._result = decision.value
        result = marked_if_misleading(result, decision.value, run.config.tools.get(call.name))
        result = as_possible_output(run, result, decision.value)
        context._ended("completed", None)

    async def write_late(also: Also) -> ToolResult:
        if not isinstance(stored := await recorder.as_stored(result), ToolResult):
            raise Stopped
        note = notes.of_late_result(call, stored)
        await recorder.tell(note, lambda: [*also(stored), JobsRecord({call_id: None})])
        return stored

    if job and job.is_settled:
        await write_late(lambda _: ())
    else:
        await _end(run, context, result, write_late if job else partial(recorder.result, result))


def _open_call(session: Session, call_id: str) -> tuple[ToolCall, OpenCall]:
    call, record = session.history.open_calls[call_id], session.calls[call_id]
    return call if record.arguments is None else evolve(call, arguments=record.arguments), record


async def _end(run: Run, context: ToolContext[object], result: ToolResult, write: Write) -> None:
    if not (run.governor and run.governor.concerns(context.name)):
        await write(lambda _: ())
        return
    passage = Passage(run.governor, context, context._record.has_begun)
    await CallEnding(run, passage, result, write).make()
