"""The `tool` state: the calls of one reply, taken in order.

They go in waves. Neighbours that may overlap form one wave, and any other call is a wave of its
own. Calls that can affect each other through a flow or a rule never share one. A wave begins when
the one before it has ended. If that has left a call waiting for a decision, the later waves are
held, and a later run takes them up.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from attrs import evolve

from covo_fsm._support.json import is_large
from covo_fsm._support.threads import off_loop_if
from covo_fsm.errors import InvalidArguments
from covo_fsm.hooks.chain import status_of_call
from covo_fsm.hooks.contexts import BatchContext
from covo_fsm.machine.events import BATCH_CLOSES, BATCH_OPENS
from covo_fsm.machine.table import TOOL_BATCH
from covo_fsm.messages import ToolCall, ToolResult
from covo_fsm.model import ToolSpec
from covo_fsm.rules.footprint import Footprint
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.governor import Governor
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.scope import Scope
from covo_fsm.runtime.tool_call import Call
from covo_fsm.tools.argument_forms import normal_form

Footprints = dict[str, Footprint]  # by call id; empty if no two calls can affect each other


async def run_batch(
    run: Run,
    recorder: Recorder,
    config: Config,
    tool_calls: Sequence[ToolCall],
    offered: tuple[ToolSpec, ...] | None,
) -> None:
    """Settle the calls of the reply just made, or with no `offered`, those of an earlier run."""
    calls = {call.id: Call(run, recorder, config, call, offered) for call in tool_calls}
    shown = tuple([each.call for each in calls.values()])
    decisions = run.session.decisions if offered is None else {}
    footprints: Footprints = {}
    if TOOL_BATCH in config.chain.phases or (run.governor and len(shown) > 1):
        read = partial(_as_read, shown, config, run.governor)
        try:
            shown, footprints = await off_loop_if(is_large([c.arguments for c in shown]), read)
        except asyncio.CancelledError as error:  # from outside; each call must yet be skipped
            run.stop.request(error)
    context = BatchContext(run, shown, decisions, lambda: _results(calls))
    scope = Scope(run, context, lambda status, error: BATCH_CLOSES)
    try:
        await run.ready()
        await scope.open(BATCH_OPENS, status_of_call)
    except BaseException as refusal:
        earlier = _OpenCalls(footprints)
        for call in calls.values():
            await call.refuse(refusal, earlier.affect(call))
            earlier.add(call)
        return
    async with scope:
        undecided = _OpenCalls(footprints)
        for number, ids in enumerate(_waves(shown, config, footprints)):
            wave = [calls[id] for id in ids]
            if undecided.askers:
                for call in wave:
                    await call.hold(undecided.askers, undecided.affect(call))
            else:
                await _settle(run, wave, config.max_parallel_tools, let_reader_in=number > 0)
            for call in wave:
                undecided.add(call)
        if undecided.askers:
            context._ended("paused", None)


class _OpenCalls:
    """The calls of a batch that have been left open so far."""

    def __init__(self, footprints: Footprints) -> None:
        self.askers: list[object] = []  # for each, the guards that asked for its approval
        self._footprints = footprints
        self._together = Footprint() if footprints else None

    def add(self, call: Call) -> None:
        if call.is_open:
            self.askers.append(call.asked_by)
            if self._together:
                self._together.absorb(self._footprints[call.call.id])

    def affect(self, call: Call) -> bool:
        together = self._together
        return together is not None and together.clashes_with(self._footprints[call.call.id])


def calls_that_wait(
    calls: Sequence[ToolCall],
    config: Config,
    offered: tuple[ToolSpec, ...],
    governor: Governor | None,
) -> list[str]:
    """The calls of a new reply that go on record as waiting, and need a write of their own.

    The rest count as started from the moment that the reply is stored, which saves that write. They
    are those that nothing can delay, and those that no later run may take for runnable.
    """
    all_guarded = config.tool_hooks or TOOL_BATCH in config.chain.phases
    if governor and (len(calls) > 1 or governor.concerns(calls[0].name)):
        all_guarded = True
    first = () if all_guarded else set(_waves(calls, config, {})[0][: config.max_parallel_tools])
    return [
        call.id
        for call in calls
        if (config.is_locked(call.name) or config.on_offer.was_offered(call.name, offered))
        and (call.id not in first or config.tools[call.name].is_guarded)
    ]


def _waves(calls: Sequence[ToolCall], config: Config, footprints: Footprints) -> list[list[str]]:
    if len(calls) == 1:
        return [[calls[0].id]]
    waves: list[list[str]] = []
    last_may_overlap, together = False, None
    for call in calls:
        tool, footprint = config.tools.get(call.name), footprints.get(call.id)
        may_overlap = config.max_parallel_tools > 1 and (tool is None or tool.parallel)
        clashes = together and footprint and together.clashes_with(footprint)
        if may_overlap and last_may_overlap and not clashes:
            waves[-1].append(call.id)
        else:
            waves.append([call.id])
            together = footprint and Footprint()
        if together and footprint:
            together.absorb(footprint)
        last_may_overlap = may_overlap
    return waves


def _as_read(
    calls: tuple[ToolCall, ...], config: Config, governor: Governor | None
) -> tuple[tuple[ToolCall, ...], Footprints]:
    """The calls as the batch's guards are to see them, and how they bear on each other."""
    footprints = {c.id: governor.footprint(c) for c in calls} if governor and calls[1:] else {}
    if TOOL_BATCH in config.chain.phases:
        calls = tuple(_with_arguments_read(call, config) for call in calls)
    return calls, footprints


def _with_arguments_read(call: ToolCall, config: Config) -> ToolCall:
    """A guard that saw the model's own spelling could be passed by another."""
    if (tool := config.tools.get(call.name)) and not call.malformed:
        with suppress(InvalidArguments):
            return evolve(call, arguments=normal_form(tool, *tool.parse_whole(call.arguments)))
    return call


def _results(calls: dict[str, Call]) -> tuple[ToolResult, ...]:
    return tuple(call.stored_result for call in calls.values() if call.stored_result)


async def _settle(run: Run, wave: list[Call], limit: int, let_reader_in: bool) -> None:
    if len(wave) > 1:
        await _side_by_side(run, wave, limit, let_reader_in)
    # A lone call; or one whose task was cancelled from outside before it began.
    for call in wave:
        if not call.has_begun:
            await call.settle(let_reader_in)


async def _side_by_side(run: Run, calls: list[Call], limit: int, let_reader_in: bool) -> None:
    queued = iter(calls[limit:])
    running: set[asyncio.Task[None]] = set()
    all_done = asyncio.Event()

    def start(call: Call, let_reader_in: bool) -> None:
        task = run.loop.create_task(call.settle(let_reader_in))
        running.add(task)
        task.add_done_callback(ended)

    def ended(task: "asyncio.Task[None]") -> None:
        running.remove(task)
        if error := asyncio.CancelledError() if task.cancelled() else task.exception():
            run.stop.request(error)
        if call := next(queued, None):
            start(call, let_reader_in=True)
        elif not running:
            all_done.set()

    for call in calls[:limit]:
        start(call, let_reader_in)
    while running:
        try:
            await all_done.wait()
        except asyncio.CancelledError as error:
            run.stop.request(error)
