"""covo-fsm through its public API, with default settings.

Options: `hooks` adds ten hooks that override every phase; `tracer` subscribes a Tracer; `flow`
adds 20 stages and 20 rules about other tools. With `flow=each`, each call also moves the flow, and
is counted by one rule and remembered by another.
"""

from contextlib import asynccontextmanager

from script import PROMPT

from covo_fsm import Agent, BaseLifecycleHook, ToolCall
from covo_fsm.providers import OpenAIChat

MODES = {"http", "fake", "durable"}


def fake_model(script):
    from covo_fsm.testing import ScriptedProvider

    def reply(request):
        calls = script.calls(len(request.messages) // (1 + script.tools))
        return [ToolCall(id, "add", {"a": a, "b": b}) for id, a, b in calls] or script.words()

    return ScriptedProvider(reply)


def idle_hook():
    async def nothing(self, context):
        pass

    phases = [name for name in dir(BaseLifecycleHook) if name.startswith(("bef", "aft", "check"))]
    return type("Idle", (BaseLifecycleHook,), dict.fromkeys(phases, nothing))()


def governed(add, each_call):
    from covo_fsm import Flow, tool
    from covo_fsm.rules import at_most, only

    flow, steps = Flow(), [tool(add, name=f"step{n}") for n in range(20)]
    for n, step in enumerate(steps):
        flow.stage(f"s{n}")
        flow.edge(f"s{n}", f"s{(n + 1) % 20}", on=add if each_call else step, unknown="stay")
    if not each_call:
        return {"flow": flow, "tools": [add], "rules": [at_most(1, s, same="a") for s in steps]}
    flow.stage("other", tools=steps)
    flow.edge("s0", "other", signal="leave")
    rules = [at_most(1000, add), only(steps[0], after=add, same="a")]
    return {"flow": flow, "rules": [*rules, *(at_most(1, step) for step in steps[2:])]}


@asynccontextmanager
async def open_agent(job):
    async def add(a: int, b: int) -> str:
        """Add two integers."""
        return job.add(a, b)

    async def run():
        text = []
        async with agent.stream(PROMPT, session_id=job.session_id()) as events:
            async for event in events:
                if event.type == "message_update" and event.kind == "text":
                    text.append(event.delta)
        return "".join(text)

    store = None
    if job.mode == "durable":
        from covo_fsm.stores import SQLiteStore

        store = SQLiteStore(job.db_path)
    if job.mode == "fake":
        model = fake_model(job.script)
    else:
        model = OpenAIChat(job.script.model, base_url=job.base_url, api_key="unused")
    hooks = [idle_hook() for _ in range(10 * ("hooks" in job.options))]
    turns = job.script.turns + 2
    parts = governed(add, job.options["flow"]) if "flow" in job.options else {"tools": [add]}
    async with Agent(model, hooks=hooks, store=store, max_turns=turns, **parts) as agent:
        if "tracer" in job.options:
            from covo_fsm.tracing import Tracer

            agent.subscribe(Tracer(job.db_path + ".trace"))
        if job.script.stored:
            await agent.create_session(job.session_id(), messages=job.script.past())
        yield run
