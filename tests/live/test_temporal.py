import asyncio
import itertools
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial

import pytest
from temporalio import activity
from temporalio.client import Client, WorkflowFailureError, WorkflowUpdateFailedError
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.testing import ActivityEnvironment
from temporalio.worker import Replayer, Worker

from covo_fsm import (
    Agent,
    AuthenticationError,
    BaseLifecycleHook,
    Deferred,
    Deny,
    Image,
    ProviderError,
    Result,
    SessionBusy,
    StoreError,
    ToolContext,
    UsageError,
    UserMessage,
    tool,
)
from covo_fsm.integrations.temporal import (
    AgentWorkflow,
    Outcome,
    Verdict,
    Waiting,
    agent_activity,
    attach,
    give_result,
    prompts,
    submit,
)
from covo_fsm.integrations.temporal.workflow import Step
from covo_fsm.rules import at_most
from covo_fsm.stores import MemoryStore, PostgresStore
from covo_fsm.testing import ScriptedProvider, call
from tests.durable.support import Ledger, WatchedStore, results, shop
from tests.flows import support as flows
from tests.live.postgres import running_postgres
from tests.live.sandboxed_workflow import Payment, Report
from tests.live.temporal import running_temporal, worker_process
from tests.support import ROOT

pytestmark = pytest.mark.live
SECRET = "kept-from-temporal!"
BATCH = "send:a refund:b"


@pytest.fixture(scope="module")
def address():
    with running_temporal() as address:
        yield address


@pytest.fixture
async def client(address):
    return await Client.connect(address)


@pytest.fixture
def id():
    """A session's, and its task queue's."""
    return os.urandom(8).hex()


@pytest.fixture
def ledger(tmp_path):
    return Ledger(tmp_path / "ledger")


@pytest.fixture
def working(client, id):
    @asynccontextmanager
    async def working(agent, prompt="Go.", deps=None, **options):
        handle = await submit(client, agent, prompt, session_id=id, task_queue=id, **options)
        async with Worker(
            client,
            task_queue=id,
            workflows=[AgentWorkflow],
            activities=[agent_activity(agent, deps)],
            max_heartbeat_throttle_interval=timedelta(seconds=0.1),
        ):
            yield handle

    return working


async def until(condition):
    while not (value := condition()):  # pytest's timeout ends this
        await asyncio.sleep(0.02)
    return value


async def pending(handle):
    while not (waiting := await handle.query(AgentWorkflow.pending)):
        await asyncio.sleep(0.05)
    return waiting


async def recorded(handle):
    """All that Temporal keeps of a workflow."""
    return b"".join(event.SerializeToString() for event in (await handle.fetch_history()).events)


def prompts_in(messages):
    return [message.text for message in messages if message.role == "user"]


async def test_a_worker_killed_inside_a_tool_is_replaced_and_no_call_is_repeated(
    address, client, id, ledger
):
    with running_postgres() as server:
        arguments = address, id, server.url, ledger.path
        with worker_process(*arguments) as one, worker_process(*arguments) as two:
            await until(lambda: len(ledger.of("ready")) == 2)
            async with Agent(store=PostgresStore(server.url)) as agent:
                options = {"session_id": id, "task_queue": id, "heartbeat_timeout": 3}
                handle = await submit(client, agent, "Go.", **options)
                [[victim]] = await until(lambda: ledger.of("stuck"))
                (survivor,) = {one.pid, two.pid} - {victim}
                os.kill(victim, signal.SIGKILL)
                (waiting,) = await pending(handle)
                await handle.execute_update(AgentWorkflow.decide, Verdict(waiting.call_id, True))
                assert await handle.result() == Outcome(id)
                history = await agent.history(id)
                assert await agent.sessions() == [id]
    assert ledger.ran == ["a", "stuck", "c", "d"]
    assert ledger.of("worker") == [[victim]] * 4 + [[survivor]] * 4
    assert "outcome unknown" in results(history)["stuck"].text
    assert (prompts_in(history), history[-1].text) == (["Go."], "done")


