"""What the model and the tools did in a recorded run, ready to be done again."""

import asyncio
import json
import re
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from copy import deepcopy
from typing import Any, NoReturn, get_type_hints

import covo_fsm as covo
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps, loads
from covo_fsm._support.schema import Schema, map_leaves
from covo_fsm.providers import Delta, Finish, ReplyItem, example
from covo_fsm.tracing.external_calls import LLM_CALL, usage_in
from covo_fsm.tracing.recorded_run import RecordedRun

PATIENCE = 0.2  # seconds to wait for what the new run should bring about by itself
HTTP_STATUS = re.compile(r"HTTP ([1-9]\d\d): ")  # how the text of a `ProviderError` begins
UNEXPECTED: dict[str, type[Exception]] = {
    covo.call_notes.FAILED: RuntimeError,
    covo.call_notes.UNREADABLE: covo.UnfaithfulResult,
}


def rebuilt(error: str | None, base: type[Exception], text: str | None = None) -> Any:
    """An exception that an event describes as `error`, of our own class if it names one."""
    name, _, said = (error or base.__name__).partition(": ")
    known = getattr(covo, name, None)
    if not (isinstance(known, type) and issubclass(known, base)):
        known = type(name, (base,), {})
    if issubclass(known, covo.ProviderError) and (status := HTTP_STATUS.match(said)):
        return known(said[status.end() :], status_code=int(status[1]))
    return known(said if text is None else text)


def ending(run: RecordedRun) -> Any:
    """What stopped the run."""
    end = run.events[-1]
    if not isinstance(end, covo.AgentEnd) or end.error is None:
        return covo.RunCancelled("the recording stops here")
    bases = {"cancelled": covo.RunCancelled, "denied": covo.RunDenied}
    return rebuilt(end.error, bases.get(end.status, Exception))


async def _be_stopped(run: RecordedRun) -> NoReturn:
    await asyncio.sleep(0 if isinstance(ending(run), covo.RunCancelled) else PATIENCE)
    if context := covo.current_run():
        context.stop(ending(run))
        await asyncio.sleep(PATIENCE)
    raise ending(run)


