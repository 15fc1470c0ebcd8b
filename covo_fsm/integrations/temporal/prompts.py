"""A prompt's way from the client to the worker: through the store, in a session of its own."""

import json
import os
from typing import Any

from covo_fsm import Agent, UserMessage, from_json, to_json
from covo_fsm.sessions import StateRecord

QUEUED = "covo-fsm/queued/"


def new_id() -> str:
    """The id of a prompt, which is also that of the session in which it waits."""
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
