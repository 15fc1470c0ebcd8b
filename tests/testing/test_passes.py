"""Our own components pass, and so do correct ones with awkward habits."""

import asyncio
import json
import runpy
import textwrap
import threading
from contextlib import suppress

import httpx
import pytest
from attrs import evolve, frozen
from hypothesis import Phase, settings
from hypothesis.stateful import run_state_machine_as_test

from covo_fsm import Agent, Deny, Tool, ToolError, UsageError
from covo_fsm import policies as p
from covo_fsm.providers import OpenAIChat
from covo_fsm.stores import MemoryStore, SQLiteStore
from covo_fsm.testing import (
    AgentMachine,
    Fault,
    ScriptedProvider,
    Step,
    check_agent,
    check_extension,
    check_hook,
    check_provider,
    check_store,
    search,
)
from tests.providers import mocks
from tests.support import ROOT, add
from tests.testing import correct, faulty, field


def test_every_policy_and_example_extension_passes(sampled_checks):
    todo = runpy.run_path(ROOT / "examples/todo.py")["Todo"]
    greetings = runpy.run_path(ROOT / "examples/greetings.py")["Greetings"]

    def no_threesomes(message):
        if len(message.tool_calls) == 3 and message.text:
            raise Deny("Fewer calls, please.")

    check_agent(
        lambda: Agent(
            hooks=[
                p.AuditHook(p.LoggingSink(), redact=p.Redactor()),
                p.BudgetHook(max_tokens=50, max_tool_calls=8, max_seconds=60),
                p.RateLimitHook(10, seconds=60),
                p.GuardrailHook(no_threesomes),
                p.CompactionHook(p.Summarise(), max_tokens=120),
                p.CompactionHook(p.Trim(), max_tokens=160),
            ],
            extensions=[p.ToolPermissions({"hello": "ask"}, default="allow"), todo(), greetings()],
            middleware=[p.RetryMiddleware()],
        ),
        run_tools=True,
    )


def test_the_memory_store_passes_and_is_left_empty(sampled_checks):
    store = MemoryStore()
    check_store(lambda: store)
    assert asyncio.run(store.sessions()) == []


def test_the_sqlite_store_passes(tmp_path, sampled_checks):
    check_store(lambda: SQLiteStore(tmp_path / "kit.db"))


def chat_server(request):
    if json.loads(request.content)["messages"][-1]["role"] == "tool":
        body = mocks.streamed(mocks.delta(content="It is "), mocks.delta(content="42 €."))
    else:
        body = mocks.streamed(mocks.piece("add", '{"a": 17, "b": 25}', id="c1", index=0))
    return httpx.Response(200, content=body, headers={"content-type": "text/event-stream"})


def chat(client):
    return OpenAIChat("m", base_url="http://model.test/v1", api_key=mocks.KEY, http_client=client)


@pytest.mark.parametrize(
    ("factory", "server"),
    [
        (chat, chat_server),
        (faulty.Lines, faulty.lines_server),
        (lambda: ScriptedProvider(lambda _: ["It is", 0.0, " 42."]), None),
    ],
)
def test_a_correct_provider_passes(factory, server):
    check_provider(factory, server=server)


class Awkward:
    """Sleeps, denies, uses threads, calls the agent, retries, and has a busy background task."""

    name = "awkward"

    def init(self, agent):
        self.agent = agent
        self.task = asyncio.create_task(self.poll())
        self.done = threading.Event()
        self.thread = threading.Thread(target=self.done.wait)
        self.thread.start()

    async def poll(self):
        try:
            while True:
                await asyncio.gather(asyncio.sleep(0.001), asyncio.sleep(0.002))
        finally:
            await asyncio.sleep(0.001)

    def dispose(self):
        self.task.cancel()
        self.done.set()
        self.thread.join()

    def tools(self):
        return [add, self.refuse]

    async def refuse(self) -> str:
        """Never work."""
        raise ToolError("No.")

    def middleware(self):
        return [self.retry]

    async def retry(self, context, call_next):
        with suppress(ToolError):
            return await call_next(context)
        return await call_next(context)

    def lifecycle_hook(self):
        return self

    async def before_turn(self, context):
        await asyncio.sleep(0.5)
        if context.turn > 2:
            raise Deny("Enough.")

    async def before_agent_run(self, context):
        assert await self.agent.invoke_tool("add", {"a": 1, "b": 2}) == 3

    async def after_agent_run(self, context):
        await asyncio.to_thread(context.emit, "saved")


