"""Spans and metrics by OpenTelemetry's GenAI conventions."""

import json
import time
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

from covo_fsm import (
    AgentContext,
    AgentEvent,
    AssistantMessage,
    BaseLifecycleHook,
    Message,
    MessageEnd,
    MessageStart,
    ModelContext,
    StageChange,
    Status,
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolResult,
    ToolSkipped,
    Usage,
    UsageError,
    UserMessage,
)
from covo_fsm._support.extras import needs
from covo_fsm._support.redaction import Redactor
from covo_fsm.machine import describe

with needs("otel"):
    from opentelemetry import context as ambient
    from opentelemetry import metrics, trace

__all__ = ["OpenTelemetryHook"]

Attributes = dict[str, Any]

PROVIDER_NAMES = {  # where the conventions' name is not ours
    "openai-responses": "openai",
    "azure": "azure.ai.openai",
    "gemini": "gcp.gemini",
    "google": "gcp.gemini",
    "vertex": "gcp.vertex_ai",
    "bedrock": "aws.bedrock",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}
FINISH_REASONS = {"length": "length", "filter": "content_filter", "refusal": "content_filter"}
TOKENS = {  # the conventions' names for the fields of `Usage`
    "input_tokens": "input_tokens",
    "output_tokens": "output_tokens",
    "cache_read.input_tokens": "cached_tokens",
    "cache_write.input_tokens": "cache_write_tokens",
    "reasoning.output_tokens": "reasoning_tokens",
}
DURATIONS = {
    "invoke_agent": "gen_ai.invoke_agent.duration",
    "chat": "gen_ai.client.inference.duration",
    "execute_tool": "gen_ai.execute_tool.duration",
}
SECOND_BUCKETS = [0.01 * 2**n for n in range(14)]
TOKEN_BUCKETS = [4**n for n in range(14)]
SETTINGS = ("temperature", "top_p", "max_tokens", "seed")
ERRORS = ("failed", "denied", "rejected")


class OpenTelemetryHook(BaseLifecycleHook[Any]):
    """A span for each run, model request and tool call, and metrics of their time and tokens.

    Args:
        agent_name: Names the agent in the run's span.
        content: Whether spans also get messages, tool data and error text.
        redact: A function of JSON data that all content passes. By default, `Redactor()`.
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
    """

    def __init__(
        self,
        agent_name: str | None = None,
        *,
        content: bool = False,
        redact: Callable[[Any], Any] | None = None,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
    ) -> None:
        if not isinstance(agent_name, str | None):
            raise UsageError(f"agent_name is text, not {type(agent_name).__name__}")
        if not isinstance(content, bool):  # "false" would count as true
            raise UsageError(f"content is True or False, not {content!r}")
        if not (redact is None or callable(redact)):
            raise UsageError("redact is a function of JSON data, such as Redactor()")
        self._agent_name = agent_name
        self._redact = (redact or Redactor()) if content else None
        self._tracer = trace.get_tracer("covo_fsm", tracer_provider=tracer_provider)
        meter = metrics.get_meter("covo_fsm", meter_provider=meter_provider)
        self._durations = {
            operation: meter.create_histogram(
                name, "s", explicit_bucket_boundaries_advisory=SECOND_BUCKETS
            )
            for operation, name in DURATIONS.items()
        }
        self._token_totals = {
            field: meter.create_counter(f"gen_ai.client.inference.usage.{name}", "{token}")
            for name, field in TOKENS.items()
        }
        self._tokens_per_request = {
            field: meter.create_histogram(
                f"gen_ai.client.inference.operation.{field}",
                "{token}",
                explicit_bucket_boundaries_advisory=TOKEN_BUCKETS,
            )
            for field in ("input_tokens", "output_tokens")
        }
        self._runs: dict[str, _Run] = {}

    def before_any_run(self, context: AgentContext[Any]) -> None:
        """Open the run's span."""
        run = self._runs[context.run_id] = _Run(self, context)
        context.subscribe(run.see)

    def before_model_call(self, context: ModelContext[Any]) -> None:
        """Note the request. Its span opens only once every guard has passed."""
        self._runs[context.run_id].attempt = context

    def after_any_run(self, context: AgentContext[Any]) -> None:
        """Close the run's span."""
        run = self._runs.pop(context.run_id).whole
        run.span.set_attributes(_usage(context.usage) | _conversation(context.session_id))
        if context.stage is not None:
            run.span.set_attribute("covo_fsm.stage", context.stage)
        run.end(context.status or "failed", describe(context.error))


