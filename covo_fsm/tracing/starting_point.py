"""Beginning a recorded run again: in the session that it found, and with what it was given."""

from collections.abc import Iterator
from typing import Any

from attrs import evolve

import covo_fsm as covo
from covo_fsm import sessions
from covo_fsm.tracing.playback import unmasked, value_of
from covo_fsm.tracing.recorded_run import RecordedRun


async def begin(agent: covo.Agent[Any, Any], run: RecordedRun, prompt: Any, **options: Any) -> Any:
    """Make the run again, on an agent whose store is empty."""
    start, notes = run.start, run.noted(run.start)
    id, subject = start.session_id or run.run_id, notes.errand.get("subject", "")
    if start.session_id is None and not notes.memory:  # a sub-agent's run may have only the second
        prompt = prompt if start.entry == "prompt" else None
        return await (await agent.start(prompt, history=run.history or None, **options)).result()
    calls = (call for message in run.history for call in getattr(message, "tool_calls", ()))
    tools = {call.id: tool for call in calls if (tool := agent.tools.get(call.name))}
    journal = await agent.store.open(id)
    await journal.append(list(map(sessions.encode, _records(run, tools))))
    await journal.close()
    replaced = next((e.messages for e in run.events if isinstance(e, covo.HistoryReplace)), None)
    match start.entry:
        case "signal":
            options |= {"data": notes.errand.get("data"), "signal_id": notes.errand.get("id")}
            return await agent.signal(id, subject, **options)
        case "set_stage" | "forget":
            return await getattr(agent, start.entry)(id, subject, **options)
        case "rewind":
            return await agent.rewind(id, before=len(replaced or ()), **options)
        case "replace_history":
            return await agent.replace_history(id, lambda _: replaced, **options)
        case "resume":
            decisions: dict[str, covo.Decision] = {}
            for result in notes.results:
                value = value_of(result, tools.get(result.call_id))
                decisions[result.call_id] = covo.Result(value, result.is_error, result.decided_by)
            for call in notes.calls or ():
                if (new := (start.decisions or {}).get(call.id)) and new != call.decision:
                    decisions[call.id] = _runnable(new, tools.get(call.id))
            return await agent.resume(id, decisions, **options)
        case "continue":
            return await agent.continue_run(id, **options)
    return await agent.run(prompt, session_id=id, **options)


def _records(run: RecordedRun, tools: dict[str, covo.Tool]) -> Iterator[sessions.Record]:
    """`tools` has the tool of each call, by the call's id."""
    notes, history = run.noted(run.start), list[Any](run.history)
    for place in [n for n, message in enumerate(history) if message.role == "assistant"][-1:]:
        calls = (_runnable(call, tools.get(call.id)) for call in history[place].tool_calls)
        history[place] = evolve(history[place], tool_calls=calls)
    yield sessions.StateRecord(notes.state)
    yield sessions.HistoryRecord(tuple(history))
    for call in notes.calls or ():
        call = evolve(call, had_deps=False, decision=_runnable(call.decision, tools.get(call.id)))
        yield sessions.CallRecord(_runnable(call, tools.get(call.id)))
    yield sessions.JobsRecord({job.call.id: job for job in notes.jobs})
    yield sessions.InboxRecord(tuple(m for m in notes.inbox if isinstance(m, covo.UserMessage)))
    yield sessions.MemoryRecord(dict(notes.memory))
    if run.start.stage:
        yield sessions.StageRecord(run.start.stage)
    for move in run.events:  # it was over handoffs, which one can stand for
        if isinstance(move, covo.StageChange) and move.cause == "rewind":
            yield sessions.StageRecord(move.dest)
            yield sessions.StageRecord(move.source, "handoff")


def _runnable(holder: Any, tool: covo.Tool | None) -> Any:
    """A call, its record or a decision, with a stand-in for each masked argument."""
    if tool and getattr(holder, "arguments", None):
        return evolve(holder, arguments=unmasked(holder.arguments, tool.parameters))
    return holder
