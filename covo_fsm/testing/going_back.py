"""Rewinds, forks and copies. Each must give a session just as it was before some message."""

import asyncio
import os
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

from covo_fsm.agent import Agent
from covo_fsm.machine.events import HistoryAppend, HistoryReplace
from covo_fsm.messages import Message, Usage
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.model import REFUSED
from covo_fsm.testing.runner import spin
from covo_fsm.testing.scenario import Step
from covo_fsm.testing.seen import COUNT, Seen, SessionLog


def nearest_place(messages: Sequence[Message], index: int) -> int:
    """The last index up to this one that is not between a call and its result."""
    index = max(0, len(messages) + index) if index < 0 else index
    opened = (len(getattr(each, "tool_calls", ())) - (each.role == "tool") for each in messages)
    still_open = [0, *accumulate(opened)]
    return max(place for place, count in enumerate(still_open[: index + 1]) if not count)


async def branch(agent: Agent[Any, Any], session: SessionLog, step: Step) -> None:
    """Move a conversation to a new session, by `fork` or `create_session`, and delete the old."""
    old, new_id = await agent.session(session.id), f"kit-{os.urandom(6).hex()}"
    if not old.messages:
        return
    place = nearest_place(old.messages, step.before)
    make = partial(agent.fork, session.id, new_id, before=place)
    if step.action == "copy":  # it cannot know what the model refuses, and takes runs to find out
        refused = (n for n, each in enumerate(old.messages) if REFUSED in each.text)
        place = min(place, next(refused, place))
        make = partial(agent.create_session, new_id, messages=old.messages[:place], state=old.state)
        session.counts, session.owed = {place: old.state.get(COUNT)}, {}
    elif place == len(old.messages):
        session.counts[place] = old.state.get(COUNT)
    making = asyncio.create_task(make())
    for fault in (fault for fault in step.faults if fault.kind == "cancel"):
        await spin(fault.at)
        making.cancel()
    await asyncio.wait([making])
    if not making.cancelled():
        making.result()
    elif not await agent.store.read(new_id):  # it is made whole, or not at all
        await make()
    if await agent.session(session.id) != old:
        raise Violation(f"a {step.action} has changed the session that it was made from")
    await agent.delete_session(session.id)
    new = await agent.session(new_id)
    session.id, session.approved = new_id, {}
    _require_as_it_was(step.action, session, old.messages[:place], new.messages, new.state)
    if new.pending or new.usage != Usage():
        raise Violation(f"a {step.action} has pending calls, or has spent something")


def _require_as_it_was(
    what: str,
    session: SessionLog,
    due: Sequence[Message],
    messages: Sequence[Message],
    state: dict[str, Any],
) -> None:
    session.may_lack_steering = True
    session.stored_count = count = state.get(COUNT)
    if list(messages) != list(due):
        raise Violation(f"a {what} does not have the history before index {len(due)}")
    if count != session.counts.get(len(due), count):
        raise Violation(f"a {what} does not have the state before index {len(due)}")


def rewinds_exactly(seen: Seen) -> None:
    """A rewind takes back all from its index on, and nothing else. It also keeps `counts`."""
    session, replaced = seen.session, seen.of_type(HistoryReplace)
    if seen.action == "rewind" and (seen.result or (replaced and seen.is_alone)):
        place = nearest_place(seen.before, seen.step.before)
        if place == len(seen.before):
            session.counts[place] = seen.view_before.state.get(COUNT)
        _require_as_it_was("rewind", session, seen.before[:place], seen.stored, seen.state)
        cut = {call.id for each in seen.before[place:] for call in getattr(each, "tool_calls", ())}
        kept = [call for call in seen.pending_before if call.id.partition("/")[0] not in cut]
        if list(seen.pending) != kept:
            raise Violation("a pending call did not go with its message in a rewind, or went alone")
    elif replaced:
        session.counts = {}
    else:
        places = (n for n, event in enumerate(seen.events) if isinstance(event, HistoryAppend))
        session.counts |= enumerate(map(seen.counts.get, places), len(seen.before))
