"""What the model and the tools did in a recorded run, ready to be done again."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from typing import Any, NoReturn

from attrs import define, field

import covo_fsm as covo
from covo_fsm._support.credentials import MASK
from covo_fsm._support.json import dumps, loads
from covo_fsm._support.schema import Schema, map_leaves
from covo_fsm.providers import Delta, Finish, ReplyItem, example
from covo_fsm.tracing.external_calls import LLM_CALL, usage_in
from covo_fsm.tracing.recorded_run import RecordedRun

STOP_WAIT = 0.2  # for a stop that the new run should bring about by itself
UNEXPECTED = (covo.call_notes.FAILED, covo.call_notes.UNREADABLE)


def rebuilt(error: str | None, base: type[Exception], text: str | None = None) -> Any:
    """An exception that an event describes as `error`, of our own class if it names one."""
    name, _, said = (error or base.__name__).partition(": ")
    known = getattr(covo, name, None)
    if not (isinstance(known, type) and issubclass(known, base)):
        known = type(name, (base,), {})
    return known(said if text is None else text)


def ending(run: RecordedRun) -> Exception:
    """What stopped the run."""
    end = run.events[-1]
    if not isinstance(end, covo.AgentEnd) or end.error is None:
        return covo.RunCancelled("the recording stops here")
    bases = {"cancelled": covo.RunCancelled, "denied": covo.RunDenied}
    error: Exception = rebuilt(end.error, bases.get(end.status, Exception))
    return error


async def _be_stopped(run: RecordedRun, wait: float = STOP_WAIT) -> NoReturn:
    await asyncio.sleep(wait)
    if context := covo.current_run():
        context.stop(ending(run))
        await asyncio.sleep(STOP_WAIT)
    raise ending(run)


@define
class _Attempt:
    start: covo.MessageStart
    purpose: str
    updates: list[covo.MessageUpdate] = field(factory=list)
    end: covo.MessageEnd | None = None
    retried: bool = False

    @property
    def withheld(self) -> bool:
        """Whether the reply was rejected while its text was held back, and so is not on record."""
        return self.end is not None and self.end.status == "rejected" and not self.updates


def _attempts_of(run: RecordedRun) -> deque[_Attempt]:
    if not isinstance(run, RecordedRun):
        raise covo.UsageError(
            f"a recorded run comes from Traces.load() or RecordedRun.read(), not {run!r:.60}"
        )
    attempts: deque[_Attempt] = deque()
    purpose = ""
    for event in run.events:
        if isinstance(event, covo.TurnStart):
            purpose = event.turn.purpose
        elif isinstance(event, covo.MessageStart):
            if attempts:
                attempts[-1].retried = event.attempt > 1
            attempts.append(_Attempt(event, purpose))
        elif isinstance(event, covo.MessageUpdate):
            attempts[-1].updates.append(event)
        elif isinstance(event, covo.MessageEnd):
            attempts[-1].end = event
    return attempts


class ReplayProvider:
    """A model that gives a recorded run's replies and failures, one for each request, at once.

    It is for `Agent(provider)` or `use_model`, and for one run: the replies are used up. A rejected
    reply whose text is not on record is left out.
    """

    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._attempts = deque(each for each in _attempts_of(run) if not each.withheld)

    @property
    def name(self) -> str:
        """The name of the model that made the next attempt."""
        return self._attempts[0].start.model if self._attempts else "replay"

    def accept_search(self, *_: object) -> None:
        """Take any `WebSearch`: what it found is in the recording."""

    async def stream(self, request: covo.ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """Play the next attempt."""
        if not request.purpose:
            self._skip_asides()
        attempt = self._take(request.purpose)
        if attempt is None or (end := attempt.end) is None:
            raise covo.UsageError("the recording has no reply for this request")
        yield end.usage
        if end.aside:
            yield Delta("text", end.aside)
        indexes: dict[str | None, int] = {}
        for update in attempt.updates or _updates_of(end.message):
            index = indexes.setdefault(update.call_id, len(indexes))
            text = _with_stand_ins(update, request) if update.kind == "tool_call" else update.delta
            yield Delta(update.kind, text, index, update.call_id or "", update.name or "")
        if end.status == "cancelled":
            from_outside = isinstance(ending(self._run), covo.RunCancelled)
            await _be_stopped(self._run, 0 if from_outside else STOP_WAIT)
        if end.status == "failed":
            error = rebuilt(end.error, covo.ProviderError)
            error.retryable, error.retry_after = attempt.retried, 0.0
            raise error
        if attempt.withheld:  # a call stands in, since no check of the output looks at one
            yield Delta("tool_call", "{}", 0, f"withheld-{end.seq}", "withheld")
        yield Finish("pause" if end.message.unfinished else "stop", citations=end.message.citations)

    def _skip_asides(self) -> None:
        """Pass over those that this run has not made, or has made with another model."""
        while self._attempts and self._attempts[0].purpose:
            self._attempts.popleft()

    def _take(self, purpose: str) -> _Attempt | None:
        is_next = self._attempts and self._attempts[0].purpose == purpose
        return self._attempts.popleft() if is_next else None


class DirectedProvider(ReplayProvider):
    """The model of `replay`, which rejects the withheld replies again and knows who is asking."""

    def __init__(self, run: RecordedRun) -> None:
        self._run = run
        self._attempts = _attempts_of(run)
        self.rejection: covo.Deny | None = None  # of the latest reply, if that was withheld
        self._expects_request = False

    def follow(self, event: covo.AgentEvent) -> None:
        """Keep step with the new run."""
        if isinstance(event, covo.TurnStart) and not event.turn.purpose:
            self._skip_asides()  # now, since `name` is read before the request is made
        elif isinstance(event, covo.MessageStart | covo.MessageEnd):
            self._expects_request = isinstance(event, covo.MessageStart)

    def _take(self, purpose: str) -> _Attempt | None:
        if not self._expects_request:
            raise covo.UsageError("a recording has only the loop's own requests to the model")
        self._expects_request = False
        attempt, self.rejection = super()._take(purpose), None
        if attempt and attempt.end and attempt.withheld:
            self.rejection = rebuilt(attempt.end.error, covo.Deny)
        return attempt


def _updates_of(message: covo.AssistantMessage) -> Iterable[covo.MessageUpdate]:
    if message.thinking:
        yield covo.MessageUpdate("thinking", message.thinking)
    if message.text:
        yield covo.MessageUpdate("text", message.text)
    for call in message.tool_calls:
        yield covo.MessageUpdate("tool_call", dumps(call.arguments).decode(), call.id, call.name)


def _with_stand_ins(update: covo.MessageUpdate, request: covo.ModelRequest) -> str:
    spec = next((tool for tool in request.tools if tool.name == update.name), None)
    if spec is None or MASK not in update.delta:
        return update.delta
    try:
        return dumps(unmasked(loads(update.delta), spec.parameters)).decode()
    except ValueError:  # it was not JSON the first time either
        return update.delta


def unmasked(arguments: Any, schema: Schema) -> Any:
    """Arguments with a stand-in for each mask that the schema would refuse, as for a number."""

    def stand_in(text: str, rules: list[Schema]) -> Any:
        for rule in rules if text == MASK else ():
            if rule.keys() & {"type", "enum", "const"} and rule.get("type") != "null":
                return example(rule, MASK, schema)
        return text

    return map_leaves(arguments, schema, str, stand_in)


def _value_of(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        value = loads(text)
        if not isinstance(value, str) and dumps(value).decode() == text:
            return value
    return text


def _ends_that_led_to_doubt(run: RecordedRun) -> Iterable[int | None]:
    """The `seq` of each `tool_execution_end` after which the flow took its `unknown=` edge."""
    latest = {}
    for event in run.events:
        if isinstance(event, covo.ToolExecutionEnd):
            latest[event.name] = event.seq
        elif isinstance(event, covo.StageChange) and event.cause == "unknown":
            yield latest.get(event.trigger)


class RecordedTools:
    """Does for each call what its tool did: the updates, the custom events and the outcome.

    With `as_data`, a result that is JSON is given as its value, which flows and rules go by.
    """

    def __init__(self, run: RecordedRun, as_data: bool) -> None:
        self._run = run
        self._as_data = as_data
        # A list for each time that an id ran: it is free again once the history is replaced.
        self._calls: dict[str, deque[list[covo.AgentEvent]]] = defaultdict(deque)
        self._unknown = set(_ends_that_led_to_doubt(run))
        for event in run.events:
            if isinstance(event, covo.ToolExecutionStart):
                self._calls[event.call_id].append([])
            elif isinstance(event, covo.ToolExecutionUpdate | covo.ToolExecutionEnd):
                self._calls[event.call_id][-1].append(event)
            elif times := self._calls.get(run.emitted_by.get(event.seq, "")):
                times[-1].append(event)

    async def play(self, context: covo.ToolContext[Any]) -> Any:
        """Return or raise what the call did."""
        times, end = self._calls[context.call_id], None
        for event in times.popleft() if times else ():
            if isinstance(event, covo.ToolExecutionUpdate):
                context.update(event.data)
            elif isinstance(event, covo.Custom):
                context.emit(event.name, event.data)
                if event.name == LLM_CALL and isinstance(event.data, dict):
                    context.add_usage(usage_in(event.data))
            elif isinstance(event, covo.ToolExecutionEnd):
                end = event
        if end is not None and end.status == "paused":  # as a sub-agent does
            raise covo.ToolPaused([covo.PendingCall(context.call_id, context.name, {}, "recorded")])
        if end is None or end.result is None:
            raise covo.ToolError("The recording has no result for this call.")
        text = end.result.text
        if context.approved and text.startswith(
            covo.call_notes.EDITED
        ):  # the engine will say that again
            text = text.partition("\n")[2]
        if end.status == "completed":
            if end.result.attachments:
                return [text, *end.result.attachments]
            return _value_of(text) if self._as_data else text
        if end.status == "cancelled" or text in UNEXPECTED or end.seq in self._unknown:
            context.note_effect()  # or else it counts as never begun
        if end.status == "cancelled":
            await _be_stopped(self._run)
        if end.status == "denied":
            raise rebuilt(end.error, covo.Deny, text)
        if text == covo.call_notes.UNREADABLE:
            raise rebuilt(end.error, covo.UnfaithfulResult)
        if text == covo.call_notes.FAILED:
            raise rebuilt(end.error, RuntimeError)
        raise rebuilt(end.error, covo.ToolError, text)
