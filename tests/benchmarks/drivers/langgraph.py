"""LangChain create_agent on LangGraph: astream(messages + updates); AsyncSqliteSaver if durable.

Options: durability=sync|async|exit; delta (store messages in the beta DeltaChannel).
"""

import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated

from langchain.agents import AgentState, create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from script import PROMPT

from . import _openai

MODES = {"http", "fake", "durable"}


def fake_model(script):
    class Fake(BaseChatModel):  # the bundled fakes do not stream tool_calls
        @property
        def _llm_type(self):
            return "fake"

        def bind_tools(self, tools, **kwargs):
            return self

        def _generate(self, *args, **kwargs):
            raise NotImplementedError

        async def _astream(self, messages, stop=None, run_manager=None, **kwargs):
            calls = script.calls(len(messages) // (1 + script.tools))
            for index, (call_id, a, b) in enumerate(calls):
                call = {
                    "name": "add",
                    "args": f'{{"a":{a},"b":{b}}}',
                    "id": call_id,
                    "index": index,
                }
                yield ChatGenerationChunk(message=AIMessageChunk("", tool_call_chunks=[call]))
            for word in () if calls else script.words():
                yield ChatGenerationChunk(message=AIMessageChunk(word))

    return Fake()


def delta_state():
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph.message import _messages_delta_reducer

    class DeltaState(AgentState):
        messages: Annotated[list, DeltaChannel(_messages_delta_reducer)]

    return DeltaState


@asynccontextmanager
async def open_agent(job):
    @tool
    async def add(a: int, b: int) -> str:
        """Add two integers."""
        return job.add(a, b)

    async def run():
        text = []
        config = {
            "recursion_limit": 2 * job.script.turns + 10,
            "configurable": {"thread_id": job.session_id() or uuid.uuid4().hex},
        }
        async for kind, event in agent.astream(
            {"messages": [{"role": "user", "content": PROMPT}]},
            config,
            stream_mode=["messages", "updates"],
            durability=job.options.get("durability"),
        ):
            if kind == "messages" and isinstance(event[0], AIMessageChunk):
                text.append(event[0].content)
        return "".join(text)

    async with AsyncExitStack() as stack:
        saver = None
        if job.mode == "durable":
            from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

            saver = await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(job.db_path))
            await saver.setup()
        if job.mode == "fake":
            model = fake_model(job.script)
        else:
            model = ChatOpenAI(
                model=job.script.model,
                base_url=job.base_url,
                api_key="unused",
                max_retries=0,
                use_responses_api=False,
                http_async_client=await stack.enter_async_context(_openai.http_client(job)),
            )
        schema = delta_state() if "delta" in job.options else None
        agent = create_agent(model, [add], checkpointer=saver, state_schema=schema)
        if job.script.stored:
            thread = {"configurable": {"thread_id": job.session_id()}}
            await agent.aupdate_state(thread, {"messages": job.script.past()}, as_node="model")
        yield run
