"""An agent as the tool of another. The child has its own run, and no session of its own."""

import sys
from contextvars import ContextVar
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
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.machine.events import AgentEnd, AgentEvent, ToolExecutionStart, TurnEnd
from covo_fsm.result import Resumption, RunResult
from covo_fsm.sessions import export_session, import_session
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.tools.definition import Tool, ToolOptions, from_function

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


class _Child:
    """One call. A child that pauses is written into its parent's journal, and lasts as long."""

    def __init__(self, agent: Any, context: ToolContext[Any]) -> None:
        self.agent = agent
        self.context = context
        self.store = MemoryStore()
        self.tools_run: set[str] = set(context.resumed.memo["tools_run"] if context.resumed else ())

    async def answer(self, prompt: str) -> Any:
        resumed = self.context.resumed
        fresh = {"prompt": prompt, "store": self.store}
        try:
            result = await self._run(await _restored(resumed, self.store) if resumed else fresh)
        except (UsageError, InvalidArguments) as error:
            # An approved call cannot run after all: the caller hears of it, and can decide again.
            partial = error.result
            if resumed is None or (partial and not partial.pending):
                raise self._failure(error) from error
            self._stop_after_turn(error)
            pause = await self._pause(partial) if partial else None
            raise pause or ToolPaused(resumed.calls, resumed.memo) from None
        except Exception as error:
            raise self._failure(error) from error
        if result.status == "paused":
            raise await self._pause(result)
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
        elif isinstance(event, AgentEnd):
            self.context.add_usage(event.usage)

    async def _pause(self, result: RunResult[Any]) -> ToolPaused:
        records = (await export_session(self.store, str(result.session_id))).split("\n")
        memo = {"session": result.session_id, "records": records}
        return ToolPaused(result.pending, memo | {"tools_run": sorted(self.tools_run)})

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
