"""The part of `Agent` that reads and changes sessions, and asks no model."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, Generic, Unpack

from attrs import evolve

from covo_fsm.agent.core import PATIENCE, AgentCore
from covo_fsm.errors import UsageError
from covo_fsm.hooks.contexts import Deps, RunContext
from covo_fsm.hooks.host import Host
from covo_fsm.machine.events import Custom
from covo_fsm.messages import Message, Prompt, UserMessage
from covo_fsm.options import RunOptions
from covo_fsm.result import PendingCall, RunResult, SessionView
from covo_fsm.runtime.bridge import sync_twin
from covo_fsm.runtime.errands import Forget, ReplaceHistory, SetStage, Signal
from covo_fsm.runtime.governor import with_subagents
from covo_fsm.runtime.rewinding import Rewind, fork
from covo_fsm.runtime.run import Errand
from covo_fsm.sessions.loading import forget_session, read_session
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.transfer import SessionData, create_session, export_session, import_session
from covo_fsm.tools.notes import is_from_engine

Edit = Callable[[RunContext[Deps]], Sequence[Message] | Awaitable[Sequence[Message] | None] | None]


class AgentSessions(AgentCore, Generic[Deps]):
    """See `Agent`."""

    async def session(self, session_id: str) -> SessionView:
        """A session's messages, state, stage and pending calls, all as of one moment."""
        view = (await self._read(session_id)).view()
        return evolve(view, last_prompt=_last_prompt(view.messages))

    async def _read(self, session_id: str) -> Session:
        session = await read_session(self.store, session_id)
        if self.config.flow:
            session.begin_in(self.config.flow.graph.initial)
        return session

    async def history(self, session_id: str) -> list[Message]:
        """A session's messages, in the order stored. An unknown session has none."""
        return list((await self.session(session_id)).messages)

    async def pending(self, session_id: str) -> list[PendingCall]:
        """A session's calls that wait for a decision."""
        return list((await self.session(session_id)).pending)

    async def snapshots(self, session_id: str, *, deps: Deps | None = None) -> list[Custom]:
        """What the extensions tell a new listener of a session, as it is stored."""
        config = await self._opener.open(self)
        session = await self._read(session_id)
        return config.snapshots(RunContext(Host(session, deps, id(self._runs))))

    async def sessions(self) -> list[str]:
        """The ids of the sessions in the store."""
        return await self.store.sessions()

    async def delete_session(self, session_id: str) -> None:
        """Erase a session. Raises `SessionBusy` while it has a run."""
        check_session_id(session_id)
        await self.store.delete(session_id)
        forget_session(self.store, session_id)
        subagents = with_subagents(self.config.tools.agents)
        await self._runs.forget(session_id, [each._runs for each in subagents])

    async def export_session(self, session_id: str) -> str:
        """A whole session as JSON Lines, pending calls too. Raises `SessionNotFound`."""
        return await export_session(self.store, session_id)

    async def import_session(self, session_id: str, data: SessionData) -> None:
        """Make a new session from `data`, which is an export or records.

        Raises:
            InvalidFormat: The data is not that of a session.
            UsageError: The session exists. It is never overwritten.
        """
        await import_session(self.store, session_id, data)

    async def create_session(
        self,
        session_id: str,
        *,
        messages: Iterable[Message | Mapping[str, Any]] = (),
        state: Mapping[str, Any] | None = None,
    ) -> None:
        """Make a session that has a past. Rules know nothing of the calls in it.

        Args:
            messages: Our messages, or dicts in the form of Chat Completions.
            state: Its `context.state`.

        Raises:
            UsageError: The session exists, or the data is no conversation or no JSON.
        """
        await create_session(self.store, session_id, messages, state)

    async def fork(self, session_id: str, new_id: str, *, before: int | str | None = None) -> None:
        """Make a new session that is this one as `rewind` would leave it; by default, all of it.

        It awaits no job's result, and has spent nothing. The original may have a run under way.

        Raises:
            UsageError: There is a session `new_id`, or `before` is between a call and its result.
            SessionNotFound: There is no session `session_id`.
        """
        await fork(self.config, self.store, session_id, new_id, before)

    async def rewind(
        self,
        session_id: str,
        *,
        before: int | str,
        for_prompt: Prompt | None = None,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Take back a message, all that follow it, and what they did to `state`.

        Rules keep what they remember, and the stage goes back only over the latest handoffs.

        Args:
            before: The message's index in the history, or the `prompt_id` that it had.
            for_prompt: The prompt that you will send in its place. The guards are asked about it
                first, so that nothing is taken back for one that they refuse.

        Raises:
            RunDenied: A guard refused.
            UsageError: `before` is no message, or is between a call and its result.
            SessionNotFound: There is no such session.
        """
        prompt = None if for_prompt is None else UserMessage(for_prompt)
        return await self._errand(session_id, Rewind(before, prompt), 0, options)

    async def replace_history(
        self, session_id: str, edit: Edit[Deps], **options: Unpack[RunOptions[Deps]]
    ) -> RunResult[None]:
        """Replace a history with what `edit(context)` returns, in a run with no turns.

        If it returns `None`, the history stays.

        Raises:
            InvalidHistory: The new messages are no conversation.
            SessionNotFound: The session has no messages.
            SessionBusy: The session has a run.
        """
        return await self._errand(session_id, ReplaceHistory(edit), 0, options)

    # Flows and rules. These are runs with no turns, and wait `timeout` seconds for a busy session.

    async def signal(
        self,
        session_id: str,
        name: str,
        *,
        data: Any = None,
        signal_id: str | None = None,
        timeout: float = PATIENCE,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Take the edge of a signal. The model is told of it in its next request.

        Args:
            name: The `signal=` of the edge.
            data: For the edge's `guard`, `when` and `after`. The model never sees it.
            signal_id: Makes it safe to send this signal again: a repeat does nothing.
            timeout: Seconds to wait for a busy session.

        Raises:
            IllegalTransition: The session's stage does not take this signal.
            RunDenied: A guard refused it.
            SessionBusy: The session still had a run after `timeout`.
        """
        return await self._errand(session_id, Signal(name, data, signal_id), timeout, options)

    async def set_stage(
        self,
        session_id: str,
        stage: str,
        *,
        timeout: float = PATIENCE,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Put a session, which may be new, in any stage. It passes no edge, and so no guard.

        It waits `timeout` seconds for a busy session, and then raises `SessionBusy`.
        """
        return await self._errand(session_id, SetStage(stage), timeout, options)

    async def forget(
        self,
        session_id: str,
        name: str,
        *,
        timeout: float = PATIENCE,
        **options: Unpack[RunOptions[Deps]],
    ) -> RunResult[None]:
        """Clear what the rule of this name remembers of a session.

        It waits `timeout` seconds for a busy session, and then raises `SessionBusy`.
        """
        return await self._errand(session_id, Forget(name), timeout, options)

    async def _errand(
        self, session_id: str, errand: Errand, timeout: float, options: Mapping[str, Any]
    ) -> RunResult[None]:
        check_session_id(session_id)
        if not isinstance(timeout, int | float) or not timeout >= 0:
            raise UsageError(f"timeout is a number of seconds, not {timeout!r:.60}")
        given = {"session_id": session_id, "errand": errand, "patience": timeout}
        return await self._to_end(None, {**options, **given})

    session_sync = sync_twin(session)
    history_sync = sync_twin(history)
    pending_sync = sync_twin(pending)
    snapshots_sync = sync_twin(snapshots)
    sessions_sync = sync_twin(sessions)
    delete_session_sync = sync_twin(delete_session)
    export_session_sync = sync_twin(export_session)
    import_session_sync = sync_twin(import_session)
    replace_history_sync = sync_twin(replace_history)
    signal_sync = sync_twin(signal)
    set_stage_sync = sync_twin(set_stage)
    forget_sync = sync_twin(forget)
    create_session_sync = sync_twin(create_session)
    fork_sync = sync_twin(fork)
    rewind_sync = sync_twin(rewind)


def _last_prompt(messages: Sequence[Message]) -> int | None:
    said = (n for n in reversed(range(len(messages))) if messages[n].role == "user")
    return next((n for n in said if not is_from_engine(messages[n])), None)
