"""The activity: it takes a session as far as it can go, from wherever its journal stands."""

import asyncio
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError

from covo_fsm import (
    Agent,
    Approve,
    CovoError,
    Decision,
    InvalidArguments,
    ProviderError,
    Reject,
    RunCancelled,
    RunResult,
    SessionBusy,
    SessionNotFound,
    StoreError,
    UsageError,
)
from covo_fsm._support.callbacks import awaited
from covo_fsm._support.log import log
from covo_fsm.integrations.temporal import prompts
from covo_fsm.integrations.temporal.workflow import ACTIVITY, Outcome, Progress, Step, Waiting

Deps = TypeVar("Deps")

BUSY_SECONDS = 1.0
BEAT_SECONDS = 1.0


def agent_activity(
    agent: Agent[Deps, Any], deps: Callable[[str], Deps | Awaitable[Deps]] | None = None
) -> Callable[[Step], Awaitable[Progress]]:
    """The activity for a Temporal worker. `deps(session_id)` is called for each attempt."""

    @activity.defn(name=ACTIVITY)
    async def step(step: Step) -> Progress:
        heart = asyncio.create_task(_beat())
        try:
            progress = [] if step.discard else await _advance(agent, deps, step)
            if queued := step.prompt_id or step.result_id:
                await agent.delete_session(queued)
            return progress
        except Exception as error:
            log.exception("the run of %r failed", step.session_id)
            failure = _as_failure(error)
        finally:
            heart.cancel()
            await asyncio.wait([heart])
        raise failure  # out here, or Temporal would record the error as its cause

    return step


async def _beat() -> None:
    timeout = activity.info().heartbeat_timeout
    while timeout:
        activity.heartbeat()
        await asyncio.sleep(min(BEAT_SECONDS, timeout.total_seconds() / 10))


def _as_failure(error: Exception) -> ApplicationError:
    """An error's text may hold anything, so Temporal gets its class alone."""
    delay, status = None, ""
    if isinstance(error, ProviderError):
        may_pass = error.retryable
        delay = timedelta(seconds=error.retry_after) if error.retry_after else None
        status = f" (HTTP {error.status_code})" if error.status_code else ""
    else:  # of the application's own errors nothing is known
        passing = SessionBusy | StoreError | RunCancelled
        may_pass = isinstance(error, passing) or not isinstance(error, CovoError)
    return ApplicationError(
        f"the run failed{status}; the worker's log has the cause",
        type=type(error).__name__,
        non_retryable=not may_pass,
        next_retry_delay=delay,
    )


async def _decision(agent: Agent[Any, Any], step: Step) -> tuple[str, Decision] | None:
    if (verdict := step.verdict) is None:
        return await prompts.queued_result(agent, step.result_id) if step.result_id else None
    if verdict.approved:
        return verdict.call_id, Approve(verdict.arguments, verdict.by)
    return verdict.call_id, Reject(verdict.reason, verdict.by)


async def _advance(
    agent: Agent[Any, Any], make_deps: Callable[[str], Any] | None, step: Step
) -> Progress:
    """An earlier attempt may still be alive, and may do the work between any two awaits here."""
    session_id = step.session_id
    deps = await awaited(make_deps(session_id)) if make_deps else None
    resume = partial(_when_free, agent.resume, session_id, deps=deps)
    if step.prompt_id is not None:
        queued = await prompts.queued(agent, step.prompt_id)  # first: it is deleted once taken
        if step.prompt_id not in (await agent.session(session_id)).prompt_ids:
            if queued is None:
                raise SessionNotFound(
                    f"{step.prompt_id} is missing: client and worker must share one store"
                )
            ids = {"session_id": session_id, "prompt_id": step.prompt_id}
            return await _when_free(agent.run, queued.content, deps=deps, **ids)
    elif decided := await _decision(agent, step):
        call_id, decision = decided
        try:
            return await resume({call_id: decision})
        except (UsageError, InvalidArguments) as error:
            pending = await agent.pending(session_id)
            is_pending = any(call.id == call_id for call in pending)
            if is_pending and isinstance(error, InvalidArguments):
                return [Waiting(c.id, c.name, c.id == call_id, c.kind) for c in pending]
            if is_pending or error.result is not None:  # or else it was acted on before
                raise
    return await resume()


async def _when_free(
    run: Callable[..., Awaitable[RunResult[Any]]], *arguments: Any, **options: Any
) -> Progress:
    """Waiting for a dead worker's lease, or for another run, uses up no attempt."""
    while True:
        try:
            result = await run(*arguments, **options)
        except SessionBusy as error:
            if error.result is not None:  # from a hook, about another session
                raise
            await asyncio.sleep(BUSY_SECONDS)
        else:
            if result.status == "paused":  # a run that has completed may still have jobs
                return [Waiting(call.id, call.name, kind=call.kind) for call in result.pending]
            if result.session_id and result.stage:
                return Outcome(result.session_id, result.stage)
            return []
