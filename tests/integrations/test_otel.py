import asyncio
import json
from contextlib import suppress

import httpx
import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.trace import SpanKind, StatusCode, get_current_span

from covo_fsm import (
    Agent,
    Approve,
    BaseLifecycleHook,
    Deny,
    Image,
    ModelSettings,
    ProviderError,
    RunCancelled,
    RunDenied,
    Usage,
    UsageError,
    tool,
)
from covo_fsm.integrations.otel import OpenTelemetryHook
from covo_fsm.model import Delta, Finish
from covo_fsm.policies import GuardrailHook, Redactor
from covo_fsm.providers import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from covo_fsm.testing import ScriptedProvider, call, check_hook
from tests.flows.support import calls, checkout, shop
from tests.support import add

CHAT = "chat scripted"


class Telemetry(SpanProcessor):
    def __init__(self):
        self.started, self.spans, self.reader = [], [], InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(self)
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": traces, "meter_provider": meters}
        self.span = traces.get_tracer("test").start_as_current_span

    def on_start(self, span, parent_context=None):
        self.started.append(span)

    def on_end(self, span):
        self.spans.append(span)

    def hook(self, name=None, **options):
        return OpenTelemetryHook(name, **self.providers, **options)

    def agent(self, script, *, hooks=(), **options):
        return Agent(ScriptedProvider(script), hooks=[self.hook(), *hooks], **options)

    def tree(self, parent=None):
        """Spans in the order of their start, each as its name or as (name, children)."""
        under = [s for s in self.started if (s.parent and s.parent.span_id) == parent]
        return [(s.name, t) if (t := self.tree(s.context.span_id)) else s.name for s in under]

    def outcomes(self):
        return [
            (s.name, s.attributes["covo_fsm.status"], s.attributes.get("error.type"))
            for s in self.spans
        ]

    def points(self, name):
        (scope,) = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        return next(metric.data.data_points for metric in scope.metrics if metric.name == name)

    def everything(self):
        return "".join(s.to_json() for s in self.spans) + self.reader.get_metrics_data().to_json()


@pytest.fixture
def otel(caplog):
    yield (telemetry := Telemetry())
    assert len(telemetry.started) == len(telemetry.spans)
    for span in telemetry.spans:
        assert (span.status.status_code is StatusCode.ERROR) == ("error.type" in span.attributes)
    assert not [r for r in caplog.get_records("call") if r.name.startswith("opentelemetry")]


async def test_spans_and_metrics_follow_the_conventions(otel):
    script = [[call("add", a=1, b=2), Usage(10, 2, cached_tokens=4)], ["3", Usage(20, 1)]]
    agent = Agent(ScriptedProvider(script), tools=[add], hooks=[otel.hook("sums")])
    result = await agent.run("Add", session_id="s", settings=ModelSettings(temperature=0.0))
    assert otel.tree() == [("invoke_agent sums", [CHAT, "execute_tool add", CHAT])]
    chat, added, _, run = otel.spans
    assert [chat.kind, added.kind, run.kind] == [SpanKind.CLIENT, *[SpanKind.INTERNAL] * 2]
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "ScriptedProvider",
        "gen_ai.request.model": "scripted",
        "gen_ai.request.temperature": 0.0,
        "gen_ai.conversation.id": "s",
        "gen_ai.response.finish_reasons": ("tool_call",),
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 2,
        "gen_ai.usage.cache_read.input_tokens": 4,
        "covo_fsm.attempt": 1,
        "covo_fsm.status": "completed",
    }
    assert added.attributes["gen_ai.tool.call.id"] == result.messages[2].call_id
    assert run.attributes["gen_ai.usage.input_tokens"] == 30
    assert run.attributes["covo_fsm.run_id"] == result.run_id
    for name, total in [("input_tokens", 30), ("output_tokens", 3)]:
        (counted,) = otel.points(f"gen_ai.client.inference.usage.{name}")
        (spread,) = otel.points(f"gen_ai.client.inference.operation.{name}")
        assert (counted.value, spread.sum, spread.count) == (total, total, 2)
        assert counted.attributes["gen_ai.token.modality"] == "unknown"
    for name, count in [("client.inference", 2), ("execute_tool", 1), ("invoke_agent", 1)]:
        assert [point.count for point in otel.points(f"gen_ai.{name}.duration")] == [count]


@pytest.mark.parametrize(
    ("reason", "reported"), [("stop", "stop"), ("length", "length"), ("filter", "content_filter")]
)
async def test_a_chat_span_tells_what_the_provider_said_of_its_reply(otel, reason, reported):
    class Model:
        async def stream(self, request):
            yield Delta("text", "Once upon")
            yield Usage(10, 2, cache_write_tokens=8)
            yield Finish(reason, response_id="r1", model="m-2027")

    with suppress(ProviderError):
        await Agent(Model(), hooks=[otel.hook()]).run("Go")
    chat = otel.spans[0].attributes
    assert chat["gen_ai.response.finish_reasons"] == (reported,)
    assert (chat["gen_ai.response.id"], chat["gen_ai.response.model"]) == ("r1", "m-2027")
    assert chat["gen_ai.usage.cache_write.input_tokens"] == 8
    (written,) = otel.points("gen_ai.client.inference.usage.cache_write.input_tokens")
    assert written.attributes["gen_ai.response.model"] == "m-2027"
    assert "gen_ai.response.id" not in written.attributes


