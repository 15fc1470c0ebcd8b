"""The runs of this process: starting them, finding them, and going back before one."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ag_ui import core as ui
from starlette.exceptions import HTTPException

from covo_fsm import (
    Agent,
    AgentEvent,
    AgentStart,
    Decision,
    HistoryReplace,
    Prompt,
    RunCancelled,
    RunContext,
    RunDenied,
    SessionBusy,
    SessionView,
    TurnStart,
    UnfaithfulResult,
    UnsupportedContent,
    UsageError,
    current_run,
)
from covo_fsm.integrations.agui.broadcast import Broadcast
from covo_fsm.integrations.agui.intent import MOVED_ON, Fresh, Rewind
from covo_fsm.integrations.agui.ledger import Ledger, Receipt, digest
from covo_fsm.integrations.agui.outbound import Ending
from covo_fsm.integrations.agui.transcript import Disclosure, Transcript

BUSY = "this thread has a run in progress"

_REWIND: ContextVar[Rewind | None] = ContextVar("rewind", default=None)  # a run inherits it

Options = Mapping[str, Any]  # a run's `deps` and `tools`


class Threads:
    """An agent's sessions, with the broadcast of each run that is under way here."""

    def __init__(
        self, agent: Agent[Any, Any], shown: Disclosure, reconnect_within: float | None
    ) -> None:
        self.under_way: dict[str, Broadcast] = {}
        # Runs that stopped short of a call as no one listened, while a client may yet come back.
        self.cut_short: dict[str, Options] = {}
        self._agent = agent
        self._shown = shown
        self._reconnect_within = reconnect_within
        self._tasks: set[asyncio.Task[None]] = set()

    async def look(self, session: str) -> tuple[SessionView, Broadcast | None]:
        """A run that ends during the read leaves it half done, so then it is made again."""
        while True:
            before = self.under_way.get(session)
            thread = await self._agent.session(session)
            if (live := self.under_way.get(session)) and live.audience.is_stopping:
                await live.audience.closed.wait()
            elif live or not before:
                return thread, live

    async def start(
        self, session: str, thread: SessionView, options: Options, fresh: Fresh | None = None
    ) -> Broadcast:
        """Start a run. With nothing fresh, it finishes what a failure, a stop or a crash left."""
        self.cut_short.pop(session, None)
        prompt, decisions = (fresh.prompt, fresh.decisions) if fresh else (None, {})
        prompt_id = fresh.receipt.message if fresh else None
        try:
            with _refusals():
                if fresh and fresh.rewind:
                    thread = await self._rewind(session, fresh.rewind, prompt, options)
                elif prompt and decisions:
                    thread = await self._deliver(session, decisions, options)
                run = await self._agent.start(
                    prompt,
                    session_id=session,
                    prompt_id=prompt_id,
                    decisions=None if prompt else decisions,
                    **options,
                )
        except UsageError:
            now = await self._agent.session(session)
            if prompt_id in now.prompt_ids:
                raise HTTPException(409, "this message has been answered already") from None
            if now.messages == thread.messages and now.pending == thread.pending:
                raise
            raise HTTPException(409, MOVED_ON) from None
        live = Broadcast(run, fresh, thread, self._shown, self._reconnect_within)
        self.under_way[session] = live
        self._tasks.add(task := asyncio.create_task(self._see_out(session, live, options)))
        task.add_done_callback(self._tasks.discard)
        return live

    async def _see_out(self, session: str, live: Broadcast, options: Options) -> None:
        ending: Ending = ui.RunErrorEvent(code="failed", message="The server is stopping.")
        try:
            ending = await live.outcome(self._agent.tools)
        finally:
            if self.under_way.get(session) is live:
                del self.under_way[session]
                if (until := live.audience.may_go_on_until) is not None:
                    self._keep(session, dict(options), until)
            live.close(ending)

    def _keep(self, session: str, options: Options, until: float) -> None:
        def forget() -> None:
            if self.cut_short.get(session) is options:
                del self.cut_short[session]

        self.cut_short[session] = options
        asyncio.get_running_loop().call_at(until, forget)

    async def _deliver(
        self, session: str, results: Mapping[str, Decision], options: Options
    ) -> SessionView:
        """Store the results that come with a prompt, and ask no model until that is stored too."""
        run = await self._agent.start(session_id=session, decisions=results, **options)
        run.subscribe(lambda event: run.cancel() if isinstance(event, TurnStart) else None)
        with suppress(RunCancelled):
            await run.result()
        return await self._agent.session(session)

    async def _rewind(
        self, session: str, rewind: Rewind, prompt: Prompt | None, options: Options
    ) -> SessionView:
        """The ledger stays, or a late copy of a request that was taken back would count as new."""
        ledger = Ledger({}, ())

        def watch(event: AgentEvent) -> None:
            nonlocal ledger
            context = current_run()
            if not (context and context.session_id == session and _REWIND.get() is rewind):
                return
            if isinstance(event, AgentStart):
                ledger = self._ledger_at(rewind.revision, context)
            elif isinstance(event, HistoryReplace):
                receipt = Receipt(digest(rewind.revision), None, "")
                ledger.enter(receipt, context.state, context.messages)

        unsubscribe, token = self._agent.subscribe(watch), _REWIND.set(rewind)
        try:
            await self._agent.rewind(session, before=rewind.before, for_prompt=prompt, **options)
        finally:
            unsubscribe()
            _REWIND.reset(token)
        return await self._agent.session(session)

    def _ledger_at(self, revision: str, context: RunContext[Any]) -> Ledger:
        """Only now is the session held, so only this look at it is certain."""
        ledger = Ledger(context.state, context.messages)
        if Transcript(context.messages, (), ledger, self._shown).revision != revision:
            context.stop(HTTPException(409, MOVED_ON))
        return ledger


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except SessionBusy:
        raise HTTPException(409, BUSY) from None
    except RunDenied:
        raise HTTPException(403, "the request was refused") from None
    except UnsupportedContent:
        raise HTTPException(422, "the model cannot take one of these attachments") from None
    except UnfaithfulResult as error:
        raise HTTPException(413, str(error)) from None