@pytest.mark.parametrize("earlier", ["nothing", "the same prompt", "a pause and steering"])
async def test_a_step_that_dies_at_any_write_adds_its_prompt_and_acts_on_its_verdict_once(
    tmp_path, earlier
):
    for fatal in itertools.count():
        store, ledger = MemoryStore(), Ledger(tmp_path / f"{fatal}")
        batches = [BATCH]
        if earlier == "the same prompt":
            await shop(store, ledger).run("Go.", session_id="s")
        elif earlier != "nothing":
            batches.insert(0, "refund:never")
            async with shop(store, ledger, *batches).stream("First.", session_id="s") as run:
                async for event in run:
                    if event.type == "turn_start":
                        run.steer("Go.")
        expected = {"nothing": [], "the same prompt": ["Go."]}.get(earlier, ["First.", "Go."])
        moments, deaths = itertools.count(), []

        def moment(records, fatal=fatal, moments=moments, deaths=deaths):
            if records and (deaths == ["dead"] or next(moments) == fatal):
                deaths[:] = ["dead"]
                raise StoreError("dead")

        async def take(step, store=store, ledger=ledger, batches=batches, deaths=deaths):
            """Again, as Temporal does whenever it hears nothing: even if the step succeeded."""
            dying = shop(WatchedStore(store, moment, moment), ledger, *batches)
            with suppress(ApplicationError):
                await ActivityEnvironment().run(agent_activity(dying), step)
            deaths[:] = deaths and ["replaced"]
            healthy = agent_activity(shop(store, ledger, *batches))
            return await ActivityEnvironment().run(healthy, step)

        await prompts.enqueue(Agent(store=store), prompt_id := prompts.new_id(), UserMessage("Go."))
        for waiting in await take(Step("s", prompt_id)):
            assert await take(Step("s", verdict=Verdict(waiting.call_id, True))) == []
        history = await Agent(store=store).history("s")
        assert (prompts_in(history), history[-1].text) == ([*expected, "Go."], "done")
        assert len(ledger.ran) == len(set(ledger.ran))
        assert await store.sessions() == ["s"]
        if not deaths:
            assert ledger.ran == ["a", "b"] and fatal >= 14
            break


async def test_verdicts_are_checked_and_each_is_acted_on_once(client, id, working, ledger):
    agent = shop(MemoryStore(), ledger, "refund:a refund:b refund:c")
    async with working(agent):
        handle = attach(client, id)
        a, b, c = (each.call_id for each in await pending(handle))

        async def decide(*fields, **options):
            await handle.execute_update(AgentWorkflow.decide, Verdict(*fields, **options))

        with pytest.raises(SessionBusy):
            await submit(client, agent, "Another.", session_id=id, task_queue=id)
        await decide(a, True, arguments={"label": ["no", "text"]})
        while Waiting(a, "refund", refused=True) not in await pending(handle):
            await asyncio.sleep(0.05)
        await decide(b, False, by="desk", reason="Too late.")
        for fields in (b, True), ("unknown", True), (c, False, None, SECRET * 1000), (c, "false"):
            with pytest.raises(WorkflowUpdateFailedError):
                await decide(*fields)
        await decide(a, True, arguments={"label": "edited"})
        await decide(c, True)
        await handle.result()
    told = results(await agent.history(id))
    assert ledger.ran == ["edited", "c"]
    assert "Too late." in told["b"].text and told["b"].decided_by == "desk"
    assert await agent.sessions() == [id]
    assert SECRET.encode() not in await recorded(handle)
    await Replayer(workflows=[AgentWorkflow]).replay_workflow(await handle.fetch_history())


async def test_invalid_arguments_for_a_sub_agents_call_leave_it_pending(working, ledger):
    clerk = shop(MemoryStore(), ledger, "refund:a").as_tool("clerk", "Ask the clerk.")
    agent = Agent(ScriptedProvider([call("clerk", prompt="Go."), "done"]), tools=[clerk])
    async with working(agent) as handle:
        (waiting,) = await pending(handle)
        invalid = Verdict(waiting.call_id, True, arguments={"label": ["no", "text"]})
        await handle.execute_update(AgentWorkflow.decide, invalid)
        assert await pending(handle) == [Waiting(waiting.call_id, "refund", refused=True)]
        await handle.execute_update(AgentWorkflow.decide, Verdict(waiting.call_id, True))
        await handle.result()
    assert ledger.ran == ["a"]


@pytest.mark.parametrize("carries", ["a prompt", "a verdict"])
async def test_an_earlier_attempt_that_ends_at_any_point_of_a_later_one_doubles_nothing(
    tmp_path, carries
):
    for point in itertools.count():
        store, ledger = MemoryStore(), Ledger(tmp_path / f"{point}")
        earlier = partial(ActivityEnvironment().run, agent_activity(shop(store, ledger, BATCH)))
        await prompts.enqueue(Agent(store=store), prompt_id := prompts.new_id(), UserMessage("Go."))
        step = Step("s", prompt_id)
        if carries == "a verdict":
            (waiting,) = await earlier(step)
            step = Step("s", verdict=Verdict(waiting.call_id, True))
        points, outcomes = itertools.count(), []

        def overtaken(method, scene=(point, points, outcomes, earlier, step)):
            async def use(session_id):
                point, points, outcomes, earlier, step = scene
                if next(points) == point:
                    outcomes.append(await earlier(step))
                return await method(session_id)

            return use

        watched = WatchedStore(store)
        watched.open, watched.read = overtaken(store.open), overtaken(store.read)
        later = await ActivityEnvironment().run(agent_activity(shop(watched, ledger, BATCH)), step)
        assert prompts_in(await Agent(store=store).history("s")) == ["Go."]
        assert ledger.ran == (["a"] if carries == "a prompt" else ["a", "b"])
        if not outcomes:
            assert point > 0
            break
        assert outcomes == [later]


