"""The three endpoints."""

from collections.abc import Callable, Collection
from typing import Any, Literal, TypeVar

from ag_ui.core import CustomEvent
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from covo_fsm import Agent, AgentStart, SessionView, UsageError, public_view
from covo_fsm._support.callbacks import awaited
from covo_fsm.integrations.agui.broadcast import Broadcast
from covo_fsm.integrations.agui.browser_tools import BrowserTools
from covo_fsm.integrations.agui.content import MEDIA_TYPES, Attachments
from covo_fsm.integrations.agui.inbound import (
    Authenticate,
    Caller,
    RunAgentInput,
    ThreadInput,
    identify,
    read_body,
)
from covo_fsm.integrations.agui.intent import Fresh, Reading
from covo_fsm.integrations.agui.listener import Listener
from covo_fsm.integrations.agui.outbound import UNFINISHED, encode, ending_of, is_unfinished
from covo_fsm.integrations.agui.threads import BUSY, Threads
from covo_fsm.integrations.agui.transcript import Disclosure, Transcript

Body = TypeVar("Body", RunAgentInput, ThreadInput)


class AGUIApp:
    """Serves an agent: `POST /` runs, `POST /connect` catches up, and `POST /cancel` stops.

    Args:
        authenticate: Of the request. It returns a `Caller`, or `None` for 401, or raises `Deny`.
        include: That of `public_view`.
        public_state: Picks what to show of `context.state`.
        frontend_tools: The names of the tools that a client may declare, and run.
        answerable_tools: The names of your tools that raise `Deferred` for the client to answer.
        media_types: Those that a client may attach.
        attachment_hosts: Where the URL of an attachment may lead.
        with_page_data: From the caller's `deps` and the page's own `state`, `context` and
            `forwardedProps` to the `deps` of the run. Without it, they are refused.
        reconnect_within: Seconds that a run outlasts its last listener, starting no tool.
            With `None`, a hang-up stops nothing.
        max_body_bytes: A thread's attachments may have half as many.
        keep_alive: Seconds of silence before a comment is sent.
    """

    def __init__(
        self,
        agent: Agent[Any, Any],
        authenticate: Authenticate,
        *,
        include: Collection[Literal["errors", "thinking", "history", "tool_data"]] = (),
        public_state: Callable[[dict[str, Any]], Any] | None = None,
        frontend_tools: Collection[str] = (),
        answerable_tools: Collection[str] = (),
        media_types: Collection[str] = MEDIA_TYPES,
        attachment_hosts: Collection[str] = (),
        with_page_data: Callable[[Any, dict[str, Any]], Any] | None = None,
        reconnect_within: float | None = 10.0,
        max_body_bytes: int = 16 * 2**20,
        keep_alive: float = 15.0,
    ) -> None:
        if not callable(authenticate):
            raise UsageError("authenticate is a function from the request to a Caller")
        if not all(each is None or callable(each) for each in (public_state, with_page_data)):
            raise UsageError("public_state and with_page_data are functions")
        if not (max_body_bytes > 0 and keep_alive > 0 and (reconnect_within or 0) >= 0):
            raise UsageError(
                "max_body_bytes and keep_alive are above 0, reconnect_within not below"
            )
        public_view(AgentStart(), include)  # a wrong name shows now
        self._browser_tools = BrowserTools(
            _names(frontend_tools, "frontend_tools"), _names(answerable_tools, "answerable_tools")
        )
        self._browser_tools.check(agent)
        self._attachments = Attachments(
            _names(media_types, "media_types"),
            _names(attachment_hosts, "attachment_hosts"),
            max_body_bytes // 2,
        )
        self._agent = agent
        self._authenticate = authenticate
        self._with_page_data = with_page_data
        self._shown = Disclosure(tuple(include), public_state, self._browser_tools)
        self._threads = Threads(agent, self._shown, reconnect_within)
        self._max_body_bytes = max_body_bytes
        self._keep_alive = keep_alive
        endpoints = {"/": self._run, "/connect": self._connect, "/cancel": self._cancel}
        self._app = Starlette(
            routes=[Route(path, each, methods=["POST"]) for path, each in endpoints.items()],
            exception_handlers={HTTPException: _refusal},
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)

    async def _run(self, request: Request) -> Response:
        caller, body = await self._read(request, RunAgentInput)
        session = caller.session_of(body.thread_id)
        tools = self._browser_tools.for_run(self._agent, body.tools or ())
        options = {"tools": tools, "deps": await self._deps(caller, body.page_data)}
        while True:
            thread, live = await self._threads.look(session)
            transcript = Transcript.of(thread, self._shown)
            under_way = live.receipt if live else None
            reading = Reading(body, caller.user, thread, transcript, self._attachments, under_way)
            asked = reading.intent()
            if not (live and isinstance(asked, Fresh)):
                break
            if not live.audience.has_left:
                raise HTTPException(409, BUSY)
            live.audience.stop()  # so that hang-up was a Stop
        if isinstance(asked, Fresh):
            live = await self._threads.start(session, thread, options, asked)
        elif not live and asked.latest and is_unfinished(thread, self._agent.tools):
            live = await self._threads.start(session, thread, options)
        return await self._respond(body, live or thread, session, options["deps"])

    async def _connect(self, request: Request) -> Response:
        caller, body = await self._read(request, ThreadInput)
        session = caller.session_of(body.thread_id)
        thread, live = await self._threads.look(session)
        options = self._threads.cut_short.get(session)
        if options and not live and is_unfinished(thread, self._agent.tools):
            live = await self._threads.start(session, thread, options)
        return await self._respond(body, live or thread, session, caller.deps)

    async def _cancel(self, request: Request) -> Response:
        caller, body = await self._read(request, ThreadInput)
        session = caller.session_of(body.thread_id)
        if live := self._threads.under_way.get(session):
            live.audience.stop()
        elif not self._threads.cut_short.pop(session, None):
            raise HTTPException(404, "this thread has no run in progress in this process")
        return Response(status_code=202)

    async def _read(self, request: Request, shape: type[Body]) -> tuple[Caller, Body]:
        caller = await identify(request, self._authenticate)
        return caller, await read_body(request, shape, self._max_body_bytes)

    async def _deps(self, caller: Caller, page_data: dict[str, Any]) -> Any:
        if self._with_page_data:
            return await awaited(self._with_page_data(caller.deps, page_data))
        if page_data:
            fields = " and ".join(page_data)
            raise HTTPException(422, f"the page's own {fields} would need with_page_data")
        return caller.deps

    async def _respond(
        self,
        body: RunAgentInput | ThreadInput,
        source: Broadcast | SessionView,
        session: str,
        deps: Any,
    ) -> Response:
        listener = Listener(body.thread_id, body.run_id, self._keep_alive)
        if isinstance(source, Broadcast):
            source.add(listener)
            return listener
        transcript = Transcript.of(source, self._shown)
        listener.send(encode(transcript.snapshot()))
        listener.send(encode(transcript.state("idle", source.stage, source.state)))
        for snapshot in await self._agent.snapshots(session, deps=deps):
            listener.send(encode(CustomEvent(name=snapshot.name, value=snapshot.data)))
        is_cut = is_unfinished(source, self._agent.tools)
        listener.end(UNFINISHED if is_cut else ending_of(source.pending, transcript.awaited))
        return listener


def _names(names: Collection[str], option: str) -> frozenset[str]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise UsageError(f"{option} is a list of names, not {names!r:.60}")
    return frozenset(names)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    return JSONResponse({"detail": error.detail}, error.status_code, error.headers)
