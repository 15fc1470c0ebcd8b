"""The cases of wide.py for turns, tools, streams and the commands."""

import asyncio

from script import PROMPT, Script
from wide_support import CASES, case, command, echo, running, scripted, traced

from covo_fsm import Agent, BaseLifecycleHook, tool
from covo_fsm.policies import AuditHook, CompactionHook
from covo_fsm.stores import SQLiteStore
from covo_fsm.tracing import Tracer


@case("turn", 200)
def turns_scripted(bench, size):
    return running(scripted(size))


@case("turn", 200)
def turns_scripted_memory_store(bench, size):
    return running(scripted(size), session_id="s")


@case("turn", 200)
def turns_scripted_sqlite_store(bench, size):
    return running(scripted(size, store=SQLiteStore(bench.file())), session_id="s")


@case("turn", 200)
def turns_scripted_compaction_hook(bench, size):
    return running(scripted(size, hooks=[CompactionHook()]))


@case("turn", 200)
def turns_scripted_audit_hook(bench, size):
    return running(scripted(size, hooks=[AuditHook(lambda record: None)]))


@case("turn", 200)
def turns_scripted_traced(bench, size):
    agent = scripted(size)
    agent.subscribe(Tracer(bench.file()))
    return running(agent)


@case("turn", 200)
def turns(bench, size):
    return running(bench.served(Script(turns=size)))


@case("turn", 20)
def turns_run_sync_with_sync_tool(bench, size):
    agent = bench.served(Script(turns=size), sync_tool=True)
    return lambda: agent.run_sync(PROMPT)


@case("tool defined, over 10 turns", 20)
def tools_defined(bench, size):
    more = [tool(echo, name=f"echo_{number}") for number in range(size)]
    return running(bench.served(Script(turns=10), more_tools=more))


@case("extension, over 10 turns", 5)
def extensions(bench, size):
    class Busy(BaseLifecycleHook):
        def __init__(self, name):
            self.name = name

        def lifecycle_hook(self):
            return self

        def before_turn(self, context):
            pass

        def before_hooks(self):
            return [lambda context: None]

        def system_prompt_suffix(self):
            return "Be brief."

        def transform_context(self, messages, context):
            return messages

    return running(scripted(10, extensions=[Busy(f"e{number}") for number in range(size)]))


@case("call", 20)
def calls_in_a_reply(bench, size):
    return running(bench.served(Script(turns=1, tools=size)))


@case("MB", 1)
def result_size(bench, size):
    return running(bench.served(Script(turns=1, pad=size * 2**20)), session_id="s")


@case("chunk", 5000)
def chunks_stream(bench, size):
    agent = bench.served(Script(chunks=size))

    async def read():
        async with agent.stream(PROMPT) as run:
            async for _ in run:
                pass

    return lambda: asyncio.run(read())


@case("chunk", 5000)
def chunks_stream_sync(bench, size):
    agent = bench.served(Script(chunks=size))

    def read():
        with agent.stream_sync(PROMPT) as run:
            for _ in run:
                pass

    return read


@case("chunk", 5000)
def chunks_attach(bench, size):
    agent = bench.served(Script(chunks=size))

    async def read():
        await agent.start(PROMPT, session_id="s")
        async for _ in agent.attach("s").events():
            pass

    return lambda: asyncio.run(read())


@case("chunk", 5000)
def chunks_traced(bench, size):
    agent = bench.served(Script(chunks=size))
    agent.subscribe(Tracer(bench.file()))
    return running(agent)


@case("run of 4 turns", 500)
def concurrent_runs(bench, size):
    agent = bench.served(Script(turns=3, delay_ms=50))

    async def together():
        await asyncio.gather(*(agent.run(PROMPT) for _ in range(size)))

    return lambda: asyncio.run(together())


@case("message loaded", 400)
def loading_a_session(bench, size):
    agent = scripted(size // 2, store=SQLiteStore(bench.file()))
    agent.run_sync(PROMPT, session_id="s")
    return lambda: agent.history_sync("s")


@case("call", 1000)
def invoke_tool(bench, size):
    agent = Agent(tools=[echo])

    async def calls():
        for _ in range(size):
            await agent.invoke_tool("echo", {"text": "x"})

    return lambda: asyncio.run(calls())


@case("call", 100)
def invoke_tool_sync(bench, size):
    agent = Agent(tools=[echo])
    return lambda: [agent.invoke_tool_sync("echo", {"text": "x"}) for _ in range(size)]


@case("item", 1000)
def nested_arguments(bench, size):
    async def total(rows: list[dict[str, int]]) -> int:
        return len(rows)

    agent, rows = Agent(tools=[total]), [{"n": number} for number in range(size)]
    return lambda: agent.invoke_tool_sync("total", {"rows": rows})


@case("turn", 200)
def command_check(bench, size):
    return command("check", traced(bench, size)[0])


@case("turn", 200)
def command_diagram_trace(bench, size):
    return command("diagram", "--trace", traced(bench, size)[0])


for action in ("show", "export", "html"):

    def traces(bench, size, action=action):
        _, database, run_id = traced(bench, size)
        return command("traces", action, run_id, "--db", database)

    CASES[f"command_traces_{action}"] = traces, "turn", 200, None
