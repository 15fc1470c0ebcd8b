"""The `tool` state: the calls of one reply, taken in order.

They go in waves. Neighbours that may overlap form one wave, and any other call is a wave of its
own. A wave begins when the one before it has ended. If that has left a call waiting for a
decision, the later waves are held, and a later run takes them up.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from attrs import evolve

from covo_fsm.errors import InvalidArguments
from covo_fsm.hooks.chain import status_of_call
from covo_fsm.hooks.contexts import BatchContext
from covo_fsm.machine.events import BATCH_CLOSES, BATCH_OPENS
from covo_fsm.machine.table import TOOL_BATCH
from covo_fsm.messages import ToolCall, ToolResult
from covo_fsm.model import ToolSpec
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.scope import Scope
from covo_fsm.runtime.tool_call import Call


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
    if TOOL_BATCH in config.chain.phases:
        shown = tuple(_as_read(call, config) for call in shown)
    context = BatchContext(run, shown, decisions, lambda: _results(calls))
    scope = Scope(run, context, lambda status, error: BATCH_CLOSES)
    try:
        await run.ready()
        await scope.open(BATCH_OPENS, status_of_call)
    except BaseException as refusal:
        for call in calls.values():
            await call.refuse(refusal)
        return
    async with scope:
        undecided: list[Call] = []
        for number, ids in enumerate(_waves(shown, config)):
            wave = [calls[id] for id in ids]
            if undecided:
                askers = [call.asked_by for call in undecided]
                for call in wave:
                    await call.hold(askers)
            else:
                await _settle(run, wave, config.max_parallel_tools, let_reader_in=number > 0)
            undecided += [call for call in wave if call.is_open]
        if undecided:
            context._ended("paused", None)


def calls_that_wait(
    calls: Sequence[ToolCall], config: Config, offered: tuple[ToolSpec, ...]
) -> list[str]:
    """The calls of a new reply that go on record as waiting, and need a write of their own.

    The rest count as started from the moment that the reply is stored, which saves that write. They
    are those that nothing can delay, and those that no later run may take for runnable.
    """
    all_guarded = config.tool_hooks or TOOL_BATCH in config.chain.phases
    first = () if all_guarded else set(_waves(calls, config)[0][: config.max_parallel_tools])
    return [
        call.id
        for call in calls
        if config.tools.was_offered(call.name, offered)
        and (call.id not in first or config.tools[call.name].is_guarded)
    ]


def _waves(calls: Sequence[ToolCall], config: Config) -> list[list[str]]:
    waves: list[list[str]] = []
    last_may_overlap = False
    for call in calls:
        tool = config.tools.get(call.name)
        may_overlap = config.max_parallel_tools > 1 and (tool is None or tool.parallel)
        if may_overlap and last_may_overlap:
            waves[-1].append(call.id)
        else:
            waves.append([call.id])
        last_may_overlap = may_overlap
    return waves


def _as_read(call: ToolCall, config: Config) -> ToolCall:
    """A guard that saw the model's own spelling could be passed by another."""
    if (tool := config.tools.get(call.name)) and not call.malformed:
        with suppress(InvalidArguments):
            return evolve(call, arguments=tool.defaults | tool.parse(call.arguments)[0])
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
