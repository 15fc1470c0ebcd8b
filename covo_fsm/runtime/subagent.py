"""An agent as the tool of another. The child has its own run, and no session of its own."""

import sys
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Annotated, Any, Unpack

from covo_fsm._support.log import log
from covo_fsm.errors import (
    Deny,
    InvalidArguments,
    MaxTurnsExceeded,
    ToolError,
    ToolPaused,
    UsageError,
)
from covo_fsm.hooks.contexts import ToolContext, current_run
from covo_fsm.machine.events import AgentEnd, AgentEvent, ToolExecutionStart, TurnEnd
from covo_fsm.result import Resumption, RunResult
from covo_fsm.sessions import encode, import_session
from covo_fsm.sessions.history import last_results
from covo_fsm.sessions.loading import read_session
from covo_fsm.sessions.session import Session
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.tools.definition import Tool, ToolOptions, from_function
from covo_fsm.tools.notes import ENDED

Task = Annotated[str, "The whole task. The agent sees nothing else of this conversation."]

# How deep agents are nested here, and the lowest `max_depth` on the way.
_nesting = ContextVar("covo_fsm_nesting", default=(0, sys.maxsize))


class AgentTool(Tool):
    """What `agent.as_tool` gives: a tool that asks its `agent`."""

    def __init__(
        self,
        agent: Any,
        name: str,
        description: str,
        max_depth: int,
        **options: Unpack[ToolOptions],
    ) -> None:
        if not isinstance(max_depth, int) or max_depth < 1:
            raise UsageError(f"max_depth must be an integer of at least 1, not {max_depth!r}")

        async def ask(context: ToolContext[Any], prompt: Task) -> Any:
            depth, limit = _nesting.get()
            if depth >= (limit := min(limit, max_depth)):
                raise ToolError(f"Agents are nested {depth} deep already. Do this yourself.")
            if not prompt.strip():
                raise ToolError("The prompt is empty.")
            token = _nesting.set((depth + 1, limit))
            try:
                return await _Child(agent, context).answer(prompt)
            finally:
                _nesting.reset(token)

        vars(self).update(vars(from_function(ask, name, description, options)))
        self.agent = agent

    async def check_decisions(self, paused: Resumption, deps: Any) -> None:
        """Raise what the child would, if it were resumed with the decisions in `paused`."""
        options = await _restored(paused, MemoryStore())
        await self.agent.check_decisions(**options, deps=deps)


async def _restored(paused: Resumption, store: MemoryStore) -> dict[str, Any]:
    """Put a paused child's session in a store, and give the options that resume it."""
    session_id = paused.memo["session"]
    await import_session(store, session_id, "\n".join(paused.memo["records"]))
    return {"session_id": session_id, "decisions": paused.decisions, "store": store}


def ended_in(paused: Resumption | None) -> list[dict[str, Any]]:
    """The results that a paused child had waited for, and that its model has yet to see."""
    memo = paused.memo if paused and isinstance(paused.memo, dict) else {}
    return list(memo.get(ENDED, ()))


def _ended(child: Session) -> list[dict[str, Any]]:
    own = [
        {"id": each.call_id, "name": each.name, "error" if each.is_error else "text": each.text}
        for each in last_results(child.history.messages)
        if each.call_id in child.asked
    ]
    return [*own, *(each for call in child.calls.values() for each in ended_in(call.inner))]


class _WatchedStore(MemoryStore):
    """Awaits `after_write`, if that is set, before a write counts as made."""

    is_scratch = True
    after_write: Callable[[], Awaitable[None]] | None = None

    async def open(self, session_id: str, *, skip: int = 0) -> Any:
        journal = await super().open(session_id, skip=skip)

        async def append(records: Sequence[bytes], *, checkpoint: bool = False) -> None:
            await journal.append(records, checkpoint=checkpoint)
            if self.after_write:
                await self.after_write()

        return SimpleNamespace(records=journal.records, append=append, close=journal.close)


class _Child:
    """One call. A child that pauses is written into its parent's journal, and lasts as long."""

    def __init__(self, agent: Any, context: ToolContext[Any]) -> None:
        self.agent = agent
        self.context = context
        self.store = _WatchedStore()
        self.tools_run: set[str] = set(context.resumed.memo["tools_run"] if context.resumed else ())

    async def answer(self, prompt: str) -> Any:
        resumed = self.context.resumed
        options = {"prompt": prompt, "store": self.store}
        if resumed is not None:
            options = await _restored(resumed, self.store)
            self.store.after_write = partial(self._note_progress, resumed.memo["session"])
        try:
            result = await self._run(options)
        except (UsageError, InvalidArguments) as error:
            # An approved call cannot run after all: the caller hears of it, and can decide again.
            if resumed is None or (error.result and not error.result.pending):
                raise self._failure(error) from error
            self._stop_after_turn(error)
            pause = await self._pause(resumed.memo["session"]) if error.result else None
            raise pause or ToolPaused(resumed.calls, resumed.memo) from None
        except Exception as error:
            raise self._failure(error) from error
        if result.status == "paused":
            raise await self._pause(str(result.session_id))
        return result.output

    async def _run(self, options: dict[str, Any]) -> RunResult[Any]:
        async with self.agent.stream(deps=self.context.deps, **options) as run:
            run.subscribe(self._see)  # unlike the loop below, it also sees a cancelled run end
            async for _ in run:
                pass
            result: RunResult[Any] = await run.result()
            return result

    def _see(self, event: AgentEvent) -> None:
        if isinstance(event, ToolExecutionStart):
            self.tools_run.add(event.name)
        elif isinstance(event, AgentEnd) and (child := current_run()):
            self.context._host.spend(*child.spent)

    async def _pause(self, session_id: str) -> ToolPaused:
        session = await read_session(self.store, session_id)
        records = [encode(record).decode() for record in session.records()]
        memo = {"session": session_id, "records": records, "tools_run": sorted(self.tools_run)}
        ended = _ended(session)
        return ToolPaused(session.pending, memo | {ENDED: ended} if ended else memo)

    async def _note_progress(self, session_id: str) -> None:
        """Until the child has no call pending, a stop or a crash must leave it paused."""
        pause = await self._pause(session_id)
        if note := self.context._note_progress:
            await note(pause)
        if not pause.calls:
            self.store.after_write = None

    def _stop_after_turn(self, error: Exception) -> None:
        """A stop now would cut short the other calls that were approved with this one."""

        def stop(event: AgentEvent) -> None:
            if isinstance(event, TurnEnd):
                self.context.stop(error)

        self.context.subscribe(stop)

    def _failure(self, error: Exception) -> Exception:
        """What the parent's model is told. Unless it knows what has run, it may ask again."""
        names = ", ".join(sorted(self.tools_run))
        effects = f" Its calls may have taken effect: {names}." if names else ""
        if isinstance(error, Deny):
            return Deny(error.reason + effects)
        if isinstance(error, MaxTurnsExceeded):
            return ToolError(f"The agent ran out of turns.{effects}")
        log.error("the agent behind tool %s failed", self.context.name, exc_info=error)
        return ToolError(f"The agent failed before it had an answer.{effects}")