@pytest.mark.parametrize("at_once", [1, 32])
@pytest.mark.parametrize("sync", [False, True])
async def test_spans_nest_from_the_caller_down_to_a_sub_agents_tool(otel, at_once, sync):
    def blocking():
        with otel.span("in blocking"):
            pass

    async def waiting():
        with otel.span("in waiting"):
            await asyncio.sleep(0)

    ask = otel.agent([call("waiting"), "ok"], tools=[waiting]).as_tool("ask", "Ask.")
    script = [[call("blocking"), call("waiting"), call("ask", prompt="go")], "ok"]
    agent = otel.agent(script, tools=[blocking, waiting, ask], max_parallel_tools=at_once)
    with otel.span("request") as request:
        agent.run_sync("Go") if sync else await agent.run("Go")
        assert get_current_span() is request
    waited = ("execute_tool waiting", ["in waiting"])
    asked = ("execute_tool ask", [("invoke_agent", [CHAT, waited, CHAT])])
    run = [CHAT, ("execute_tool blocking", ["in blocking"]), waited, asked, CHAT]
    assert otel.tree() == [("request", [("invoke_agent", run)])]


async def test_concurrent_runs_keep_their_own_traces(otel):
    together = asyncio.Barrier(20)

    async def meet(who: str):
        await together.wait()
        with otel.span(who):
            pass

    def reply(request):
        last = request.messages[-1]
        return "ok" if last.role == "tool" else [call("meet", who=last.text + n) for n in "ab"]

    async def serve(name):
        with otel.span(name):
            await agent.run(name)

    agent = otel.agent(reply, tools=[meet])
    await asyncio.gather(*map(serve, "0123456789"))
    for name, [(_, run)] in otel.tree():
        assert run == [CHAT, *[("execute_tool meet", [name + n]) for n in "ab"], CHAT]
    assert len(otel.tree()) == 10


async def test_each_attempt_has_a_span_around_its_request(otel):
    def overloaded(request):
        with otel.span("POST"):
            return httpx.Response(529, headers={"retry-after": "0"}, json={})

    async with httpx.AsyncClient(transport=httpx.MockTransport(overloaded)) as client:
        models = [Anthropic("claude", api_key="k", http_client=client), ScriptedProvider("ok")]
        await Agent(models, hooks=[otel.hook()], max_retries=1).run("Go")
    assert otel.tree() == [("invoke_agent", [*[("chat claude", ["POST"])] * 2, CHAT])]
    chats = [span.attributes for span in otel.spans if span.name.startswith("chat")]
    assert [(a["gen_ai.provider.name"], a.get("error.type")) for a in chats] == [
        *[("anthropic", "ProviderError")] * 2,
        ("ScriptedProvider", None),
    ]


@pytest.mark.parametrize(
    ("kind", "url", "vendor", "told"),
    [
        (OpenAIChat, "https://api.groq.com/openai/v1", None, ("groq", "api.groq.com", 443)),
        (OpenAIChat, "http://[::1]:81/secret?key=secret", "vllm", ("vllm", "::1", 81)),
        (OpenAIResponses, "http://gateway", None, ("openai", "gateway", 80)),
        (Anthropic, "https://api.deepseek.com/a", None, ("deepseek", "api.deepseek.com", 443)),
        (Gemini, "https://gateway", None, ("gcp.gemini", "gateway", 443)),
    ],
)
async def test_a_request_names_its_vendor_and_server(otel, kind, url, vendor, told):
    refuses = httpx.MockTransport(lambda request: httpx.Response(400, json={}))
    async with httpx.AsyncClient(transport=refuses) as client:
        model = kind("m", base_url=url, vendor=vendor, api_key="secret", http_client=client)
        with pytest.raises(ProviderError):
            await Agent(model, hooks=[otel.hook()]).run("Go")
    (point,) = otel.points("gen_ai.client.inference.duration")
    for found in (otel.spans[0].attributes, point.attributes):
        assert (
            found["gen_ai.provider.name"],
            found["server.address"],
            found["server.port"],
        ) == told
    assert "secret" not in otel.everything()


@pytest.mark.parametrize("phase", ["before_any_run", "before_turn", "before_model_call"])
async def test_a_denied_run_has_a_span_and_its_request_none(otel, phase):
    def deny(self, context):
        raise Deny

    with pytest.raises(RunDenied):
        await otel.agent("ok", hooks=[type("No", (BaseLifecycleHook,), {phase: deny})()]).run("Go")
    assert [outcome[:2] for outcome in otel.outcomes()] == [("invoke_agent", "denied")]


