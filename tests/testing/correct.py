"""Correct components that look much like faulty ones."""

import asyncio
import itertools
import json
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from attrs import evolve

from covo_fsm import Agent, Deny, Flow, ToolContext, ToolError, tool
from covo_fsm.policies import ToolPermissions
from covo_fsm.rules import always, at_most, only
from tests.testing.field import Extension, Hooked, Middleware, pay, verify


class RemembersTheLatestRuns:
    def __init__(self):
        self.endings = {}

    def after_any_run(self, context):
        self.endings[context.run_id] = context.status
        if len(self.endings) > 10_000:
            del self.endings[next(iter(self.endings))]


class UploadsInTheBackground(Hooked):
    def init(self, agent):
        self.tasks = set()

    def after_turn(self, context):
        self.tasks.add(task := asyncio.create_task(asyncio.sleep(5)))
        task.add_done_callback(self.tasks.discard)

    async def dispose(self):
        await asyncio.gather(*self.tasks)


class DrainsAQueue(Hooked):
    def init(self, agent):
        self.queue = asyncio.Queue()
        self.task = asyncio.create_task(self.drain())

    async def drain(self):
        while await self.queue.get():
            await asyncio.sleep(0)

    def after_any_run(self, context):
        self.queue.put_nowait(context.run_id)

    async def dispose(self):
        self.queue.put_nowait(None)
        await self.task


class TidiesUp(Hooked):
    def init(self, agent):
        self.pool, self.done = ThreadPoolExecutor(1), threading.Event()
        self.folder = tempfile.TemporaryDirectory()
        self.log = open(f"{self.folder.name}/log", "w")  # noqa: SIM115
        self.timer = asyncio.get_running_loop().call_later(60, self.init, agent)
        threading.Thread(target=self.done.wait).start()

    async def after_any_run(self, context):
        await asyncio.wrap_future(self.pool.submit(self.log.write, context.status))

    def dispose(self):
        self.done.set()
        self.timer.cancel()
        self.pool.shutdown()
        self.log.close()
        self.folder.cleanup()


class LimitsAndBreaks(Middleware):
    def __init__(self):
        self.slots, self.failures, self.calls = asyncio.Semaphore(3), 0, Counter()
        self.active = self.peak = 0

    async def wrap(self, context, call_next):
        if self.failures >= 5:
            raise ToolError("Too many failures.")
        async with self.slots:
            self.calls[context.name] += 1
            self.active += 1
            self.peak = max(self.peak, self.active)
            try:
                result = await asyncio.wait_for(call_next(context), 30)
            except Exception:
                self.failures += 1
                raise
            finally:
                self.active -= 1
        self.failures = 0
        return result


class CachesForEachSession(Middleware):
    def __init__(self):
        self.cache, self.hits = {}, 0

    async def wrap(self, context, call_next):
        key = context.session_id or context.run_id, context.name, json.dumps(context.arguments)
        if context.idempotent and key in self.cache:
            self.hits += 1
            return self.cache[key]
        self.cache[key] = result = await call_next(context)
        return result


class AsksWithATimeout:
    async def ask(self):
        return True

    async def before_turn(self, context):
        await asyncio.wait_for(self.ask(), 5)
        await asyncio.wait_for(asyncio.sleep(0), 5)


class TokenBucket:
    def __init__(self):
        self.tokens, self.filled = 8.0, time.monotonic()

    async def before_model_call(self, context):
        while True:
            now = time.monotonic()
            self.tokens, self.filled = min(8, self.tokens + now - self.filled), now
            if self.tokens >= 1:
                self.tokens -= 1
                return
            await asyncio.sleep(0.1)


class AllowList(Extension):
    def __init__(self):
        self.allowed = {"search", "read"}

    def before_hooks(self):
        return [self.check]

    def check(self, context):
        if context.name not in self.allowed:
            raise Deny("Not on the list.")


class Tickets(Extension):
    def __init__(self):
        self.numbers = itertools.count(1)

    def tools(self):
        return [self.file, self.clear]

    @tool
    async def file(self, context: ToolContext, title: str, tags: list[str] | None = None) -> dict:
        """File a ticket."""
        tickets = context.state.setdefault("tickets", [])
        if len(tickets) >= 3:
            raise ToolError("Enough tickets.")
        tickets.append(title)
        await asyncio.sleep(0.2)
        return {"number": next(self.numbers)}

    @tool(needs_approval=True)
    def clear(self, context: ToolContext) -> None:
        """Drop all tickets."""
        context.state["tickets"] = []


class KeepsWholeTurns(Hooked):
    def transform_context(self, messages, context):
        start = max(0, len(messages) - 20)
        while messages[start].role == "tool":
            start -= 1
        return messages[start:]

    def before_message_persist(self, context):
        if context.message.role == "tool":
            context.message = evolve(context.message, text=context.message.text[:500])


class RefusesInItsOwnWay(Hooked):
    def tools(self):
        return [self.split]

    async def split(self, ways: int) -> float:
        """Split the bill."""
        if ways < 1:
            raise ValueError("Someone must pay.")
        return 60 / ways

    def before_turn(self, context):
        if context.turn > 2:
            context.stop(TimeoutError("Enough turns."))


def shop():
    def note_customer(context):
        context.state["known"] = context.result["known"]

    async def receipt() -> str:
        """Send a receipt."""
        return "Sent."

    flow = Flow()
    flow.stage("identify")
    flow.stage("serve", prompt=lambda context: f"Known: {context.state.get('known')}")
    flow.stage("paid", model="openai:gpt-6-luna", tools=[receipt])
    flow.stage("done")
    known = {"when": lambda context: context.result["known"], "after": note_customer}
    flow.edge("identify", "serve", on=verify, unknown="stay", **known)
    flow.edge("serve", "paid", on=pay, unknown="stay")
    flow.edge("paid", "done", signal="settled")
    rules = [
        at_most(1, pay),
        only(pay, after=verify, where=lambda call, earlier: json.loads(earlier.result)["known"]),
        always(receipt, after=pay),
    ]
    allowed = {"verify": "allow", "pay": "ask", "receipt": "allow"}
    return Agent(flow=flow, rules=rules, extensions=[ToolPermissions(allowed)])
