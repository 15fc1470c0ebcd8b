"""The three endpoints."""

import asyncio
from collections.abc import Callable, Collection
from typing import Any, Literal, TypeVar

from ag_ui.core import CustomEvent, RunErrorEvent
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from covo_fsm import Agent, AgentStart, SessionBusy, SessionView, UsageError, public_view
from covo_fsm.integrations.agui.broadcast import Broadcast
from covo_fsm.integrations.agui.inbound import (
    Authenticate,
    Caller,
    RunInput,
    ThreadInput,
    identify,
    read_body,
)
from covo_fsm.integrations.agui.listener import Listener
from covo_fsm.integrations.agui.outbound import Disclosure, Ending, encode, ending_of
from covo_fsm.integrations.agui.repeats import Fresh, classify

Body = TypeVar("Body", RunInput, ThreadInput)

# The second keeps nginx from holding the stream back.
STREAM_HEADERS = {"Cache-Control": "no-store, no-transform", "X-Accel-Buffering": "no"}


class AGUIApp:
    """Serves an agent: `POST /` runs, `POST /connect` catches up, and `POST /cancel` stops.

    `authenticate(request)` returns a `Caller`, or `None` for 401, or raises `Deny` for 403.
    `include` is that of `public_view`. `public_state` picks what to show of `context.state`.
    """

    def __init__(
        self,
        agent: Agent[Any, Any],
        authenticate: Authenticate,
        *,
        include: Collection[Literal["errors", "thinking", "history", "tool_data"]] = (),
        public_state: Callable[[dict[str, Any]], Any] | None = None,
        max_body_bytes: int = 2**20,
        keep_alive: float = 15.0,
    ) -> None:
        if not callable(authenticate):
            raise UsageError("authenticate is a function from the request to a Caller")
        if not (public_state is None or callable(public_state)):
            raise UsageError("public_state is a function of the session's state")
        if not (max_body_bytes > 0 and keep_alive > 0):
            raise UsageError("max_body_bytes and keep_alive must be above 0")
        public_view(AgentStart(), include)  # a wrong name shows now
        self._agent = agent
        self._authenticate = authenticate
        self._shown = Disclosure(tuple(include), public_state)
        self._max_body_bytes = max_body_bytes
        self._keep_alive = keep_alive
        self._under_way: dict[str, Broadcast] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        endpoints = {"/": self._run, "/connect": self._connect, "/cancel": self._cancel}
        self._app = Starlette(
            routes=[Route(path, each, methods=["POST"]) for path, each in endpoints.items()],
            exception_handlers={HTTPException: _refusal},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _run(self, request: Request) -> Response:
        caller, body = await self._read(request, RunInput)
        session = caller.session_of(body.thread_id)
        listener = Listener(body.thread_id, body.run_id)
        thread, live = await self._look(session)
        asked = classify(body, caller.user, thread, live.receipt if live else None)
        if isinstance(asked, Fresh):
            live = await self._start(session, thread, caller.deps, asked)
        elif not live and asked.latest and _is_unfinished(thread):
            live = await self._start(session, thread, caller.deps, None)
        return await self._respond(listener, live or thread, session, caller.deps)

    async def _connect(self, request: Request) -> Response:
        caller, body = await self._read(request, ThreadInput)
        session = caller.session_of(body.thread_id)
        listener = Listener(body.thread_id, body.run_id)
        thread, live = await self._look(session)
        return await self._respond(listener, live or thread, session, caller.deps)

    async def _cancel(self, request: Request) -> Response:
        caller, body = await self._read(request, ThreadInput)
        session = caller.session_of(body.thread_id)
        if session not in self._under_way:
            raise HTTPException(404, "this thread has no run in progress in this process")
        self._under_way[session].run.cancel()
        return Response(status_code=202)

    async def _read(self, request: Request, shape: type[Body]) -> tuple[Caller, Body]:
        caller = await identify(request, self._authenticate)
        return caller, await read_body(request, shape, self._max_body_bytes)

    async def _look(self, session: str) -> tuple[SessionView, Broadcast | None]:
        """A run that ends during the read leaves it half done, so then it is made again."""
        while True:
            before = self._under_way.get(session)
            thread = await self._agent.session(session)
            if (live := self._under_way.get(session)) or not before:
                return thread, live

    async def _start(
        self, session: str, thread: SessionView, deps: Any, fresh: Fresh | None
    ) -> Broadcast:
        """Start a run. With nothing fresh, it finishes what a failure or a crash has left."""
        prompt, decisions = (fresh.prompt, fresh.decisions) if fresh else (None, {})
        prompt_id = fresh.receipt.message if fresh else None
        try:
            run = await self._agent.start(
                prompt, session_id=session, prompt_id=prompt_id, decisions=decisions, deps=deps
            )
        except SessionBusy:
            raise HTTPException(409, "this thread has a run in progress") from None
        except UsageError:
            now = await self._agent.session(session)
            if prompt_id in now.prompt_ids:
                raise HTTPException(409, "this message has been answered already") from None
            if {call.id for call in now.pending}.issuperset(decisions or ()):
                raise
            raise HTTPException(409, "an interrupt has just been answered") from None
        live = Broadcast(run, fresh.receipt if fresh else None, thread, self._shown)
        self._under_way[session] = live
        self._tasks.add(task := asyncio.create_task(self._see_out(session, live)))
        task.add_done_callback(self._tasks.discard)
        return live

    async def _see_out(self, session: str, live: Broadcast) -> None:
        ending: Ending = RunErrorEvent(code="failed", message="The server is stopping.")
        try:
            ending = await live.outcome()
        finally:
            if self._under_way.get(session) is live:
                del self._under_way[session]
            live.close(ending)

    async def _respond(
        self, listener: Listener, source: Broadcast | SessionView, session: str, deps: Any
    ) -> Response:
        if isinstance(source, Broadcast):
            source.add(listener)
        else:
            listener.send(self._shown.conversation(source))
            listener.send(self._shown.state("idle", source.stage, source.state))
            for snapshot in await self._agent.snapshots(session, deps=deps):
                listener.send(encode(CustomEvent(name=snapshot.name, value=snapshot.data)))
            listener.end(ending_of(source.messages, source.pending))
        return StreamingResponse(
            listener.body(self._keep_alive), headers=STREAM_HEADERS, media_type="text/event-stream"
        )


def _is_unfinished(thread: SessionView) -> bool:
    return isinstance(ending_of(thread.messages, thread.pending), RunErrorEvent)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
