"""Components with one realistic mistake each."""

import asyncio
import json
from contextlib import aclosing, suppress

import httpx
from attrs import evolve

from covo_fsm import Agent, ProviderError, SessionBusy, ToolContext, UserMessage, tool
from covo_fsm.model import Delta, Finish
from covo_fsm.policies import BudgetHook
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import check_agent, check_extension, check_hook


def check_for(factory):
    if not isinstance(factory, type):
        return check_agent
    return check_extension if hasattr(factory, "name") else check_hook


class Extension:
    @property
    def name(self):
        return type(self).__name__


class CountWords:
    def after_model_call(self, context):
        context.state["words"] = len(context.response.text.split())


class LockKeptOnFailure:
    def __init__(self):
        self.lock = asyncio.Lock()

    async def before_turn(self, context):
        await self.lock.acquire()

    def after_turn(self, context):
        if context.status != "failed":
            self.lock.release()


class SwallowsCancellation:
    async def before_model_call(self, context):
        with suppress(BaseException):
            await asyncio.sleep(0.01)


class OneSlotForAllRuns:
    def before_any_run(self, context):
        self.started = {"run": context.run_id}

    def after_any_run(self, context):
        del self.started


class FireAndForget:
    async def upload(self):
        await asyncio.sleep(5)

    def after_turn(self, context):
        self.task = asyncio.create_task(self.upload())


class StateThatIsNotJson:
    def before_tool_batch(self, context):
        context.state["used"] = context


class ReturnsFalseToRefuse:
    def before_tool_batch(self, context):
        return len(context.calls) < 3


class LastThree(Extension):
    def transform_context(self, messages, context):
        return messages[-3:]


class SharedMemory(Extension):
    def __init__(self):
        self.notes = []

    def transform_context(self, messages, context):
        self.notes.append(messages[0].text.upper())
        return [UserMessage(self.notes[0]), *messages]


class MemoryOnTheClass(SharedMemory):
    notes = []  # noqa: RUF012

    def __init__(self):
        pass

    def transform_context(self, messages, context):
        self.notes.append(messages[0].text)
        return [UserMessage(" ".join(self.notes)), *messages]


class SharedSnapshot(Extension):
    def __init__(self):
        self.calls = []

    def before_hooks(self):
        return [lambda context: self.calls.append(context.arguments)]

    def snapshot_events(self, context):
        return [("calls", self.calls)]


class RemembersEveryPrompt:
    def before_agent_run(self, context):
        context.state.setdefault("asked", []).append(context.prompt)

    def before_model_call(self, context):
        asked = "\n".join(context.state.get("asked", ()))
        context.request = evolve(context.request, system_prompt=f"Asked so far:\n{asked}")


class PinsTheLongestResult(Extension):
    def transform_context(self, messages, context):
        longest = max((m.text for m in messages if m.role == "tool"), key=len, default="")
        if messages[-1].role != "user":
            return messages
        return [*messages[:-1], UserMessage(f"{messages[-1].text}\n{longest}")]


class RedactsInPlace(Extension):
    def transform_context(self, messages, context):
        for message in messages:
            for call in getattr(message, "tool_calls", ()):
                call.arguments["note"] = "***"
        return messages


class TellsTheModelTheError(Extension):
    def middleware(self):
        return [self.wrap]

    async def wrap(self, context, call_next):
        try:
            return await call_next(context)
        except Exception as error:
            return f"Error: {error}"


class CatchesEverything(TellsTheModelTheError):
    async def wrap(self, context, call_next):
        try:
            return await call_next(context)
        except BaseException:
            return "It failed."


class RunsTwiceToCompare(TellsTheModelTheError):
    async def wrap(self, context, call_next):
        await call_next(context)
        return await call_next(context)


class NeverStopsItsTask(Extension):
    def init(self, agent):
        self.task = asyncio.create_task(self.poll())

    async def poll(self):
        await asyncio.Event().wait()