async def test_a_worker_with_another_store_says_so(caplog):
    activity = agent_activity(Agent(ScriptedProvider(["done"])))
    with pytest.raises(ApplicationError, match="SessionNotFound"):
        await ActivityEnvironment().run(activity, Step("s", prompts.new_id()))
    assert "must share one store" in caplog.text


async def test_a_run_that_paused_elsewhere_is_taken_over(id, working, ledger):
    agent = shop(MemoryStore(), ledger, "refund:a")
    await agent.run("Go.", session_id=id)
    async with working(agent, None) as handle:
        (waiting,) = await pending(handle)
        await handle.execute_update(AgentWorkflow.decide, Verdict(waiting.call_id, True))
        await handle.result()
    assert ledger.ran == ["a"]


async def test_temporal_holds_nothing_of_a_large_prompt_transcript_or_answer(id, working):
    def fetch(context: ToolContext) -> str:
        """Fetch a page."""
        return context.deps * 1100

    async def deps(session_id):
        return SECRET if session_id == id else None

    prompt, answer = [SECRET, Image(os.urandom(3 * 2**20), "image/png")], SECRET * 200_000
    model = ScriptedProvider([call("fetch")] * 100 + [answer])
    agent = Agent(model, tools=[fetch], max_turns=101)
    async with working(agent, prompt, deps) as handle:
        await handle.result()
    history = await agent.history(id)
    assert (len(history), history[0], history[2].text) == (202, UserMessage(prompt), SECRET * 1100)
    assert (await agent.resume(id)).output == answer
    kept = await recorded(handle)
    assert len(kept) < 5000 and SECRET.encode() not in kept


class Refuse(BaseLifecycleHook):
    def before_agent_run(self, context):
        raise Deny(SECRET)


@pytest.mark.parametrize(
    ("error", "hooks", "name", "requests"),
    [
        (AuthenticationError(SECRET, status_code=401), [], "AuthenticationError", 1),
        (ProviderError(SECRET, status_code=503, retryable=True), [], "ProviderError", 2),
        (RuntimeError(SECRET), [], "RuntimeError", 2),
        (SessionBusy(SECRET), [], "SessionBusy", 2),
        (None, [Refuse()], "RunDenied", 0),
    ],
)
async def test_only_what_may_pass_is_retried_and_no_error_text_reaches_temporal(
    id, working, caplog, error, hooks, name, requests
):
    agent = Agent(model := ScriptedProvider(lambda _: error), hooks=hooks, max_retries=0)
    async with working(agent, max_attempts=2) as handle:
        with pytest.raises(WorkflowFailureError) as caught:
            await handle.result()
    failure = caught.value.cause.cause
    assert (failure.type, failure.non_retryable) == (name, requests < 2)
    assert len(model.requests) == requests
    assert await agent.sessions() == ([id] if requests else [])
    assert SECRET in caplog.text and SECRET.encode() not in await recorded(handle)


async def test_a_busy_session_is_waited_for_with_no_attempt_used(id, working, ledger):
    store, opens = MemoryStore(), []
    journal = await store.open(id)
    agent = shop(WatchedStore(store, opens.append), ledger)
    async with working(agent, max_attempts=1) as handle:
        opens.clear()
        await until(lambda: len(opens) >= 2)
        await journal.close()
        await handle.result()
    assert [message.text for message in await agent.history(id)] == ["Go.", "done"]


async def test_a_worker_that_shuts_down_inside_a_tool_hands_the_run_over(client, id, working):
    starts = []

    async def hang():
        """Never return."""
        starts.append(id)
        await asyncio.Event().wait()

    agent = Agent(ScriptedProvider([call("hang"), "done"]), tools=[hang])
    async with working(agent) as handle:
        await until(lambda: starts)
    parts = {"workflows": [AgentWorkflow], "activities": [agent_activity(agent)]}
    async with Worker(client, task_queue=id, **parts):
        await handle.result()
    _, _, told, answer = await agent.history(id)
    assert "outcome unknown" in told.text and (starts, answer.text) == ([id], "done")


