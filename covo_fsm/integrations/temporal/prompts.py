"""How a prompt or a result gets to the worker: through the store, in a session of its own."""

import json
import os
from typing import Any

from covo_fsm import Agent, File, Image, Result, UsageError, UserMessage, from_json, to_json
from covo_fsm._support.json import json_copy
from covo_fsm.sessions import StateRecord

QUEUED = "covo-fsm/queued/"


def new_id() -> str:
    """The id of a prompt or a result, which is also that of the session in which it waits."""
    return QUEUED + os.urandom(16).hex()


async def enqueue(agent: Agent[Any, Any], prompt_id: str, prompt: UserMessage) -> None:
    """Keep a prompt as a session's state. With no messages, that session cannot be resumed."""
    await agent.import_session(prompt_id, [StateRecord(json.loads(to_json(prompt)))])


async def queued(agent: Agent[Any, Any], prompt_id: str) -> UserMessage | None:
    """The prompt that waits under this id, if one does."""
    if not (state := (await agent.session(prompt_id)).state):
        return None
    prompt = from_json(state)
    assert isinstance(prompt, UserMessage)
    return prompt


async def enqueue_result(agent: Agent[Any, Any], id: str, call_id: str, result: Result) -> None:
    """Keep a call's result likewise: as JSON data, or if it has attachments, as a message."""
    state: dict[str, Any] = {"call_id": call_id, "is_error": result.is_error, "by": result.by}
    parts = result.value if isinstance(result.value, list | tuple) else [result.value]
    if ((data := json_copy(result.value)) == result.value) is True:  # an array gives an array
        state["value"] = data
    elif all(isinstance(part, str | Image | File) for part in parts):
        state["message"] = json.loads(to_json(UserMessage(parts)))
    else:
        raise UsageError("a queued result is JSON data, or a list of text, Image and File")
    await agent.import_session(id, [StateRecord(state)])


async def queued_result(agent: Agent[Any, Any], id: str) -> tuple[str, Result] | None:
    """The result that waits under this id, if one does, and the id of its call."""
    if not (state := (await agent.session(id)).state):
        return None
    message = from_json(state["message"]) if "message" in state else None
    value = message.parts if isinstance(message, UserMessage) else state["value"]
    return state["call_id"], Result(value, state["is_error"], state["by"])