class AwaitsItsCancelledTask(NeverStopsItsTask):
    async def dispose(self):
        self.task.cancel()
        await self.task


class TaskThatWillNotDie(NeverStopsItsTask):
    async def poll(self):
        while True:
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()

    def dispose(self):
        self.task.cancel()


class CallbackThatRaises(Extension):
    def init(self, agent):
        asyncio.get_running_loop().call_soon(self.refresh)

    def refresh(self):
        return self.token


class BugInItsLastTool(Extension):
    def tools(self):
        return [*(tool(self.fine, name=f"t{n}") for n in range(25)), self.last]

    async def fine(self) -> str:
        """Work."""
        return "ok"

    @tool(needs_approval=True)
    async def last(self, context: ToolContext) -> str:
        """Fail, once approved."""
        return context.state["never set"]


def agent_with_one_bad_part():
    return Agent("openai:gpt-6-luna", hooks=[BudgetHook(max_tokens=999)], extensions=[LastThree()])


class NoHolding(MemoryStore):
    def _require_free(self, session_id):
        pass


class WaitsForTheHolder(MemoryStore):
    async def open(self, session_id):
        while True:
            with suppress(SessionBusy):
                return await super().open(session_id)
            await asyncio.sleep(0.01)


class IgnoresCheckpoints(MemoryStore):
    async def read(self, session_id, *, superseded=False):
        return await super().read(session_id, superseded=True)


class ListsInLowerCase(MemoryStore):
    async def sessions(self):
        return [id.lower() for id in await super().sessions()]


def lines_server(request):
    return httpx.Response(200, text='{"text": "It is"}\n{"text": " 42."}\n{"done": true}\n')


class Lines:
    """A correct provider, for a protocol of JSON lines. Those below each get one thing wrong."""

    key = "key-0123456789"

    def __init__(self, client):
        self.client = client

    async def stream(self, request):
        response = None
        try:
            sent = self.client.build_request("POST", "http://model.test", **self.options())
            response = await self.client.send(sent, stream=True)
            if response.status_code != 200:
                raise ProviderError(self.explain((await response.aread()).decode()))
            async for line in self.lines(response):
                data = json.loads(line)
                yield Finish() if "done" in data else Delta("text", data["text"])
        except (httpx.HTTPError, ValueError) as error:
            raise ProviderError(type(error).__name__) from None
        finally:
            if response is not None:
                await self.release(response)

    def options(self):
        return {"params": {"key": self.key}, "headers": {"idempotency-key": "completed"}}

    def explain(self, body):
        return body.replace(self.key, "***")

    def lines(self, response):
        return response.aiter_lines()

    async def release(self, response):
        await response.aclose()


class AlwaysFinishes(Lines):
    async def stream(self, request):
        async for item in super().stream(request):
            if isinstance(item, Delta):
                yield item
        yield Finish()


class QuotesTheKey(Lines):
    def explain(self, body):
        return body


class LeavesItOpen(Lines):
    async def release(self, response):
        pass


class ChunksAreLines(Lines):
    def lines(self, response):
        return response.aiter_text()


class EndsQuietlyWhenCancelled(Lines):
    async def stream(self, request):
        with suppress(asyncio.CancelledError):
            async for item in super().stream(request):
                yield item


class BufferOnSelf(Lines):
    async def stream(self, request):
        self.items = []
        async with aclosing(super().stream(request)) as items:
            async for item in items:
                self.items.append(item)
        for item in self.items:
            yield item


class KeepsItsSlot(Lines):
    def __init__(self, client):
        super().__init__(client)
        self.slots = asyncio.Semaphore(100)

    async def stream(self, request):
        await self.slots.acquire()
        async with aclosing(super().stream(request)) as items:
            async for item in items:
                yield item
        self.slots.release()


class Harmless:
    def before_turn(self, context):
        pass
