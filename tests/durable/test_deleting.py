import pytest

from covo_fsm import Agent, Approve, SessionNotFound, UsageError, tool
from covo_fsm.providers import Delta, Finish
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import ScriptedProvider
from covo_fsm.tracing import Tracer, Traces


class WithoutIds:
    """As Gemini, which may give a call no id."""

    async def stream(self, request):
        yield Delta("tool_call", f'{{"amount": {request.messages[-1].text}}}', name="pay")
        yield Finish()


async def test_a_late_approval_fits_no_call_of_a_new_session_with_the_same_id():
    paid = []

    @tool(needs_approval=True)
    def pay(amount: int) -> None:
        paid.append(amount)

    agent = Agent(WithoutIds(), tools=[pay])
    (old,) = (await agent.run("200", session_id="s")).pending
    await agent.delete_session("s")
    await agent.run("9999", session_id="s")
    with pytest.raises(UsageError, match="not pending"):
        await agent.resume("s", {old.id: Approve()})
    assert paid == []


@pytest.mark.parametrize(
    "other, is_erased",
    [
        (lambda agent: agent.evolve(max_turns=3), True),
        (lambda agent: Agent(store=agent.store), True),
        (lambda agent: agent.evolve(store=MemoryStore()), False),
    ],
)
async def test_any_agent_on_the_store_erases_a_sessions_trace_and_last_run(
    other, is_erased, tmp_path
):
    agent = Agent(ScriptedProvider(["answer"]))
    with Tracer(tmp_path / "traces.db") as tracer:
        agent.subscribe(tracer)
        await (await agent.start("question", session_id="s")).result()
        await other(agent).delete_session("s")
    with Traces(tracer.path) as traces:
        assert len(traces.runs()) == (0 if is_erased else 1)
    if is_erased:
        with pytest.raises(SessionNotFound):
            agent.attach("s")
