"""What a subscriber that keeps records can ask for."""

from attrs import evolve

from covo_fsm import Agent, Deferred, Result, ToolResult, current_run, tool
from covo_fsm.policies import RetryMiddleware
from covo_fsm.testing import call, check_trace
from tests.flows.support import checkout, replying, shop


class Keeper(list):
    hears_subagents = True
    __call__ = list.append

    async def erase_session(self, session_id):
        self[:] = [event for event in self if event.session_id != session_id]


async def test_it_hears_sub_agents_once_and_erases_a_deleted_session():
    inner = Agent(replying())
    middle = Agent(replying(call("inner", prompt="Go.")), tools=[inner.as_tool("inner", "Helps.")])
    agent = Agent(
        replying(call("middle", prompt="Go.")), tools=[middle.as_tool("middle", "Helps.")]
    )
    agent.subscribe(keeper := Keeper())
    inner.subscribe(keeper)
    agent.subscribe((plain := []).append)
    await agent.run("Go.", session_id="s")
    check_trace(keeper)
    assert [len({event.run_id for event in heard}) for heard in (keeper, plain)] == [3, 1]
    await agent.delete_session("s")
    assert keeper and all(event.session_id is None for event in keeper)


async def test_it_sees_the_final_request_and_each_attempt_of_a_call():
    class Terse:
        def before_model_call(self, context):
            context.request = evolve(context.request, system_prompt="Be terse.")

    @tool(idempotent=True)
    async def flaky():
        raise KeyError("gone")

    def see(event):
        if event.type == "message_start":
            seen.append(current_run().phase.request.system_prompt)
        elif event.type == "tool_execution_end":
            phase = current_run().phase
            seen.append([type(error) for _, error in [*phase.attempts, (0, phase.error)]])

    seen, retrying = [], [RetryMiddleware(retries=1, wait=0)]
    agent = Agent(replying(call("flaky")), tools=[flaky], hooks=[Terse()], middleware=retrying)
    agent.subscribe(see)
    await agent.run("Go.")
    assert seen == ["Be terse.", [KeyError] * 3, "Be terse."]


async def test_it_sees_what_a_run_was_given():
    async def render():
        raise Deferred

    def see(event):
        if event.type == "agent_start":
            seen.append(current_run().given)

    seen, agent = [], shop(flow=checkout, more=[render])
    agent.subscribe(see)
    await agent.set_stage("s", "paying")
    await agent.signal("s", "paid", data=5)
    (job,) = (await agent.play(call("render"))).pending
    await agent.resume("s", {job.id: Result({"a": 1}, by="ann")})
    assert {each["flow"] for each in seen} == {agent.config.flow}
    assert (seen[0]["stage"], seen[1]["name"], seen[1]["data"]) == ("paying", "paid", 5)
    assert seen[2]["prompt"].text == "Go."
    assert seen[3]["results"] == [ToolResult(job.id, "", '{"a":1}', decided_by="ann")]
