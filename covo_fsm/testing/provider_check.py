"""`check_provider`: the `Provider` protocol, under an agent and with faults on the wire."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import httpx

from covo_fsm.agent import Agent
from covo_fsm.errors import MaxTurnsExceeded, ProviderError, RunCancelled, UnsupportedContent
from covo_fsm.hooks.chain import name_of
from covo_fsm.hooks.contexts import current_run
from covo_fsm.machine.events import AgentEvent
from covo_fsm.machine.follow import check_trace
from covo_fsm.model import Delta, Finish, ModelRequest, Provider, ReplyItem
from covo_fsm.runtime.reply import Reply
from covo_fsm.testing.insides import HOLDERS, ROOM, Overwrites, differing, levels, walk
from covo_fsm.testing.laws import Law, Violation
from covo_fsm.testing.listening import listening
from covo_fsm.testing.report import Report
from covo_fsm.testing.runner import Runner, check_tasks, running_loop, within
from covo_fsm.testing.samples import PROMPTS

PROMPT = "what is 17+25, use the add tool"
MOST_POINTS = 300  # at which one reply is cut; all of them, if it is shorter than that
STUCK_SECONDS = 600  # for a conversation, which may be with a real model
RETRY_LATER = {"retry-after": "Wed, 21 Oct 2015 07:28:00 GMT"}
CREDENTIAL = re.compile(r"(?i)key|.*(authorization|token|(api|subscription)[-_]?key)")


def add(a: int, b: int) -> int:
    """Add two integers"""
    return a + b


def check_provider(
    factory: Callable[..., Provider],
    *,
    server: Callable[[httpx.Request], httpx.Response] | None = None,
) -> Report:
    """Check a provider over two sessions, with a tool, and a stop at each event of a run.

    With `server`, a stand-in for its API, `factory` is given an `httpx.AsyncClient` that leads
    there. Replies are then also split, cut short and broken on their way.
    """
    __tracebackhide__ = True
    check = _Check(factory, server)
    try:
        with Runner(watched=True) as runner:
            runner.run(check.all())
    except Violation as violation:
        message = f"With {check.culprit}, {violation}\nIt happened {check.doing}."
        raise AssertionError(message) from violation.__cause__
    return check.report


class _Body(httpx.AsyncByteStream):
    def __init__(self, chunks: list[bytes], error: Exception | None, open: set["_Body"]) -> None:
        self._chunks, self._error, self._open = chunks, error, open
        open.add(self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self._chunks:
            for _ in range(3):  # long enough for a stop to strike here
                await asyncio.sleep(0)
            yield chunk
        if self._error:
            raise self._error

    async def aclose(self) -> None:
        self._open.discard(self)


class _Check:
    def __init__(self, factory: Callable[..., Provider], server: Any) -> None:
        self.factory = factory
        self.server = server
        self.culprit = name_of(factory)
        self.doing = "as it was made"
        self.requests: list[ModelRequest] = []
        self.open_bodies: set[_Body] = set()
        self.last: tuple[httpx.Response, bytes] | None = None
        self.instead: Callable[[], httpx.Response] | None = None
        self.keys: set[str] = set()
        self.report = Report()
        self.free: Counter[str] = Counter()

    def make(self) -> Provider:
        transport = httpx.MockTransport(self._serve)
        provider = self.factory(*[httpx.AsyncClient(transport=transport)][: bool(self.server)])
        self.culprit = type(provider).__name__
        return provider

    def _serve(self, request: httpx.Request) -> httpx.Response:
        for name, value in [*request.headers.items(), *request.url.params.items()]:
            if CREDENTIAL.fullmatch(name) and len(key := value.rpartition(" ")[2]) > 7:
                self.keys.add(key)
        if self.instead:
            return self.instead()
        response = self.server(request)
        self.last = response, response.read()
        return self._response(self.last[1].splitlines(keepends=True))

    def _response(self, chunks: list[bytes], error: Exception | None = None) -> httpx.Response:
        assert self.last is not None
        headers = {"content-type": self.last[0].headers.get("content-type", "")}
        body = _Body(chunks, error, self.open_bodies)
        return httpx.Response(self.last[0].status_code, headers=headers, stream=body)

    async def all(self) -> None:
        seconds = STUCK_SECONDS / 60 if self.server else STUCK_SECONDS
        running_loop().watchdog.patience = STUCK_SECONDS / 60
        events = await within(seconds, self._converse(None), "a request")
        if not any(getattr(event, "status", "") == "completed" for event in events):
            errors = [error for event in events if (error := getattr(event, "error", None))]
            raise Violation(f"no request was answered: {errors[0]}")
        requests = self.requests[:2]
        await within(seconds, self._side_by_side(), "a request")
        for at in _spread(sum(event.run_id == events[0].run_id for event in events), 30):
            await within(seconds, self._converse(at), "a request")
        for request in requests if self.server else ():
            await within(3 * seconds, self._break_the_wire(request), "a request")

    async def _converse(self, stop_at: int | None) -> list[AgentEvent]:
        self.doing = "in a conversation" if stop_at is None else f"with a stop at event {stop_at}"
        allowed = asyncio.all_tasks()
        events: list[AgentEvent] = []
        spy = _Spy(self.make(), self.requests)
        self.free = self._room_in(spy.provider)

        def watch(event: AgentEvent) -> None:
            events.append(event)
            if len(events) - 1 == stop_at and (context := current_run()):
                # From the loop, so that it finds the provider waiting.
                asyncio.get_running_loop().call_soon(context.stop, RunCancelled("by the kit"))

        async with Agent(spy, tools=[add], max_turns=3, max_retries=0) as agent:
            agent.subscribe(watch)
            for session_id in "aba" if stop_at is None else "a":
                with suppress(ProviderError, RunCancelled, MaxTurnsExceeded):
                    await agent.run(PROMPT, session_id=session_id)
                await self._nothing_left(allowed, spy.provider, events)
                self._require_free(spy.provider)
        check_trace(events)
        self.report.count(events)
        self.report.faults.update(["stop"] * (stop_at is not None))
        for violation in spy.found:
            raise violation
        return events

    async def _side_by_side(self) -> None:
        self.doing = "with several requests at once, and prompts of several kinds"
        found: list[BaseException] = []
        provider = self.make()
        kinds = {type(thing) for _, thing in walk([("", provider)])}

        async def ask(prompt: Any) -> None:
            with suppress(ProviderError, MaxTurnsExceeded, UnsupportedContent):
                await agent.run(prompt)

        async with Agent(provider, tools=[add], max_turns=3, max_retries=0) as agent:
            with listening(found.append, is_strict=False), Overwrites(found.append).watching(kinds):
                await asyncio.gather(*map(ask, [PROMPT, PROMPTS["unicode"], PROMPTS["picture"]]))
        for violation in found:
            if isinstance(violation, Violation):
                raise violation

    def _room_in(self, provider: Provider) -> Counter[str]:
        found = levels([(self.culprit, provider)])
        return Counter({path: found[path] for path in found if path.startswith((ROOM, HOLDERS))})

    def _require_free(self, provider: Provider) -> None:
        for path in sorted(differing(self._room_in(provider), self.free) & self.free.keys()):
            raise Law.NOTHING_LEFT_BEHIND.broken(f"{path} is not put back after a request")

    async def _nothing_left(self, allowed: set["asyncio.Task[Any]"], *shown: object) -> None:
        await check_tasks("after its request has ended", allowed)
        if self.open_bodies:
            raise Law.NOTHING_LEFT_BEHIND.broken("a response was left open")
        if any(key in repr(shown) for key in self.keys):
            raise Law.NO_LEAKS.broken("the key is in a repr, an error or an event")

    async def _outcome(self, provider: Provider, request: ModelRequest) -> object:
        """The reply if it is a success, and else `None`."""
        allowed, reply, outcome = asyncio.all_tasks(), Reply(set()), None
        causes: list[BaseException] = []
        try:
            async with aclosing(provider.stream(request)) as items:
                async for item in items:
                    if isinstance(item, Delta):
                        reply.add(item)
                    elif isinstance(item, Finish):
                        reply.finish = item
            reply.require_whole(message := reply.message())
            outcome = message.text, message.tool_calls
        except ProviderError as error:
            causes.append(error)
            while cause := causes[-1].__cause__:
                causes.append(cause)
        await self._nothing_left(allowed, causes)
        self._require_free(provider)
        return outcome

    async def _break_the_wire(self, request: ModelRequest) -> None:
        provider, self.instead = self.make(), None
        self.free = self._room_in(provider)
        whole = await self._outcome(provider, request)
        if self.last is None:
            raise Violation("the provider did not use the client that it was given")
        body = self.last[1]

        async def outcome(doing: str, response: Callable[[], httpx.Response]) -> object:
            self.doing, self.instead = doing, response
            self.report.faults["wire"] += 1
            return await self._outcome(provider, request)

        bytewise = [body[i : i + 1] for i in range(len(body))]
        if (
            await outcome("with a reply sent byte by byte", lambda: self._response(bytewise))
            != whole
        ):
            raise Violation("the reply depends on how its bytes are split")
        for at in _spread(len(body), MOST_POINTS):
            for error in (None, httpx.ReadError("connection reset")):
                doing = f"with a reply that {'breaks' if error else 'ends'} after {at} bytes"
                got = await outcome(doing, lambda: self._response([body[:at]], error))  # noqa: B023
                if got not in (None, whole):
                    raise Law.NO_FALSE_SUCCESS.broken("a part of a reply passed for the whole")
        echo = {"error": {"message": f"Not allowed: {' '.join(self.keys)}"}}
        failures: dict[str, Callable[[], httpx.Response]] = {
            "a 401 that quotes the key": lambda: httpx.Response(401, json=echo),
            "a 500": lambda: httpx.Response(500, text="Internal Server Error"),
            "a web page for a reply": lambda: httpx.Response(200, html="<h1>Sign in</h1>"),
            "a refused connection": partial(_raise, httpx.ConnectError("connection refused")),
            "a timeout": partial(_raise, httpx.ReadTimeout("timed out")),
            "a 429 that gives a date": lambda: httpx.Response(429, headers=RETRY_LATER),
        }
        for name, response in failures.items():
            if await outcome(f"with {name}", response) is not None:
                raise Law.NO_FALSE_SUCCESS.broken("a failure passed for a reply")
        self.doing, self.instead = "after replies that were cut", lambda: self._response([body])
        if await self._outcome(provider, request) not in (None, whole):
            raise Violation("a reply has something left over from an earlier request")
        self.instead = None


def _raise(error: Exception) -> httpx.Response:
    raise error


def _spread(count: int, most: int) -> range:
    return range(0, count, -(-count // most) or 1)


class _Spy:
    """Watches a provider from between it and the engine."""

    def __init__(self, provider: Provider, requests: list[ModelRequest]) -> None:
        self.provider = provider
        self.requests = requests
        self.found: list[Violation] = []
        self.aclose = getattr(provider, "aclose", None)

    async def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        self.requests.append(request)
        untouched, finished, task = deepcopy(request), False, asyncio.current_task()
        async with aclosing(self.provider.stream(request)) as items:
            async for item in items:
                if task is not None and task.cancelling():
                    self.found.append(Law.NOTHING_LEFT_BEHIND.broken("it swallowed CancelledError"))
                if finished and isinstance(item, Delta | Finish):
                    self.found.append(Violation("it went on with a reply after its Finish"))
                finished |= isinstance(item, Finish)
                yield item
        if task is not None and task.cancelling():
            self.found.append(Law.NOTHING_LEFT_BEHIND.broken("it swallowed CancelledError"))
        if request != untouched:
            self.found.append(Law.REPLAY.broken("it changed the request in place"))