async def test_a_pause_is_no_error_and_the_call_gets_its_span_on_resume(otel):
    agent = otel.agent([call("add", a=1, b=2), "3"], tools=[tool(add, needs_approval=True)])
    paused = await agent.run("Go")
    await agent.resume(paused.session_id, {paused.pending[0].id: Approve()})
    assert otel.tree() == [("invoke_agent", [CHAT]), ("invoke_agent", ["execute_tool add", CHAT])]
    assert otel.outcomes()[1] == ("invoke_agent", "paused", None)
    assert otel.spans[1].attributes["gen_ai.conversation.id"] == paused.session_id
    (skipped,) = [event.attributes for event in otel.spans[1].events]
    assert (skipped["gen_ai.tool.name"], skipped["covo_fsm.reason"]) == ("add", "pending")


@pytest.mark.parametrize("where", [CHAT, "execute_tool wait"])
async def test_cancellation_ends_the_open_spans_as_no_error(otel, where):
    inside = asyncio.Event()

    async def wait():
        inside.set()
        await asyncio.Event().wait()

    script = [lambda request: wait()] if where == CHAT else [[call("wait"), call("wait")]]
    run = await otel.agent(script, tools=[wait]).start("Go")
    await inside.wait()
    run.cancel()
    with pytest.raises(RunCancelled):
        await run.result()
    assert otel.outcomes()[-2:] == [(where, "cancelled", None), ("invoke_agent", "cancelled", None)]


async def run_full_of(text, hook):
    def say(words: str) -> str:
        return words

    def fail(words: str) -> str:
        raise KeyError(words)

    def check(message):
        if message.text.startswith("Rejected"):
            raise Deny(text)

    calls = [call("say", words=text), call("fail", words=text), call(text)]
    model = ScriptedProvider([[text, *calls], f"Rejected {text}", ProviderError(text)])
    agent = Agent(model, system_prompt=text, tools=[say, fail], hooks=[hook, GuardrailHook(check)])
    with pytest.raises(ProviderError):
        await agent.run([text, Image(url="https://example.com/signed")])


async def test_there_is_no_content_by_default(otel):
    await run_full_of("private", otel.hook())
    assert "private" not in otel.everything()
    assert {("execute_tool fail", "failed", "KeyError"), (CHAT, "rejected", "Deny")} < {
        *otel.outcomes()
    }


@pytest.mark.parametrize(
    ("secret", "redact"), [("sk-abcdefgh12345678", None), ("NO123", Redactor([r"NO\d+"]))]
)
async def test_content_that_is_asked_for_is_redacted(otel, secret, redact):
    await run_full_of(f"use {secret}", otel.hook(content=True, redact=redact))
    assert secret not in otel.everything() and "signed" not in otel.everything()
    clean = {"type": "text", "content": "use [REDACTED]"}
    chat, spans = otel.spans[0].attributes, {span.name: span.attributes for span in otel.spans}
    assert json.loads(chat["gen_ai.system_instructions"]) == [clean]
    assert json.loads(chat["gen_ai.input.messages"])[0]["parts"][0] == clean
    assert json.loads(chat["gen_ai.output.messages"])[0]["parts"][0] == clean
    assert spans["execute_tool say"]["gen_ai.tool.call.arguments"] == '{"words": "use [REDACTED]"}'
    assert spans["execute_tool say"]["gen_ai.tool.call.result"] == "use [REDACTED]"
    assert spans["invoke_agent"]["covo_fsm.error"] == "ProviderError: use [REDACTED]"


async def test_a_broken_redactor_stops_the_run_and_lets_nothing_out(otel):
    hook = otel.hook(content=True, redact=lambda data: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await Agent(ScriptedProvider("ok"), hooks=[hook]).run("private")
    assert len(otel.spans) == 2 and "private" not in otel.everything()


@pytest.mark.parametrize("options", [{"content": "false"}, {"redact": True}, {"agent_name": 1}])
def test_a_bad_option_is_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        OpenTelemetryHook(**options)


def test_it_passes_the_conformance_check_and_ends_every_span(otel, sampled_checks):
    check_hook(lambda: otel.hook(content=True))
    assert otel.spans


async def test_the_runs_span_has_its_stage_and_an_event_for_each_move():
    seen = Telemetry()
    agent = shop(flow=checkout, hooks=[seen.hook()])
    await agent.play(calls("verify pay:break"))
    await agent.signal("s", "paid")
    await shop(hooks=[seen.hook()]).play()
    runs = [span for span in seen.spans if span.name == "invoke_agent"]
    assert [run.attributes.get("covo_fsm.stage") for run in runs] == ["review", "done", None]
    keys = [f"covo_fsm.{name}" for name in ("source", "dest", "trigger", "cause")]
    assert [(e.name, *map(e.attributes.get, keys)) for run in runs for e in run.events] == [
        ("covo_fsm.stage_change", "identify", "quoted", "verify", "tool"),
        ("covo_fsm.stage_change", "quoted", "review", "pay", "unknown"),
        ("covo_fsm.stage_change", "review", "done", "paid", "signal"),
    ]