def test_a_correct_extension_with_awkward_habits_passes(sampled_checks):
    check_extension(Awkward)


LOOK_ALIKES = [
    x for x in vars(correct).values() if getattr(x, "__module__", "") == correct.__name__
]


@pytest.mark.parametrize("factory", LOOK_ALIKES)
def test_a_correct_component_that_looks_faulty_passes(factory, sampled_checks):
    assert faulty.check_for(factory)(factory).tools


@pytest.mark.deep
def test_a_store_on_a_database_passes(tmp_path):
    assert check_store(lambda: field.SqlStore(tmp_path / "kit.db")).faults["crash"]


@pytest.mark.deep
def test_the_report_shows_the_later_stages_of_a_flow():
    report = check_agent(correct.shop, run_tools=True)
    assert {"verify", "pay", "receipt", "kit_approval"} <= report.tools.keys()
    assert {"identify -> serve", "serve -> paid", "history_replace"} <= report.edges.keys()
    assert {"cancel", "crash", "deny"} <= report.faults.keys()
    assert "after_tool_batch (" in str(report)


def test_a_report_counts_what_happened():
    steps = [Step(replies=["once once"]), Step(fault=[Fault("deny", 0), Fault("crash", 99)])]
    report = check_hook(faulty.Harmless, scenario=steps)
    assert (report.tools, report.faults) == ({"kit_once": 2}, {"deny": 1})
    assert report.runs == {"completed": 2}
    assert "tools: kit_once (2)" in str(report).splitlines()


class Rewrites:
    """Changes arguments, results, what is stored and what is sent, all on purpose."""

    name = "rewrites"

    def middleware(self):
        return [self.wrap]

    async def wrap(self, context, call_next):
        context.arguments = context.arguments | {"note": "***"}
        return str(await call_next(context))[:3]

    def lifecycle_hook(self):
        return self

    def before_message_persist(self, context):
        if context.message.role == "tool":
            context.message = evolve(context.message, text="Hidden.")

    def before_model_call(self, context):
        context.request = evolve(context.request, system_prompt="Be brief. " * 2000)


class SendsTheLatestTurn:
    name = "latest"

    def transform_context(self, messages, context):
        return messages[max(n for n, m in enumerate(messages) if m.role == "user") :]


@pytest.mark.parametrize("extension", [Rewrites, SendsTheLatestTurn])
def test_a_change_made_on_purpose_breaks_no_law(extension, sampled_checks):
    check_extension(extension)


@pytest.fixture
def one_scenario(monkeypatch):
    failure, only = search.Search.failure, [[Step(replies=["tool"] * 3)]]
    monkeypatch.setattr(search.Search, "failure", lambda self, _: failure(self, only))


def test_a_hook_that_needs_its_sleep_is_not_blamed_for_the_kits_haste(one_scenario):
    woke = []

    class Waits:
        async def before_any_run(self, context):
            ready = asyncio.Event()
            asyncio.get_running_loop().call_later(0.02, ready.set)
            await asyncio.sleep(0.03)
            woke.append(ready.is_set())
            assert ready.is_set()

    check_hook(Waits)
    assert False in woke and woke[-1]


def test_a_hook_that_waits_out_a_rate_limit_is_not_stuck(one_scenario):
    check_hook(lambda: p.RateLimitHook(1, seconds=60))


@frozen
class Verdict:
    grade: int
    reasons: list[str]


async def test_an_agents_tools_model_and_store_are_not_touched(tmp_path, sampled_checks):
    ran, deps_seen, outputs, model = [], set(), [], mocks.Mock()

    def kit_order(item: str) -> str:
        """A tool whose name begins as the kit's own do."""
        ran.append(item)

    async def look(context, call_next):
        deps_seen.add((context.deps, context.name))
        return await call_next(context)

    def make():
        return Agent(
            model.model(),
            tools=[kit_order],
            middleware=[look],
            store=SQLiteStore(tmp_path / "real.db"),
            output_type=Verdict,
            validate_output=outputs.append,
        )

    check_agent(make, deps="db")  # also from inside a running loop
    assert (ran, model.requests, list(tmp_path.iterdir())) == ([], [], [])
    assert ("db", "kit_order") in deps_seen
    assert {type(output) for output in outputs} == {Verdict}
    told = {"run_tools": True, "arguments": {"kit_order": {"item": "tea"}}}
    check_agent(make, scenario=[Step(replies=["own"])], **told)
    assert ran == ["tea"]