@pytest.mark.parametrize("when", ["queued", "in a tool", "waiting for approval"])
async def test_cancelling_the_workflow_stops_the_run_and_frees_the_session(
    id, working, ledger, when
):
    started = asyncio.Event()

    async def hang():
        """Never return."""
        started.set()
        await asyncio.Event().wait()

    store = MemoryStore()
    blocker = await store.open(id if when == "queued" else "other")
    agent = Agent(ScriptedProvider([call("hang")]), tools=[hang], store=store)
    if when == "waiting for approval":
        agent = shop(store, ledger, "refund:a")
    async with working(agent) as handle:
        if when != "queued":
            await (started.wait() if when == "in a tool" else pending(handle))
        await handle.cancel()
        with pytest.raises(WorkflowFailureError) as caught:
            await handle.result()
        await blocker.close()
        await (await store.open(id)).close()
    assert isinstance(caught.value.cause, CancelledError)
    assert await agent.sessions() == ([] if when == "queued" else [id])
    assert ledger.ran == []
    if when == "in a tool":
        assert "outcome unknown" in (await agent.history(id))[-1].text


@pytest.mark.parametrize(
    "bad", [{"prompt": ""}, {"session_id": ""}, {"heartbeat_timeout": 0}, {"max_attempts": 0}]
)
async def test_bad_input_is_refused_before_anything_is_queued(client, id, bad):
    agent = Agent()
    with pytest.raises(UsageError):
        await submit(client, agent, **{"prompt": "Go.", "session_id": id, "task_queue": id, **bad})
    assert await agent.sessions() == []


async def test_a_sandboxed_workflow_can_import_it_and_share_its_worker(client, id):
    async with Worker(client, task_queue=id, workflows=[Report, AgentWorkflow]):
        told = await client.execute_workflow(Report.run, Outcome("s"), id=id, task_queue=id)
    assert told == "s sandboxed=True"


def test_the_example(address, tmp_path):
    command = [sys.executable, "-W", "error", ROOT / "examples/temporal_worker.py", address]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "Approving refund({'order': 'A1', 'euros': 80})",
        "Refunded 80 euros for order A1.",
    ], done.stderr


async def test_a_flow_runs_and_its_stage_is_in_the_outcome(id, working):
    agent = flows.shop(flow=flows.checkout, rules=[at_most(1, "verify")], asking="pay")
    agent.model.queue += [flows.calls("pay verify cancel verify")]
    async with working(agent) as handle:
        assert await handle.result() == Outcome(id, "identify")
    await agent.set_stage(id, "quoted")
    agent.model.queue += [flows.calls("pay")]
    async with working(agent) as handle:
        (waiting,) = await pending(handle)
        await handle.execute_update(AgentWorkflow.decide, Verdict(waiting.call_id, True))
        assert await handle.result() == Outcome(id, "paying")
    assert agent.ran == ["verify", "cancel", "pay"]
    await Replayer(workflows=[AgentWorkflow]).replay_workflow(await handle.fetch_history())


async def test_a_session_is_moved_while_its_workflow_waits_and_a_retry_moves_it_once(
    client, id, working
):
    agent = flows.shop(flow=flows.checkout, asking="pay")
    agent.model.queue += [flows.calls("verify pay")]
    attempts = []

    @activity.defn
    async def tell(session_id: str) -> str:
        attempts.append(await agent.signal(session_id, "paid", signal_id="evt-7"))
        if len(attempts) == 1:
            raise ConnectionError("the answer was lost")
        return attempts[-1].stage

    other = f"{id}-payments"
    payments = Worker(client, task_queue=other, workflows=[Payment], activities=[tell])
    async with working(agent) as handle, payments:
        (waiting,) = await pending(handle)
        await agent.set_stage(id, "review")
        assert await client.execute_workflow(Payment.run, id, id=other, task_queue=other) == "done"
        await handle.execute_update(AgentWorkflow.decide, Verdict(waiting.call_id, True))
        assert await handle.result() == Outcome(id, "done")
    assert (len(attempts), agent.ran) == (2, ["verify"])
    assert flows.moves(agent) == [("quoted", "tool"), ("review", "set_stage"), ("done", "signal")]


async def render() -> str:
    raise Deferred


@tool(needs_approval=True)
async def pay() -> str:
    return "Paid."


@pytest.fixture
def give(client, id):
    return lambda agent, *given: give_result(client, agent, *given, session_id=id, task_queue=id)


