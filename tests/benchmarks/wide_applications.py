"""The cases of wide.py for sessions, flows, proofs, output, cost and the AG-UI endpoint."""

import asyncio
import json
from dataclasses import dataclass

import httpx
from script import PROMPT, Script
from wide_support import case, command, echo, running, scripted, traced

from covo_fsm import Agent, AssistantMessage, Deferred, Flow, Image, Result, UserMessage, tool
from covo_fsm.integrations.agui import AGUIApp, Caller, session_id
from covo_fsm.policies import AuditHook, ToolSearch
from covo_fsm.rules import at_most, audit, never, only
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call, prove
from covo_fsm.tracing import Tracer

PROMPTS = 20
RULES = [at_most(10**6, "echo")]


def answering(**options):
    def reply(request):
        model.requests.clear()
        return "done"

    model = ScriptedProvider(reply)
    return Agent(model, **options)


def chatting(agent, messages):
    """Work of `PROMPTS` prompts, in a session that the process has read before."""

    async def prompts(count):
        for _ in range(count):
            await agent.run(PROMPT, session_id="s")

    agent.create_session_sync("s", messages=messages)
    asyncio.run(prompts(2))
    return lambda: asyncio.run(prompts(PROMPTS))


def past(size):
    return Script(stored=size).past()


@case("prompt, after so many messages", 1000, PROMPTS)
def chat_scripted_memory_store(bench, size):
    return chatting(answering(), past(size))


@case("prompt, after so many messages", 1000, PROMPTS)
def chat_scripted_sqlite_store(bench, size):
    return chatting(answering(store=SQLiteStore(bench.file())), past(size))


@case("prompt, after so many messages", 1000, PROMPTS)
def chat_scripted_traced(bench, size):
    agent = answering()
    agent.subscribe(Tracer(bench.file()))
    return chatting(agent, past(size))


@case("prompt, after so many messages", 1000, PROMPTS)
def chat_scripted_with_images(bench, size):
    pair = [UserMessage(["See.", Image(bytes(2000), "image/png")]), AssistantMessage("I do.")]
    return chatting(answering(), pair * (size // 2))


@case("prompt, after so many messages", 1000, PROMPTS)
def chat_scripted_run_sync(bench, size):
    agent = answering()
    chatting(agent, past(size))
    return lambda: [agent.run_sync(PROMPT, session_id="s") for _ in range(PROMPTS)]


@case("prompt, after so many messages", 1000, PROMPTS)
def chat_sqlite_store(bench, size):
    return chatting(bench.served(Script(), store=SQLiteStore(bench.file())), past(size))


def posting(agent, count):
    async def caller(request):
        return Caller("user")

    async def post():
        transport = httpx.ASGITransport(AGUIApp(agent, caller))
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            for number in range(count):
                message = {"id": f"m{number}", "role": "user", "content": PROMPT}
                body = {"threadId": "t", "runId": f"r{number}", "messages": [message]}
                assert "RUN_FINISHED" in (await client.post("/", json=body)).text

    return lambda: asyncio.run(post())


@case("prompt, after so many messages", 100, PROMPTS)
def chat_scripted_ag_ui(bench, size):
    agent = answering()
    agent.create_session_sync(session_id("user", "t"), messages=past(size))
    return posting(agent, PROMPTS)


@case("chunk", 5000)
def chunks_ag_ui(bench, size):
    return posting(bench.served(Script(chunks=size)), 1)


def stored(bench, size):
    agent = scripted(size // 2, store=SQLiteStore(bench.file()))
    agent.run_sync(PROMPT, session_id="s")
    return agent


@case("message", 400)
def session_create(bench, size):
    agent, messages = answering(store=SQLiteStore(bench.file())), past(size)
    return lambda: agent.create_session_sync("s", messages=messages)


@case("message", 400)
def session_fork(bench, size):
    agent = stored(bench, size)
    return lambda: agent.fork_sync("s", "copy")


@case("message", 400)
def session_rewind(bench, size):
    agent = stored(bench, size)
    return lambda: agent.rewind_sync("s", before=size - 1)


@case("message", 400)
def session_export_and_import(bench, size):
    agent = stored(bench, size)
    return lambda: agent.import_session_sync("copy", agent.export_session_sync("s"))


@case("call", 20)
def deferred_results(bench, size):
    async def job() -> str:
        raise Deferred()

    agent = Agent(ScriptedProvider([[call("job")] * size, "done"]), tools=[job])

    async def pause_and_resume():
        paused = await agent.run(PROMPT, session_id="s")
        await agent.resume("s", {each.id: Result("ok") for each in paused.pending})

    return lambda: asyncio.run(pause_and_resume())


@case("turn", 200)
def turns_scripted_rule(bench, size):
    return running(scripted(size, rules=RULES), session_id="s")


@case("turn", 200)
def turns_scripted_tools_by_function(bench, size):
    chosen = [tool(echo)]
    return running(scripted(size), tools=lambda context: chosen)


@case("request", 200)
def cost_of_a_run(bench, size):
    agent = bench.served(Script(turns=size - 1))
    agent.model.price = lambda usage: usage.total_tokens / 1e6
    result = agent.run_sync(PROMPT)
    return lambda: (result.cost, result.usage_by_model)


@case("tool searched", 200)
def tool_search(bench, size):
    tools = [tool(echo, name=f"echo_{number}") for number in range(size)]
    model = ScriptedProvider([call("search_tools", query="echo 7"), "done"])
    return running(Agent(model, extensions=[ToolSearch(tools)]))


@dataclass
class Item:
    name: str
    count: int


def listing(size):
    answer = json.dumps({"items": [{"name": f"item {n}", "count": n} for n in range(size)]})
    return Agent(ScriptedProvider([answer]), output_type=Items)


@dataclass
class Items:
    items: list[Item]


@case("item", 200)
def partial_output(bench, size):
    async def read(agent):
        async with agent.stream(PROMPT) as run:
            async for _ in run.partial_output():
                pass

    agent = listing(size)
    return lambda: asyncio.run(read(agent))


@case("item", 200)
def partial_output_sync(bench, size):
    def read():
        with agent.stream_sync(PROMPT) as run:
            for _ in run.partial_output():
                pass

    agent = listing(size)
    return read


def returning(value, **options):
    async def report():
        return value

    return running(Agent(ScriptedProvider([call("report"), "done"]), tools=[report], **options))


@case("row", 10_000)
def result_rows(bench, size):
    return returning([{"id": number, "name": f"row {number}"} for number in range(size)])


@case("MB", 1)
def result_size_audit_hook(bench, size):
    text = "a line of a log about a token\n" * (size * 2**20 // 30)
    return returning(text, hooks=[AuditHook(lambda record: None)])


@case("stage", 100)
def proof(bench, size):
    flow, steps = Flow(), [tool(echo, name=f"step{number}") for number in range(size)]
    for number in range(size):
        flow.stage(f"s{number}")
    for number, step in enumerate(steps[:-1]):
        flow.edge(f"s{number}", f"s{number + 1}", on=step, unknown="stay")
    agent = Agent(flow=flow)
    holds = [only("step9", after="step3"), never("step3", after="step9")]
    return lambda: prove(agent, holds=holds, reaches=[f"s{size - 1}"])


@case("message", 400)
def audit_of_a_history(bench, size):
    messages = scripted(size // 2).run_sync(PROMPT).messages
    return lambda: audit(RULES, messages)


@case("turn", 200)
def command_check_rules(bench, size):
    return command("check", traced(bench, size)[0], "--rules", f"{__file__}:RULES")