class ReplayProvider:
    """A model that gives a recorded run's replies and failures, one for each request, at once.

    It is for `Agent(provider)` or `use_model`, and for one run: the replies are used up. A rejected
    reply whose text is not on record is left out, unless `withheld`: then a call stands in for it.

    Attributes:
        rejection: Of the latest reply, if it was withheld.
    """

    ignores_requests = True  # only the recording says whether a failure was tried again

    def __init__(self, run: RecordedRun, withheld: bool = False) -> None:
        if not isinstance(run, RecordedRun):
            raise covo.UsageError(f"runs come from Traces.load or RecordedRun.read: {run!r:.60}")
        self.rejection: covo.Deny | None = None
        self._run, self._retried = run, set[int]()
        self._latest_name = "replay"
        self._latest: covo.RunContext[Any] | None = None  # the phase in which it was last asked
        self._attempts: deque[list[Any]] = deque()  # each has its purpose, start, updates and end
        for event in run.events:
            if isinstance(event, covo.TurnStart):
                purpose = event.turn.purpose
            elif isinstance(event, covo.MessageStart):
                attempt = [purpose, event]
                if event.attempt > 1 and self._attempts:
                    self._retried.add(self._attempts[-1][-1].seq)
            elif isinstance(event, covo.MessageUpdate):
                attempt.append(event)
            elif isinstance(event, covo.MessageEnd) and (
                withheld or event.status != "rejected" or attempt[2:]
            ):
                self._attempts.append([*attempt, event])

    @property
    def name(self) -> str:
        """The name of the model that made the attempt under way, or else the next one."""
        is_under_way = self._latest is not None and self._latest.status is None
        if is_under_way or not self._attempts:
            return self._latest_name
        return str(self._attempts[0][1].model)

    def accept_search(self, search: object, functions: object) -> None:
        """Take any `search`, beside any `functions`: what it found is in the recording."""

    async def stream(self, request: covo.ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """Play the next attempt that had the purpose of this `request`."""
        while self._attempts and self._attempts[0][0] and not request.purpose:
            self._attempts.popleft()  # an aside that this run has not made
        if not self._attempts or self._attempts[0][0] != request.purpose:
            raise covo.UsageError("the recording has no reply for this request")
        _, start, *updates, end = self._attempts.popleft()
        self._latest_name = str(start.model)
        self._latest = getattr(covo.current_run(), "phase", None)
        yield end.usage
        if end.aside:
            yield Delta("text", end.aside)
        indexes: dict[str | None, int] = {}
        for update in updates:
            index = indexes.setdefault(update.call_id, len(indexes))
            text = _with_stand_ins(update, request) if update.kind == "tool_call" else update.delta
            yield Delta(update.kind, text, index, update.call_id or "", update.name or "")
        if end.status == "cancelled":
            await _be_stopped(self._run)
        if end.status == "failed":
            error = rebuilt(end.error, covo.ProviderError)
            error.retryable, error.retry_after = end.seq in self._retried, 0.0
            raise error
        is_withheld = end.status == "rejected" and not updates
        self.rejection = rebuilt(end.error, covo.Deny) if is_withheld else None
        if is_withheld:  # no check of the output looks at a call
            yield Delta("tool_call", "{}", 0, f"withheld-{end.seq}", "withheld")
        yield Finish("pause" if end.message.unfinished else "stop", citations=end.message.citations)


def _with_stand_ins(update: covo.MessageUpdate, request: covo.ModelRequest) -> str:
    with suppress(ValueError):  # it was not JSON the first time either
        for tool in request.tools:
            if tool.name == update.name and MASK in update.delta:
                return dumps(unmasked(loads(update.delta), tool.parameters)).decode()
    return update.delta


def unmasked(arguments: Any, schema: Schema) -> Any:
    """Arguments with a stand-in for each mask that the schema would refuse, as for a number."""

    def stand_in(text: str, rules: list[Schema]) -> Any:
        for rule in rules if text == MASK else ():
            if rule.keys() & {"type", "enum", "const"} and rule.get("type") != "null":
                return example(rule, MASK, schema)
        return text

    return map_leaves(arguments, schema, str, stand_in)


class _Fields(dict[str, Any]):
    """Stands in for a dict, or for an object whose class is not known."""

    def __getattr__(self, name: str) -> Any:
        return self[name] if name in self else object.__getattribute__(self, name)


def _own_text(result: covo.ToolResult) -> str:
    """Less the note of an edit, which the engine will add again. Masked, that may be no JSON."""
    is_edited = result.text.startswith(covo.call_notes.EDITED)
    return result.text.partition(".\n")[2] if is_edited else result.text


def value_of(result: covo.ToolResult, tool: covo.Tool | None, is_text: bool = False) -> Any:
    """What a tool returned, as far as its result and its return annotation tell."""
    text = _own_text(result)
    if result.attachments:
        return [text, *result.attachments]
    with suppress(ValueError, RecursionError):
        if (
            not is_text
            and not isinstance(data := loads(text), str)
            and dumps(data) == text.encode()
        ):
            with suppress(Exception):  # no annotation, or one that has no schema
                hint = get_type_hints(tool and tool.func)["return"]
                if dumps(value := covo.Agent(output_type=hint).config.output_of(text)) == dumps(
                    data
                ):
                    return value
            return json.loads(text, object_hook=_Fields)
    return text


async def play_call(
    run: RecordedRun, events: list[Any], context: covo.ToolContext[Any], tool: covo.Tool | None
) -> Any:
    """Do what a call did, given its events: its updates, its changes to `state`, its outcome."""
    for event in events:
        if isinstance(event, covo.ToolExecutionUpdate):
            context.update(event.data)
        elif isinstance(event, covo.Custom):
            context.emit(event.name, event.data)
            if event.name == LLM_CALL and isinstance(event.data, dict):
                context.add_usage(usage_in(event.data))
    if not (events and isinstance(end := events[-1], covo.ToolExecutionEnd)):
        raise covo.ToolError("The recording has no result for this call.")
    notes = run.noted(end)
    context.state.update(deepcopy(notes.changed))
    for key in notes.removed:
        context.state.pop(key, None)
    if end.status == "cancelled":
        await _be_stopped(run)
    if end.result is None:
        for call in run.noted(run.events[-1]).pending:
            if call.id == context.call_id:
                raise covo.Deferred(call.data)
        raise covo.ToolPaused([covo.PendingCall(context.call_id, context.name, {}, "recorded")])
    if end.status == "completed":
        return value_of(end.result, tool, notes.is_text)
    if end.result.in_doubt:
        context.note_effect()
    text = _own_text(end.result)
    if text in UNEXPECTED:
        raise rebuilt(end.error, UNEXPECTED[text])
    raise rebuilt(end.error, covo.Deny if end.status == "denied" else covo.ToolError, text)
