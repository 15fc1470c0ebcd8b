"""The kit's tools: one for each word of a reply that makes a call."""

import asyncio
from collections.abc import Iterator
from copy import deepcopy
from functools import cache
from typing import Any, TypeVar

from covo_fsm.errors import Deferred, ToolError
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.testing.faults import PLAYING, Injected, Playing
from covo_fsm.testing.laws import Law
from covo_fsm.testing.model import BAD_IMAGE, HUGE, SAME
from covo_fsm.testing.samples import RESULTS
from covo_fsm.testing.seen import COUNT, SECRET
from covo_fsm.tools.definition import Tool, tool

T = TypeVar("T")


@cache
def kit_tools(upgraded: bool) -> list[Tool]:
    """The tools. Once `upgraded`, they have another default, and none needs approval."""
    default = 3 if upgraded else 1

    async def work(context: ToolContext[Any], note: str, copies: int = default) -> Any:
        """A tool of the conformance kit."""
        playing = _begin(context, note, copies)
        if context.name == "kit_failing":  # at once, so that calls end in another order
            raise Injected(SECRET)
        if context.name == "kit_complains":
            raise ToolError(note)
        await asyncio.sleep(0)
        context.update(note)
        await asyncio.sleep(0)
        if playing:
            playing.reach("tool", about=context)
            await playing.linger()
            if playing.seen.is_alone and context.name == "kit_once":
                context.state[COUNT] = playing.seen.session.ran.total()
        if context.name == "kit_later":
            raise Deferred(note)
        usual = f"{context.name} for {context.session_id}" if note == SAME else note
        unusual = {"kit_huge": f"{note} {HUGE}end", "kit_image": [note, BAD_IMAGE]}
        return _end(playing, context, unusual.get(context.name, usual))

    def on_thread(context: ToolContext[Any], note: str, copies: int = default) -> Iterator[str]:
        """A tool of the conformance kit."""
        playing = _begin(context, note, copies)
        context.update(note)
        return iter(_end(playing, context, [f"first {note}", f"last {note}"]))

    return [
        *(tool(work, name=f"kit_{word}", idempotent=True) for word in ("tool", "failing")),
        *(tool(work, name=f"kit_{word}") for word in ("once", "complains", "huge", "image")),
        tool(work, name="kit_approval", needs_approval=not upgraded),
        tool(work, name="kit_later"),
        tool(work, name="kit_ends", ends_run=True),
        tool(on_thread, name="kit_sync"),
        tool(kit_returns, idempotent=True),
        tool(kit_any),
    ]


async def kit_returns(sample: str) -> Any:
    """A tool of the conformance kit."""
    return deepcopy(RESULTS.get(sample))


async def kit_any(
    query: str = "",
    path: str | None = None,
    amount: float = 0.5,
    limit: int = 1,
    urgent: bool = False,
    rows: list[dict[str, list[int]]] | None = None,
) -> str:
    """A tool of the conformance kit."""
    return "Done."


def _begin(context: ToolContext[Any], note: str, copies: int) -> Playing | None:
    """Note that a call runs. Returns its step, unless that is over, as it may be for a thread."""
    if (playing := PLAYING.get(context.session_id)) is None:
        return None
    seen, name = playing.seen, context.name
    session = seen.session
    session.ran[note] += 1
    if note in session.unrunnable:
        how = f"{name} ran, though its call was invalid or its reply was broken"
        seen.found.append(Law.NO_FALSE_SUCCESS.broken(how))
    if note in session.notes and session.ran[note] > 1 and not context.idempotent:
        seen.found.append(Law.AT_MOST_ONCE.broken(f"a call of {name} ran twice"))
    if not seen.events or seen.events[0].run_id != context.run_id:
        return None
    # Unless middleware has changed the arguments, those that the function got are judged too.
    if all(given == context.arguments for id, _, given in seen.arrivals if id == context.call_id):
        seen.arrivals.append((context.call_id, name, {"note": note, "copies": copies}))
    return playing


def _end(playing: Playing | None, context: ToolContext[Any], value: T) -> T:
    if playing:
        playing.seen.returned.setdefault(context.call_id, value)
    return value