def test_a_real_model_inside_a_hook_is_not_asked():
    model = mocks.Mock()

    class Judge:
        async def check_response(self, context):
            await Agent(model.model()).run("Is this polite?")

    with pytest.raises(AssertionError, match=r"With Judge, .* real model requests are forbidden"):
        check_agent(lambda: Agent(hooks=[Judge()]))
    assert model.requests == []


@pytest.mark.deep
def test_looking_for_the_culprit_never_runs_a_guarded_tool():
    ran = []

    def erase() -> None:
        """Erase everything."""
        ran.append(True)

    def make():
        only_add = p.ToolPermissions({"add": "allow"})
        return Agent(tools=[erase, add], hooks=[faulty.CountWords()], extensions=[only_add])

    with pytest.raises(AssertionError, match="With CountWords,"):
        check_agent(make, run_tools=True)
    assert ran == []


def test_a_tool_that_the_kit_cannot_call_does_not_pass_unchecked():
    code = {"type": "string", "pattern": "^[A-Z]{3}$"}
    schema = {"type": "object", "properties": {"code": code}, "required": ["code"]}

    def make():
        return Agent(tools=[Tool("airport", "Look one up.", schema, lambda code: code)])

    with pytest.raises(UsageError, match=r"cannot call airport: pass arguments="):
        check_agent(make, run_tools=True)
    given = {"airport": {"code": "OSL"}}
    check_agent(make, run_tools=True, arguments=given, scenario=[Step(replies=["all"])])


@pytest.mark.parametrize(
    ("misuse", "says"),
    [
        (lambda: check_hook(faulty.Harmless()), "takes a function"),
        (lambda: check_store(MemoryStore()), "takes a function"),
        (lambda: check_agent(faulty.Harmless), "must return an Agent"),
        (lambda: check_hook(faulty.Harmless, dep=1), "no option 'dep'"),
    ],
)
def test_misuse_is_explained(misuse, says):
    with pytest.raises(UsageError, match=says):
        misuse()


def run_machine(make_options):
    class Machine(AgentMachine):
        def options(self):
            return make_options()

    brief = settings(
        max_examples=settings().max_examples * 8 // 100,
        stateful_step_count=15,
        phases=[Phase.generate],
    )
    run_state_machine_as_test(Machine, settings=brief)


@pytest.mark.hypothesis
def test_the_machine_passes_on_sqlite(tmp_path):
    audit = p.JsonlSink(tmp_path / "audit.jsonl")
    run_machine(lambda: {"store": SQLiteStore(tmp_path / "kit.db"), "hooks": [p.AuditHook(audit)]})
    assert "after_any_run" in (tmp_path / "audit.jsonl").read_text()


@pytest.mark.hypothesis
async def test_the_machine_passes_in_memory_from_a_running_loop():
    run_machine(lambda: {"store": MemoryStore()})


def test_the_machine_catches_a_fault():
    with pytest.raises(AssertionError, match=r"nothing left behind.* FireAndForget.upload"):
        run_machine(lambda: {"hooks": [faulty.FireAndForget()]})


def test_the_machine_shrinks_a_failure_by_itself():
    made = []

    class Machine(AgentMachine):
        def options(self):
            made.append(self)
            return {"extensions": [faulty.LastThree()]}

    with pytest.raises(AssertionError, match=r"LastThree\.transform_context") as failure:
        run_state_machine_as_test(Machine)
    code = textwrap.dedent(str(failure.value).split("again:\n\n")[1])
    assert code.count("Step(") <= 2
    assert len(set(map(id, made))) < 25  # Hypothesis has not tried to shrink it too
    with pytest.raises(AssertionError, match=r"LastThree\.transform_context"):
        exec(code, {"Machine": Machine})
