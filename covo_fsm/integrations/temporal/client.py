"""Starting a background run, and finding it again."""

import hashlib
from contextlib import suppress
from typing import Any

from temporalio.client import Client, WorkflowHandle
from temporalio.exceptions import WorkflowAlreadyStartedError

from covo_fsm import Agent, Prompt, SessionBusy, StoreError, UsageError, UserMessage
from covo_fsm.integrations.temporal import prompts
from covo_fsm.integrations.temporal.workflow import AgentWorkflow, Job, Outcome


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
    heartbeat_timeout: float = 20.0,
    max_attempts: int = 10,
) -> WorkflowHandle[AgentWorkflow, Outcome]:
    """Queue a run; with no prompt, a `resume`. Of `agent`, only the store is used.

    Raises `SessionBusy` while the session has a workflow that has not ended.
    """
    if not (isinstance(heartbeat_timeout, int | float) and 1 <= heartbeat_timeout <= 86400):
        raise UsageError(f"heartbeat_timeout is 1 to 86400 seconds, not {heartbeat_timeout!r}")
    if not (isinstance(max_attempts, int) and 1 <= max_attempts < 2**31):
        raise UsageError(f"max_attempts must be an integer of at least 1, not {max_attempts!r}")
    message = None if prompt is None else UserMessage(prompt)
    if message is not None and not any(message.parts):
        raise UsageError("the prompt is empty; to go on with no new input, give none")
    await agent.pending(session_id)  # a bad id or an unreadable session fails here, not later
    prompt_id = None
    try:
        if message is not None:
            await prompts.enqueue(agent, prompt_id := prompts.new_id(), message)
        job = Job(session_id, prompt_id, heartbeat_timeout, max_attempts)
        return await client.start_workflow(
            AgentWorkflow.run, job, id=_workflow_id(session_id), task_queue=task_queue
        )
    except BaseException as error:
        if prompt_id is not None:
            with suppress(StoreError, SessionBusy):
                await agent.delete_session(prompt_id)
        if isinstance(error, WorkflowAlreadyStartedError):
            raise SessionBusy(f"session {session_id!r} has a workflow in progress") from None
        raise


def attach(client: Client, session_id: str) -> WorkflowHandle[AgentWorkflow, Outcome]:
    """The session's latest workflow, from any process."""
    return client.get_workflow_handle_for(AgentWorkflow.run, _workflow_id(session_id))