class _Operation:
    """A span that is the current one until `end`, which the engine reaches in the same task.

    `labels` are the attributes with few values, which metrics get too.
    """

    def __init__(
        self,
        hook: OpenTelemetryHook,
        operation: str,
        subject: str | None,
        labels: Attributes,
        details: Attributes,
    ) -> None:
        self._redact = hook._redact
        self._duration = hook._durations[operation]
        self.labels = {"gen_ai.operation.name": operation} | labels
        self.span = hook._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            kind=trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            attributes=self.labels | details,
        )
        self._token = ambient.attach(trace.set_span_in_context(self.span))
        self._began = time.perf_counter()

    def add_content(self, content: Callable[[], Attributes]) -> None:
        """The one way by which content gets into a span."""
        if self._redact is not None and self.span.is_recording():
            for key, data in content().items():
                clean = self._redact(data)
                text = clean if isinstance(clean, str) else json.dumps(clean, ensure_ascii=False)
                self.span.set_attribute(key, text)

    def end(
        self, status: Status, error: str | None, content: Callable[[], Attributes] = dict
    ) -> None:
        outcome: Attributes = {"covo_fsm.status": status}
        if status in ERRORS:
            outcome["error.type"] = error.partition(":")[0] if error else "_OTHER"
            self.span.set_status(trace.StatusCode.ERROR)
        self.span.set_attributes(outcome)
        self._duration.record(time.perf_counter() - self._began, self.labels | outcome)
        try:
            self.add_content(lambda: content() | ({"covo_fsm.error": error} if error else {}))
        finally:
            ambient.detach(self._token)
            self.span.end()


class _Run:
    """Follows one run's events. Each is dispatched in the task that does the work it tells of."""

    def __init__(self, hook: OpenTelemetryHook, context: AgentContext[Any]) -> None:
        self.hook = hook
        self.attempt: ModelContext[Any] | None = None
        self.calls: dict[str, _Operation] = {}
        name = hook._agent_name
        labels = ({"gen_ai.agent.name": name} if name else {}) | _model(context.model)
        details = {"covo_fsm.run_id": context.run_id, "covo_fsm.entry": context.entry}
        self.whole = _Operation(hook, "invoke_agent", name, labels, details)

    def see(self, event: AgentEvent) -> None:
        if handler := _HANDLERS.get(type(event)):
            handler(self, event)

    def start_chat(self, event: MessageStart) -> None:
        assert self.attempt is not None
        request = self.attempt.request
        details = _conversation(event.session_id) | {"covo_fsm.attempt": event.attempt}
        for name in SETTINGS:
            if (value := getattr(request.settings, name)) is not None:
                details[f"gen_ai.request.{name}"] = value
        if request.output is not None:
            details["gen_ai.output.type"] = "json"
        labels = _model(self.attempt.model) | _server(self.attempt.model)
        self.chat = _Operation(self.hook, "chat", event.model, labels, details)
        instructions = [{"type": "text", "content": request.system_prompt}]
        self.chat.add_content(
            lambda: (
                {"gen_ai.input.messages": list(map(_message, request.messages))}
                | ({"gen_ai.system_instructions": instructions} if request.system_prompt else {})
            )
        )

    def end_chat(self, event: MessageEnd) -> None:
        assert self.attempt is not None
        chat, reason = self.chat, "error"
        if event.status == "completed":
            reason = "tool_call" if event.message.tool_calls else "stop"
        details = _usage(event.usage)
        if finish := self.attempt.finish:
            reason = FINISH_REASONS.get(finish.reason, reason)
            if finish.response_id:
                details["gen_ai.response.id"] = finish.response_id
            if finish.model:
                chat.labels["gen_ai.response.model"] = details["gen_ai.response.model"] = (
                    finish.model
                )
        chat.span.set_attributes(details | {"gen_ai.response.finish_reasons": [reason]})
        self.count_tokens(event.usage, chat.labels)
        chat.end(
            event.status,
            event.error,
            lambda: {
                "gen_ai.output.messages": [_message(event.message) | {"finish_reason": reason}]
            },
        )

    def count_tokens(self, usage: Usage, labels: Attributes) -> None:
        for field, counter in self.hook._token_totals.items():
            if count := getattr(usage, field):  # `Usage` does not tell text from images
                counter.add(count, labels | {"gen_ai.token.modality": "unknown"})
        if usage.total_tokens:  # or else the provider did not say
            for field, histogram in self.hook._tokens_per_request.items():
                histogram.record(getattr(usage, field), labels)

    def start_call(self, event: ToolExecutionStart) -> None:
        labels = {"gen_ai.tool.name": event.name, "gen_ai.tool.type": "function"}
        details = {"gen_ai.tool.call.id": event.call_id}
        call = _Operation(self.hook, "execute_tool", event.name, labels, details)
        self.calls[event.call_id] = call
        call.add_content(lambda: {"gen_ai.tool.call.arguments": event.arguments})

    def end_call(self, event: ToolExecutionEnd) -> None:
        result = event.result if event.status == "completed" else None
        content = {"gen_ai.tool.call.result": result.text} if result else {}
        self.calls.pop(event.call_id).end(event.status, event.error, lambda: content)

    def skip_call(self, event: ToolSkipped) -> None:
        details = {"gen_ai.tool.call.id": event.call_id, "covo_fsm.reason": event.reason}
        if self.attempt is None:  # a call of an earlier run
            is_known = event.reason != "invalid"
        else:
            is_known = any(tool.name == event.name for tool in self.attempt.request.tools)
        if is_known:  # a name that the model made up is content
            details["gen_ai.tool.name"] = event.name
        self.whole.span.add_event("covo_fsm.tool_skipped", details)

    def move(self, event: StageChange) -> None:
        names = "source", "dest", "trigger", "cause"
        details = {f"covo_fsm.{name}": getattr(event, name) for name in names}
        self.whole.span.add_event("covo_fsm.stage_change", details)


