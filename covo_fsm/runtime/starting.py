"""From a caller's arguments to a session that is held, and input that has been checked."""

import asyncio
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any

from covo_fsm.errors import PromptOutdated, SessionBusy, UsageError
from covo_fsm.flows import Flow
from covo_fsm.machine.events import Entry
from covo_fsm.messages import Message, Prompt, UserMessage
from covo_fsm.result import Decision
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.decisions import decided_calls
from covo_fsm.runtime.governor import has_rules_below
from covo_fsm.runtime.run import Errand, RunInput
from covo_fsm.sessions.loading import open_session
from covo_fsm.sessions.session import Session, check_session_id

LONGEST_POLL = 0.25


async def take_session(
    config: Config,
    session_id: str | None,
    history: Sequence[Message] | None,
    patience: float = 0,
) -> Session:
    """Hold a stored session, or make one of a history that the caller keeps.

    A session that is busy is tried again for `patience` seconds.
    """
    if history is not None and (config.flow or config.rules or has_rules_below(config)):
        raise UsageError("a history carries no stage, nor what rules remember: use session_id=")
    if session_id is None:
        return Session(history or ())
    if history is not None:
        raise UsageError("history= is for conversations that you keep; drop it or session_id=")
    deadline, wait = monotonic() + patience, 0.005
    while True:
        try:
            return await open_session(config.store, session_id)
        except SessionBusy:
            if (left := deadline - monotonic()) <= 0:
                raise
        await asyncio.sleep(min(wait := min(2 * wait, LONGEST_POLL), left))


async def checked_input(
    config: Config,
    session: Session,
    prompt: Prompt | None,
    *,
    prompt_id: str | None = None,
    decisions: Mapping[str, Decision] | None = None,
    deps: Any = None,
    errand: Errand | None = None,
) -> RunInput:
    """What the run is to do. Raises if it could not, before anything has changed."""
    if prompt is not None and decisions is not None:
        raise UsageError("give a prompt or decisions, not both")
    if config.flow and not (errand and errand.entry == "set_stage"):
        _require_stage(config.flow, session)
    if errand is not None:
        await errand.check(config, session)
        return RunInput(errand.entry, deps, getattr(errand, "prompt", None), errand=errand)
    stages = config.flow.stages.values() if config.flow and not config.models else ()
    if not config.models and not (stages and all(stage.models for stage in stages)):
        raise UsageError('this agent has no model: pass one, such as "openai:gpt-6-luna"')
    config.require_search()
    is_repeated = prompt_id is not None and _is_repeated(session, prompt, prompt_id)
    if prompt is not None and not is_repeated:
        message = UserMessage(prompt)
        if not any(message.parts):
            raise UsageError("the prompt is empty; to go on with no new input, use continue_run")
        config.in_stage(session.stage).require_sendable(message)
        return RunInput("prompt", deps, message, prompt_id or "")
    session.require_messages()
    entry: Entry = "continue" if decisions is None and not is_repeated else "resume"
    decided, results = await decided_calls(session, decisions or {}, config, deps)
    return RunInput(entry, deps, decided=decided, results=results)


def _require_stage(flow: Flow, session: Session) -> None:
    if session.stage is not None and session.stage not in flow.stages:
        raise UsageError(
            f"session {session.id!r} is in the stage {session.stage!r}, which the flow no longer "
            f"has: move it with set_stage. {flow.graph.listed}"
        )


def _is_repeated(session: Session, prompt: Prompt | None, prompt_id: str) -> bool:
    """Whether this very prompt is the session's latest."""
    check_session_id(prompt_id, "a prompt_id")
    if prompt is None or session.id is None:
        raise UsageError("prompt_id needs a prompt, and a session_id")
    if prompt_id not in session.prompt_ids:
        return False
    if prompt_id != session.prompt_ids[-1]:  # the session's answer is to another question
        raise PromptOutdated(
            f"prompt {prompt_id!r} was taken before, and later ones followed it, or it was removed"
        )
    return True
