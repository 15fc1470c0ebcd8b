"""OpenAI Agents SDK: Runner.run_streamed on Chat Completions; SQLiteSession when durable.

Its ScriptedModel deep-copies every call for later assertions; the option `lean` avoids that.
"""

from contextlib import asynccontextmanager

import agents
from agents import Agent, OpenAIChatCompletionsModel, RunConfig, Runner, function_tool
from script import PROMPT

from . import _openai

MODES = {"http", "fake", "durable"}

agents.set_tracing_disabled(True)


def fake_model(script, lean):
    from agents.testing import ScriptedModel, assistant_message, function_call
    from openai.types.responses import Response, ResponseCompletedEvent, ResponseTextDeltaEvent

    steps = [
        [function_call("add", {"a": a, "b": b}, call_id=i) for i, a, b in script.calls(turn)]
        for turn in range(script.turns)
    ] + [[assistant_message("".join(script.words()))]]

    class Lean(agents.Model):
        get_response = None

        async def stream_response(self, system_instructions, input, *args, **kwargs):
            turn = len(input) // (2 * script.tools)
            for word in () if turn < script.turns else script.words():
                yield ResponseTextDeltaEvent.model_construct(
                    type="response.output_text.delta", delta=word
                )
            response = Response.model_construct(id=f"r{turn}", output=steps[turn], usage=None)
            yield ResponseCompletedEvent.model_construct(
                type="response.completed", response=response
            )

    shared = Lean()
    return (lambda: shared) if lean else (lambda: ScriptedModel(steps))


@asynccontextmanager
async def open_agent(job):
    @function_tool
    async def add(a: int, b: int) -> str:
        """Add two integers."""
        return job.add(a, b)

    async def run():
        session = None
        if job.mode == "durable":
            session = agents.SQLiteSession(job.session_id(), job.db_path)
        config = RunConfig(tracing_disabled=True, model=fake and fake())
        result = Runner.run_streamed(
            agent, PROMPT, max_turns=job.script.turns + 1, run_config=config, session=session
        )
        text = []
        async for event in result.stream_events():
            raw = event.type == "raw_response_event"
            if raw and event.data.type == "response.output_text.delta":
                text.append(event.data.delta)
        if session is not None:
            session.close()
        return "".join(text)

    fake = fake_model(job.script, "lean" in job.options) if job.mode == "fake" else None
    async with _openai.client(job) as client:
        model = OpenAIChatCompletionsModel(job.script.model, client)
        agent = Agent(name="bench", model=model, tools=[add])
        if job.script.stored:
            stored = agents.SQLiteSession(job.session_id(), job.db_path)
            await stored.add_items(job.script.past())
            stored.close()
        yield run