_HANDLERS: dict[type, Callable[[_Run, Any], None]] = {
    MessageStart: _Run.start_chat,
    MessageEnd: _Run.end_chat,
    ToolExecutionStart: _Run.start_call,
    ToolExecutionEnd: _Run.end_call,
    ToolSkipped: _Run.skip_call,
    StageChange: _Run.move,
}


def _model(model: object) -> Attributes:
    if model is None:
        return {}
    vendor = str(getattr(model, "vendor", type(model).__name__))
    return {
        "gen_ai.provider.name": PROVIDER_NAMES.get(vendor, vendor),
        "gen_ai.request.model": str(getattr(model, "name", type(model).__name__)),
    }


def _server(model: object) -> Attributes:
    url = urlsplit(str(getattr(model, "base_url", "")))
    if not url.hostname:
        return {}
    default_port = 443 if url.scheme == "https" else 80
    return {"server.address": url.hostname, "server.port": url.port or default_port}


def _conversation(session_id: str | None) -> Attributes:
    return {"gen_ai.conversation.id": session_id} if session_id else {}


def _usage(usage: Usage) -> Attributes:
    counts = {f"gen_ai.usage.{name}": getattr(usage, field) for name, field in TOKENS.items()}
    return {key: count for key, count in counts.items() if count}


def _message(message: Message) -> Attributes:
    return {"role": message.role, "parts": list(_parts(message))}


def _parts(message: Message) -> Iterator[Attributes]:
    match message:
        case UserMessage():
            for part in message.parts:
                if isinstance(part, str):
                    yield {"type": "text", "content": part}
                else:  # neither bytes nor a signed URL can be redacted
                    yield {"type": part.kind, "mime_type": part.media_type}
        case AssistantMessage():
            for kind, text in (("reasoning", message.thinking), ("text", message.text)):
                if text:
                    yield {"type": kind, "content": text}
            for call in message.tool_calls:
                named = {"type": "tool_call", "id": call.id, "name": call.name}
                yield named | {"arguments": call.arguments}
        case ToolResult():
            yield {"type": "tool_call_response", "id": message.call_id, "response": message.text}
