"""A record of every phase of every run."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from itertools import count
from time import time
from typing import Any

from covo_fsm import (
    AgentContext,
    AgentEvent,
    AssistantMessage,
    BaseLifecycleHook,
    BatchContext,
    Message,
    ModelContext,
    PersistContext,
    RunContext,
    UsageError,
    UserMessage,
)
from covo_fsm._support.json import is_large, json_copy
from covo_fsm._support.redaction import Redactor
from covo_fsm._support.threads import off_loop_if
from covo_fsm.machine import describe, to_data

AUDIT_FORMAT = 1

AuditRecord = dict[str, Any]
AuditSink = Callable[[AuditRecord], object]

# What happens without a lifecycle hook of its own, and which of its fields to record.
AUDITED_EVENTS = {
    "tool_execution_start": ("call_id", "name", "arguments"),
    "tool_execution_end": ("call_id", "name", "status", "error"),
    "tool_skipped": ("call_id", "name", "reason", "detail"),
    "history_replace": ("messages",),
    "stage_change": ("source", "dest", "trigger", "cause"),
}


def _data(value: AgentEvent | Message) -> dict[str, Any]:
    """JSON data without the bulk that no one can read: signatures, and the bytes of files."""
    data = to_data(value)
    for message in data.get("messages", [data]):
        message.pop("native", None)
        parts = message.get("attachments") or message.get("content")
        for part in parts if isinstance(parts, list) else ():
            if isinstance(part, dict):
                part.pop("data", None)
    return data


async def _finish(write: Awaitable[object]) -> None:
    """Let a write end before a cancellation goes on, or its record would be lost or overtaken."""
    task = asyncio.ensure_future(write)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task  # the run cancels this too, once its hooks have had their time
        raise


class _Trail:
    """One run's records that the sink has not had yet. A large one has yet to be redacted."""

    def __init__(self) -> None:
        self.unsent: deque[AuditRecord | Callable[[], AuditRecord]] = deque()
        self.numbers = count()


class AuditHook(BaseLifecycleHook[Any]):
    """Gives `sink`, sync or async, a redacted record of each phase. If it raises, the run stops.

    Put this first among the hooks: a guard that refuses hides the phase from those after it.

    `redact` is a function of JSON data, by default `Redactor()`.
    """

    holds_updates = False

    def __init__(self, sink: AuditSink, *, redact: Callable[[Any], Any] | None = None) -> None:
        if isinstance(sink, type) or isinstance(redact, type):
            raise UsageError("sink and redact take an instance, such as LoggingSink(), not a class")
        if not callable(sink):
            raise UsageError("sink is a function of one record, such as JsonlSink(path)")
        if not (redact is None or callable(redact)):
            raise UsageError("redact is a function of JSON data, such as Redactor()")
        self._sink = sink
        self._redact = redact or Redactor()
        self._trails: dict[str, _Trail] = {}

    def _note(self, context: RunContext[Any], phase: str, details: dict[str, Any]) -> None:
        trail = self._trails[context.run_id]
        header = {"v": AUDIT_FORMAT, "time": time(), "number": next(trail.numbers), "phase": phase}
        place = {"run_id": context.run_id, "session_id": context.session_id, "turn": context.turn}
        if context.stage is not None:
            place["stage"] = context.stage

        def record() -> AuditRecord:
            return dict(header | place | self._redact(json_copy(details)))

        trail.unsent.append(record if is_large(details) else record())

    async def _record(self, context: RunContext[Any], phase: str, **details: Any) -> None:
        if phase.startswith("after_"):
            details = {"status": context.status, "error": describe(context.error), **details}
        self._note(context, phase, details)
        unsent = self._trails[context.run_id].unsent
        while unsent:
            record = unsent.popleft()
            if callable(record):
                await _finish(self._send_large(record))
            elif isawaitable(written := self._sink(record)):
                await _finish(written)

    async def _send_large(self, record: Callable[[], AuditRecord]) -> None:
        if isawaitable(written := self._sink(await off_loop_if(True, record))):
            await written

    async def before_any_run(self, context: AgentContext[Any]) -> None:
        def note_event(event: AgentEvent) -> None:
            if fields := AUDITED_EVENTS.get(event.type):
                data = _data(event)
                self._note(context, event.type.value, {field: data[field] for field in fields})

        self._trails[context.run_id] = _Trail()
        prompt = None if context.prompt is None else _data(UserMessage(context.prompt))["content"]
        try:
            await self._record(context, "before_any_run", entry=context.entry, prompt=prompt)
        except BaseException:
            del self._trails[context.run_id]  # no after-half will come to do it
            raise
        context.subscribe(note_event)

    async def after_any_run(self, context: AgentContext[Any]) -> None:
        try:
            await self._record(context, "after_any_run", usage=_tokens(context))
        finally:
            del self._trails[context.run_id]

    async def before_agent_run(self, context: AgentContext[Any]) -> None:
        await self._record(context, "before_agent_run")

    async def after_agent_run(self, context: AgentContext[Any]) -> None:
        await self._record(context, "after_agent_run")

    async def before_turn(self, context: RunContext[Any]) -> None:
        await self._record(context, "before_turn")

    async def after_turn(self, context: RunContext[Any]) -> None:
        await self._record(context, "after_turn")

    async def before_model_call(self, context: ModelContext[Any]) -> None:
        request = context.request
        tools = [tool.name for tool in request.tools]
        await self._record(
            context, "before_model_call", messages=len(request.messages), tools=tools
        )

    async def check_response(self, context: ModelContext[Any]) -> None:
        await self._record(context, "check_response")  # not its text, which may yet be rejected

    async def after_model_call(self, context: ModelContext[Any]) -> None:
        await self._record(context, "after_model_call", usage=_tokens(context))

    async def before_tool_batch(self, context: BatchContext[Any]) -> None:
        calls = _data(AssistantMessage(tool_calls=context.calls))["tool_calls"]
        decisions = [
            {"id": id, "decision": type(each).__name__.lower(), "by": each.by}
            for id, each in context.decisions.items()
        ]
        await self._record(context, "before_tool_batch", calls=calls, decisions=decisions)

    async def after_tool_batch(self, context: BatchContext[Any]) -> None:
        await self._record(context, "after_tool_batch")

    async def before_message_persist(self, context: PersistContext[Any]) -> None:
        try:
            await self._record(context, "before_message_persist", role=context.message.role)
        except Exception as error:
            if context.message.role != "tool":
                raise
            context.stop(error)  # the tool has run, and raising would lose its result

    async def after_message_persist(self, context: PersistContext[Any]) -> None:
        stored = _data(context.message) if context.status == "completed" else None
        await self._record(context, "after_message_persist", message=stored)


def _tokens(context: RunContext[Any]) -> dict[str, int]:
    return {"input": context.usage.input_tokens, "output": context.usage.output_tokens}
