"""From a caller's arguments to a session that is held, and input that has been checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from covo_fsm.errors import SessionNotFound, UsageError
from covo_fsm.machine.events import Entry
from covo_fsm.messages import Message, Prompt, UserMessage
from covo_fsm.result import Decision
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.decisions import decided_calls
from covo_fsm.runtime.run import RunInput
from covo_fsm.sessions.session import Session, check_session_id
from covo_fsm.sessions.store import Store


async def take_session(
    store: Store, session_id: str | None, history: Sequence[Message] | None
) -> Session:
    """Hold a stored session, or make one of a history that the caller keeps."""
    if session_id is None:
        return Session(history or ())
    if history is not None:
        raise UsageError("history= is for conversations that you keep; drop it or session_id=")
    return await Session.open(store, session_id)


async def checked_input(
    config: Config,
    session: Session,
    prompt: Prompt | None,
    *,
    prompt_id: str | None = None,
    decisions: Mapping[str, Decision] | None = None,
    deps: Any = None,
    edit: Callable[..., Any] | None = None,
) -> RunInput:
    """What the run is to do. Raises if it could not, before anything has changed."""
    if prompt is not None and decisions is not None:
        raise UsageError("give a prompt or decisions, not both")
    if not config.models and edit is None:
        raise UsageError('this agent has no model: pass one, such as "openai:gpt-6-luna"')
    is_repeated = prompt_id is not None and _is_repeated(session, prompt, prompt_id)
    if prompt is not None and not is_repeated:
        message = UserMessage(prompt)
        if not any(message.parts):
            raise UsageError("the prompt is empty; to go on with no new input, use continue_run")
        config.require_sendable(message)
        return RunInput("prompt", deps, message, prompt_id or "")
    if not session.history.messages:
        if session.id is None:
            raise UsageError("give a prompt, or a session_id or history to go on from")
        raise SessionNotFound(f"session {session.id!r} has no messages to go on from")
    if edit is not None:
        return RunInput("replace_history", deps, edit=edit)
    entry: Entry = "continue" if decisions is None and not is_repeated else "resume"
    decided = await decided_calls(session, decisions or {}, config.tools, deps)
    return RunInput(entry, deps, decided=decided)


def _is_repeated(session: Session, prompt: Prompt | None, prompt_id: str) -> bool:
    """Whether this very prompt is the session's latest."""
    check_session_id(prompt_id, "a prompt_id")
    if prompt is None or session.id is None:
        raise UsageError("prompt_id needs a prompt, and a session_id")
    if prompt_id not in session.prompt_ids:
        return False
    if prompt_id != session.prompt_ids[-1]:  # the session's answer is to another question
        raise UsageError(f"prompt {prompt_id!r} was taken before, and later ones followed it")
    return True
