"""The application's decisions on pending calls. All of them are sound, or none is acted on."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from attrs import evolve

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.json import is_large, json_copy
from covo_fsm._support.threads import cancellation_kept, off_loop_if
from covo_fsm.errors import InvalidArguments, UsageError
from covo_fsm.messages import File, Image, ToolCall, ToolResult
from covo_fsm.result import Approve, Decision, Reject, Result
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.run import Delivery
from covo_fsm.runtime.subagent import AgentTool
from covo_fsm.sessions.records import OpenCall
from covo_fsm.sessions.session import Session
from covo_fsm.tools import notes
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.inner_defaults import in_full
from covo_fsm.tools.results import as_data, fetch, rendered

WAITS = ("pending", "paused", "deferred")


async def decided_calls(
    session: Session, decisions: Mapping[str, Decision], config: Config, deps: Any
) -> tuple[tuple[OpenCall, ...], dict[str, Delivery]]:
    """A session's open calls as these decisions would leave them, and the results among them.

    Nothing is changed or run.
    Raises if an approval would be spent on a call that cannot run as it was shown.
    """
    _require_pending(session, decisions)
    deferred = {id for id, call in session.calls.items() if call.state == "deferred"}
    results, approvals = {}, {}
    for id, decision in decisions.items():
        if id in deferred or id in session.jobs:
            results[id] = await _delivery(id, decision, config.in_stage(session.stage))
        else:
            approvals[id] = await _storable(decision)
    others = (call for call in session.calls.values() if call.id not in results)
    calls = tuple(_decided(session, call, approvals) for call in others)
    tools = await config.tools_for(session, deps) if calls else config.tools
    can_go_on = decisions or not any(call.state in WAITS for call in calls)
    for call in calls:
        made = session.history.open_calls[call.id]
        tool = tools.get(made.name)
        inner = call.inner.decisions.values() if call.inner and call.state == "paused" else ()
        is_approved = call.state == "approved" or any(type(each) is not Reject for each in inner)
        if is_approved and tool is None:
            raise UsageError(f"this agent has no tool {made.name!r}, so it cannot run {call.id!r}")
        if is_approved and tool is not None:
            check = partial(_require_runnable, tool, made, call)
            await off_loop_if(is_large(call.arguments), check)
        if call.inner and inner and isinstance(tool, AgentTool):
            await tool.check_decisions(call.inner, deps)
        repeats = call.state == "started" and tool is not None and tool.options.idempotent
        starts = is_approved or (can_go_on and (repeats or call.state in ("waiting", "held")))
        if starts and call.had_deps and deps is None:
            raise UsageError(
                f"the run that made the call of {made.name} had deps, which are never stored: "
                "pass deps= again"
            )
    return calls, results


async def _delivery(call_id: str, decision: Decision, config: Config) -> Delivery:
    """Raises if the model could not be told."""
    if isinstance(decision, Result):
        decision, text, attachments = await _read_once(decision)
        result = ToolResult(call_id, "", text, decision.is_error, attachments, decision.by)
    else:
        text = f"{notes.NOT_AWAITED} {getattr(decision, 'reason', '')}".strip()
        result = ToolResult(call_id, "", text, True, decided_by=decision.by)
    if result.attachments:
        config.require_sendable(result)
    return Delivery(decision, evolve(result, in_doubt=result.is_error))


async def _storable(decision: Decision) -> Decision:
    if isinstance(decision, Approve) and decision.arguments is not None:
        return evolve(decision, arguments=json_copy(decision.arguments))
    if isinstance(decision, Result):  # a sub-agent's, which is stored until that goes on
        decision, text, attachments = await _read_once(decision)
        if attachments:
            raise UsageError("the result of a sub-agent's call cannot have an image or a file")
        data = await off_loop_if(is_large(text), partial(as_data, decision.value))
        return evolve(decision, value=data)
    return decision


async def _read_once(result: Result) -> tuple[Result, str, tuple[Image | File, ...]]:
    """A generator or a cursor gives its rows only once."""
    with cancellation_kept():
        value = await awaited(fetch(result.value, on_loop=True))
        return evolve(result, value=value), *await rendered(value)


def _require_runnable(tool: Tool, made: ToolCall, call: OpenCall) -> None:
    arguments = made.arguments if call.arguments is None else call.arguments
    read, values = tool.parse_whole(arguments)
    is_edited = isinstance(call.decision, Approve) and call.decision.arguments is not None
    for name, shown in () if is_edited else (call.arguments or {}).items():
        if name in read and read[name] != shown and in_full(tool, read, values)[name] != shown:
            raise InvalidArguments(
                f"{tool.name} has changed: it would get {name}={read[name]!r:.100} where "
                f"{shown!r:.100} was shown. Reject the call, or approve it with arguments="
            )


def _require_pending(session: Session, decisions: Mapping[str, Decision]) -> None:
    if not isinstance(decisions, Mapping):
        raise UsageError("decisions maps each call's id to Approve() or Reject()")
    pending = {call.id: call.kind for call in session.pending} if decisions else {}
    for id, decision in decisions.items():
        if id not in pending:
            raise UsageError(
                f"call {id!r} is not pending in session {session.id!r}: it is unknown, has "
                "been decided, or was interrupted. "
                f"Pending: {', '.join(map(repr, pending)) or 'none'}"
            )
        fitting = Result if pending[id] == "result" else Approve
        if not isinstance(decision, fitting | Reject):
            raise UsageError(
                f"the decision on {id!r} is {decision!r:.40}, not {fitting.__name__} or Reject"
            )
        if isinstance(decision, Approve) and not isinstance(decision.arguments, Mapping | None):
            raise InvalidArguments(f"the edited arguments of {id!r} must be a dict")


def _decided(session: Session, call: OpenCall, decisions: Mapping[str, Decision]) -> OpenCall:
    pending = session.pending_in(call) if decisions else ()
    mine = {each.id: decisions[each.id] for each in pending if each.id in decisions}
    if not mine:
        return call
    if call.state == "paused" and call.inner:
        inner = {id.removeprefix(f"{call.id}/"): each for id, each in mine.items()}
        return evolve(call, inner=evolve(call.inner, decisions=call.inner.decisions | inner))
    decision = mine[call.id]
    if isinstance(decision, Reject):
        return evolve(call, state="rejected", decision=decision)
    assert isinstance(decision, Approve)
    if decision.arguments is None:  # it approves what is shown, which an earlier edit may be
        earlier = call.decision.arguments if isinstance(call.decision, Approve) else None
        return evolve(call, state="approved", decision=evolve(decision, arguments=earlier))
    from_model = session.history.open_calls[call.id].arguments
    defaults = {
        key: value for key, value in (call.arguments or {}).items() if key not in from_model
    }
    arguments = defaults | decision.arguments
    return evolve(call, state="approved", decision=decision, arguments=arguments)
