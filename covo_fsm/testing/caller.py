"""The application's side of a step: it prompts or decides, and reads the stream or waits."""

from collections.abc import Mapping
from typing import Any

from covo_fsm.hooks.contexts import RunContext
from covo_fsm.messages import Message, Prompt, UserMessage
from covo_fsm.result import Approve, Decision, PendingCall, Reject, Result, RunResult
from covo_fsm.testing.faults import Playing
from covo_fsm.testing.going_back import nearest_place
from covo_fsm.testing.model import HUGE, KIT_TOOLS, REFUSED
from covo_fsm.testing.samples import PROMPTS
from covo_fsm.testing.scenario import words_of
from covo_fsm.testing.seen import Seen
from covo_fsm.testing.stand_ins import NOT_RUN

EDITED_COPIES = 7


async def call_agent(playing: Playing, options: Mapping[str, Any]) -> RunResult[Any] | None:
    """Make the step's run. Returns its result, or `None` if the consumer has left."""
    seen = playing.seen
    agent, session_id, action = seen.agent, seen.session.id, seen.action
    if action == "compact":
        return await agent.replace_history(session_id, _last_step, **options)
    if action == "rewind":
        place = nearest_place(seen.before, seen.step.before)
        return await agent.rewind(session_id, before=place, **options)
    prompt = _prompt(seen) if action == "prompt" else None
    if action not in ("prompt", "continue"):
        seen.decisions = _decisions(seen)
    if not seen.step.stream:
        if prompt:
            return await agent.run(prompt, session_id=session_id, **options)
        if seen.decisions is None:
            return await agent.continue_run(session_id, **options)
        return await agent.resume(session_id, seen.decisions, **options)
    stream = agent.stream(prompt, session_id=session_id, decisions=seen.decisions, **options)
    async with stream as run:
        if seen.step.stream == "partial":
            async for value in run.partial_output():
                seen.partial_outputs.append(value)
        async for event in run:
            seen.read.append(event)
            if playing.leave_after is not None and len(seen.read) > playing.leave_after:
                seen.has_left = True
                playing.note_stop()
                return None
        return await run.result()


def _prompt(seen: Seen) -> Prompt:
    if prompt := seen.step.prompt:
        return PROMPTS.get(prompt, prompt)
    words = [word for reply in seen.step.replies for word in words_of(reply)]
    spoilers = [text for word, text in (("refused", REFUSED), ("oversize", HUGE)) if word in words]
    return " ".join([f"Hello {len(seen.before)}, {seen.session.marker}", *spoilers])


def _decisions(seen: Seen) -> dict[str, Decision]:
    action, session = seen.action, seen.session

    def decide(call: PendingCall) -> Decision:
        if action.startswith("reject"):
            return Reject("no", by="kit")
        if call.kind == "result":
            value = f"{NOT_RUN} Result {len(session.given)} of {call.id}, {session.marker}"
            return Result(value, by="kit")
        if action == "edit" and call.name in KIT_TOOLS and "note" in call.arguments:
            return Approve(call.arguments | {"copies": EDITED_COPIES}, by="kit")
        return Approve(by="kit")

    count = {"resume": 0, "approve_first": 1, "reject_first": 1}.get(action)
    return {call.id: decide(call) for call in seen.pending_before[:count]}


def _last_step(context: RunContext[Any]) -> list[Message]:
    messages = context.messages
    start = max(index for index, message in enumerate(messages) if message.role != "tool")
    return [UserMessage("A summary."), *messages[start:]]