async def test_a_result_is_no_approval_and_does_not_pass_through_temporal(id, working, give):
    agent = Agent(ScriptedProvider([[call("render"), call("pay")], "Done."]), tools=[render, pay])
    picture = Image(b"png", "image/png")
    async with working(agent) as handle:
        (approval,) = await pending(handle)
        job, _ = await agent.pending(id)
        with pytest.raises(WorkflowUpdateFailedError) as refusal:
            await handle.execute_update(AgentWorkflow.decide, Verdict(job.id, True))
        assert "use give_result" in refusal.value.cause.message
        for wrong in (approval.call_id, "unknown"):
            with pytest.raises(UsageError, match="awaits no result"):
                await give(agent, wrong, Result())
        for value in (object(), {"picture": picture}):
            with pytest.raises(UsageError, match="JSON data"):
                await give(agent, job.id, Result(value))
        await handle.execute_update(AgentWorkflow.decide, Verdict(approval.call_id, True))
        await give(agent, job.id, Result([SECRET, picture], by="farm"))
        assert await handle.result() == Outcome(id)
        with pytest.raises(UsageError, match="awaits no result"):
            await give(agent, job.id, Result())
    (stored,) = (each for each in await agent.history(id) if getattr(each, "name", "") == "render")
    assert (stored.text, stored.attachments, stored.decided_by) == (SECRET, (picture,), "farm")
    assert SECRET.encode() not in await recorded(handle)
    assert await agent.sessions() == [id]
    await Replayer(workflows=[AgentWorkflow]).replay_workflow(await handle.fetch_history())


async def test_of_two_results_that_come_before_the_tool_returns_the_first_counts(id, working, give):
    async def quick(context: ToolContext) -> str:
        for number in (1, 2):
            await give(agent, context.call_id, Result({"n": number}))
        raise Deferred

    agent = Agent(ScriptedProvider([call("quick"), "Done."]), tools=[quick])
    async with working(agent) as handle:
        await handle.result()
    assert [each.text for each in await agent.history(id)][2:] == ['{"n":1}', "Done."]
    assert await agent.sessions() == [id]


async def test_a_run_completes_with_a_job_whose_result_starts_a_workflow(client, id, working, give):
    agent = Agent(ScriptedProvider([call("render"), "Not yet.", "Here."]), tools=[render])
    (job,) = (await agent.run("Go.", session_id=id)).pending
    async with working(agent, "Any news?") as handle:
        assert await handle.result() == Outcome(id)
    handle = await give(agent, job.id, Result("ready"))  # with no worker up
    parts = {"workflows": [AgentWorkflow], "activities": [agent_activity(agent)]}
    async with Worker(client, task_queue=id, **parts):
        assert await handle.result() == Outcome(id)
    note, answer = (await agent.history(id))[-2:]
    assert "ready" in note.text and answer.text == "Here."


async def test_a_workflow_that_fails_leaves_its_calls_pending_and_no_queued_result(
    client, id, give
):
    class Refuse(BaseLifecycleHook):
        def before_any_run(self, context):
            raise Deny("no")

    agent = Agent(ScriptedProvider([[call("render"), call("render")]]), tools=[render])
    jobs = (await agent.run("Go.", session_id=id)).pending
    for job in jobs:
        handle = await give(agent, job.id, Result())
    refusing = agent_activity(agent.evolve(hooks=[Refuse()]))
    async with Worker(client, task_queue=id, workflows=[AgentWorkflow], activities=[refusing]):
        with pytest.raises(WorkflowFailureError):
            await handle.result()
    assert (await agent.sessions(), await agent.pending(id)) == ([id], list(jobs))


async def test_a_step_that_dies_at_any_write_gives_its_result_once():
    for fatal in itertools.count():
        model = ScriptedProvider(lambda r: call("render") if len(r.messages) == 1 else "Done.")
        agent, moments = Agent(model, tools=[render]), itertools.count()
        (job,) = (await agent.run("Go.", session_id="s")).pending
        await prompts.enqueue_result(agent, queued := prompts.new_id(), job.id, Result("ready"))

        def moment(records, fatal=fatal, moments=moments):
            if records and next(moments) >= fatal:
                raise StoreError("dead")

        step = Step("s", result_id=queued)
        dying = agent.evolve(store=WatchedStore(agent.store, moment, moment))
        with suppress(ApplicationError):
            await ActivityEnvironment().run(agent_activity(dying), step)
        assert await ActivityEnvironment().run(agent_activity(agent), step) == []
        assert [each.text for each in await agent.history("s")][2:] == ["ready", "Done."]
        assert await agent.sessions() == ["s"]
        if next(moments) <= fatal:
            assert fatal >= 4
            break
