"""Starting a background run, and finding it again."""

import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.exceptions import WorkflowAlreadyStartedError

from covo_fsm import Agent, Prompt, Result, SessionBusy, StoreError, UsageError, UserMessage
from covo_fsm.integrations.temporal import prompts
from covo_fsm.integrations.temporal.workflow import AgentWorkflow, Job, Outcome
from covo_fsm.sessions import open_calls

HEARTBEAT_TIMEOUT = 20.0
MAX_ATTEMPTS = 10


def _workflow_id(session_id: str) -> str:
    """One for each session, so that Temporal lets it have one workflow at a time."""
    return f"covo-fsm-{hashlib.sha256(session_id.encode(errors='surrogatepass')).hexdigest()}"


async def submit(
    client: Client,
    agent: Agent[Any, Any],
    prompt: Prompt | None = None,
    *,
    session_id: str,
    task_queue: str,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    max_attempts: int = MAX_ATTEMPTS,
) -> WorkflowHandle[AgentWorkflow, Outcome]:
    """Queue a run; with no prompt, a `resume`. Of `agent`, only the store is used.

    Args:
        client: Temporal's.
        task_queue: The one that your workers poll.
        heartbeat_timeout: Seconds of silence after which a worker counts as dead.
        max_attempts: How often the prompt, or one verdict or result, is tried.

    Raises:
        SessionBusy: The session has a workflow that has not ended.
    """
    _check_limits(heartbeat_timeout, max_attempts)
    message = None if prompt is None else UserMessage(prompt)
    if message is not None and not any(message.parts):
        raise UsageError("the prompt is empty; to go on with no new input, give none")
    await agent.pending(session_id)  # a bad id or an unreadable session fails here, not later
    prompt_id = None if message is None else prompts.new_id()
    job = Job(session_id, prompt_id, heartbeat_timeout, max_attempts)
    async with _discarded_on_failure(agent, prompt_id):
        if prompt_id and message:
            await prompts.enqueue(agent, prompt_id, message)
        try:
            return await client.start_workflow(
                AgentWorkflow.run, job, id=_workflow_id(session_id), task_queue=task_queue
            )
        except WorkflowAlreadyStartedError:
            raise SessionBusy(f"session {session_id!r} has a workflow in progress") from None


async def give_result(
    client: Client,
    agent: Agent[Any, Any],
    call_id: str,
    result: Result,
    *,
    session_id: str,
    task_queue: str,
    heartbeat_timeout: float = HEARTBEAT_TIMEOUT,
    max_attempts: int = MAX_ATTEMPTS,
) -> WorkflowHandle[AgentWorkflow, Outcome]:
    """Queue the result of a deferred call for the session's workflow, or else for a new one.

    `client`, `agent`, `task_queue`, `heartbeat_timeout` and `max_attempts` are as in `submit`.
    Raises `UsageError` if the call awaits no result.
    """
    _check_limits(heartbeat_timeout, max_attempts)
    if not isinstance(result, Result):
        raise UsageError(f"result is a Result(value), not {result!r:.40}")
    session = await agent.session(session_id)
    # A quick job can end before its tool has returned, and so before the call is pending.
    kinds = {call.id: "result" for call in open_calls(session.messages)}
    kinds |= {call.id: call.kind for call in session.pending}
    if kinds.get(call_id, kinds.get(call_id.partition("/")[0])) != "result":
        raise UsageError(f"call {call_id!r:.80} awaits no result in session {session_id!r}")
    result_id = prompts.new_id()
    async with _discarded_on_failure(agent, result_id):
        await prompts.enqueue_result(agent, result_id, call_id, result)
        return await client.start_workflow(
            AgentWorkflow.run,
            Job(session_id, None, heartbeat_timeout, max_attempts),
            id=_workflow_id(session_id),
            task_queue=task_queue,
            start_signal=AgentWorkflow.result_queued.__name__,
            start_signal_args=[result_id],
        )


def _check_limits(heartbeat_timeout: float, max_attempts: int) -> None:
    if not (isinstance(heartbeat_timeout, int | float) and 1 <= heartbeat_timeout <= 86400):
        raise UsageError(f"heartbeat_timeout is 1 to 86400 seconds, not {heartbeat_timeout!r}")
    if not (isinstance(max_attempts, int) and 1 <= max_attempts < 2**31):
        raise UsageError(f"max_attempts must be an integer of at least 1, not {max_attempts!r}")


@asynccontextmanager
async def _discarded_on_failure(agent: Agent[Any, Any], queued: str | None) -> AsyncIterator[None]:
    try:
        yield
    except BaseException:
        if queued is not None:
            with suppress(StoreError, SessionBusy):
                await agent.delete_session(queued)
        raise


def attach(client: Client, session_id: str) -> WorkflowHandle[AgentWorkflow, Outcome]:
    """The session's latest workflow, from any process that has a Temporal `client`."""
    return client.get_workflow_handle_for(AgentWorkflow.run, _workflow_id(session_id))
