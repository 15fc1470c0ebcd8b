"""Running a recorded run again, offline, with today's hooks and tools."""

import copy
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from attrs import field, frozen

import covo_fsm as covo
from covo_fsm._support.json import json_copy
from covo_fsm.stores import MemoryStore
from covo_fsm.tracing.capture import Capture
from covo_fsm.tracing.compare import Difference, first_difference, is_incidental
from covo_fsm.tracing.masking import Masker, Redact
from covo_fsm.tracing.playback import DirectedProvider, RecordedTools, ending
from covo_fsm.tracing.recorded_run import RecordedRun
from covo_fsm.tracing.starting_point import records_at_start


@frozen
class Replay:
    """The new run's events, with updates merged, what it raised, and its first difference."""

    events: tuple[covo.AgentEvent, ...] = field(repr=lambda events: f"<{len(events)} events>")
    error: Exception | None
    difference: Difference | None

    def assert_same(self) -> None:
        """Raise `AssertionError`, naming the first event that differs, if one does."""
        __tracebackhide__ = True
        if self.difference is not None:
            raise AssertionError(str(self.difference)) from self.error


async def replay(
    run: RecordedRun,
    agent: covo.Agent[Any, Any],
    *,
    run_tools: bool | Collection[str] = False,
    prompt: covo.Prompt | None = None,
    steer: bool = True,
    deps: Any = None,
    redact: Redact | bool = True,
) -> Replay:
    """Run an agent's hooks, extensions and tools on a recorded run's input and replies.

    Calls give their recorded results, except those of the tools in `run_tools` (`True` is all).
    The agent is opened, as by any use, and left open. Its model, store and subscribers are unused.
    """
    if not isinstance(agent, covo.Agent):
        raise covo.UsageError(f"replay takes a recorded run, then an Agent, not {agent!r:.60}")
    if isinstance(run_tools, str) or not isinstance(run_tools, bool | Collection):
        raise covo.UsageError(f"run_tools is a bool or a list of names, not {run_tools!r:.60}")
    is_governed = bool(agent.config.flow or agent.config.rules)
    mask, director = Masker(redact), _Director(run, run_tools, steer, is_governed)
    await agent.__aenter__()
    schemas = {tool.name: tool.parameters for tool in agent.tools}
    if not isinstance(run_tools, bool) and (unknown := set(run_tools) - schemas.keys()):
        raise covo.UsageError(f"run_tools names {unknown.pop()!r}, and the agent has no such tool")
    double = agent.evolve(
        model=None,
        store=MemoryStore(),
        hooks=[director, *agent.config.hooks],
        middleware=[director.stand_in, *agent.config.middleware],
        max_retries=len(run.events),  # the recording says which failures were tried again
    )
    double.forced_model = director.provider
    error = None
    async with double:
        double.subscribe(director.follow)
        try:
            await _enter(double, run, prompt or director.prompt, deps, schemas)
        except Exception as raised:
            if not director.events and not isinstance(raised, covo.Deny):
                raise  # the replay could not be set up
            error = raised
    events = _as_kept(director.events)
    return Replay(events, error, first_difference(_as_kept(run.events), events, mask))


def _as_kept(events: Sequence[covo.AgentEvent]) -> tuple[covo.AgentEvent, ...]:
    kept = json_copy(Capture(Masker(False)).take(events, {}))
    read: list[Any] = [covo.from_json(data | {"run_id": events[0].run_id}) for data in kept]
    return tuple(read)


async def _enter(
    agent: covo.Agent[Any, Any],
    run: RecordedRun,
    prompt: covo.Prompt | None,
    deps: Any,
    schemas: dict[str, Any],
) -> None:
    start = run.events[0]
    assert isinstance(start, covo.AgentStart)
    if start.entry in ("signal", "set_stage", "forget"):
        raise covo.UsageError(
            f"a run of {start.entry}() cannot be replayed: its arguments are not recorded. "
            "The runs after it can."
        )
    options: dict[str, Any] = {"deps": deps, "history": run.history or None}
    if start.session_id is not None or run.memory:  # a sub-agent's run may have only the second
        options = {"deps": deps, "session_id": start.session_id or run.run_id}
        await agent.import_session(options["session_id"], records_at_start(run, schemas))
    if start.entry == "replace_history":
        await agent.replace_history(options["session_id"], partial(_edit, run), deps=deps)
        return
    if start.entry == "resume":
        options["decisions"] = {}  # they are on record
    if start.entry == "prompt":
        prompt = prompt or "(The prompt was never stored.)"
    handle = await agent.start(prompt, **options)
    await handle.result()


async def _edit(run: RecordedRun, context: covo.RunContext[Any]) -> Sequence[covo.Message] | None:
    """What the function given to `replace_history` did: its asides, and then its outcome."""
    for event in run.events:
        if isinstance(event, covo.TurnStart):
            request = [covo.UserMessage("(The request was never stored.)")]
            with suppress(covo.ProviderError):
                await context.ask_model(request, purpose=event.turn.purpose)
        elif isinstance(event, covo.HistoryReplace):
            return event.messages
        elif isinstance(event, covo.AgentEnd) and event.status == "failed":
            raise ending(run)
    return None


class _Director(covo.BaseLifecycleHook[Any]):
    """Brings about what came from outside the agent: steering, a cancellation, the tools' work."""

    holds_updates = False

    def __init__(
        self, run: RecordedRun, run_tools: bool | Collection[str], steer: bool, is_governed: bool
    ) -> None:
        self.provider = DirectedProvider(run)
        self.events: list[covo.AgentEvent] = []
        self._run = run
        self._run_tools = run_tools
        self._tools = RecordedTools(run, as_data=is_governed)
        self._steps = self._turn = 0
        self._cancel_at = _steps_before_cancellation(run)
        inputs = _inputs_by_turn(run)
        has_prompt = getattr(run.events[0], "entry", None) == "prompt" and inputs[0]
        self.prompt = inputs[0].pop(0) if has_prompt else None
        self._steering = inputs if steer else {}

    def follow(self, event: covo.AgentEvent) -> None:
        context = covo.current_run()
        assert context is not None
        self.events.append(event)
        self.provider.follow(event)
        if event.type == "turn_start":
            self._turn += 1
        elif event.type == "agent_start":
            context.state.update(copy.deepcopy(self._run.state))
        for prompt in self._steering.pop(self._turn, ()):
            with suppress(covo.RunEnded):
                context.steer(prompt)
        self._steps += _is_step(event)
        if self._steps == self._cancel_at:
            context.stop(ending(self._run))

    async def check_response(self, context: covo.ModelContext[Any]) -> None:
        if self.provider.rejection:
            raise self.provider.rejection

    async def stand_in(self, context: covo.ToolContext[Any], call_next: covo.CallNext) -> Any:
        real = self._run_tools
        if real if isinstance(real, bool) else context.name in real:
            return await call_next(context)
        return await self._tools.play(context)


def _inputs_by_turn(run: RecordedRun) -> dict[int, list[covo.Prompt]]:
    """The new user messages that were stored after each turn; those before the first are at 0."""
    inputs: dict[int, list[covo.Prompt]] = defaultdict(list)
    turn = count = 0
    for event in run.events:
        turn += event.type == "turn_start"
        if isinstance(event, covo.HistoryAppend) and isinstance(event.message, covo.UserMessage):
            count += 1
            if count > run.undelivered:
                inputs[turn].append(event.message.content)
    return inputs


def _is_step(event: covo.AgentEvent) -> bool:
    """Whether it is an event that a recording and its replay have equally often."""
    return event.type != "message_update" and not is_incidental(event)


def _steps_before_cancellation(run: RecordedRun) -> int | None:
    """How many steps came first. A reply under way is stopped by its provider."""
    if getattr(run.events[-1], "status", None) != "cancelled":
        return None
    end = run.events[-1]
    for count, event in enumerate(filter(_is_step, run.events)):
        if event is end or getattr(event, "status", None) == "cancelled" or _was_stopped(event):
            return None if event.type == "message_end" else count
    return None


def _was_stopped(event: covo.AgentEvent) -> bool:
    return isinstance(event, covo.ToolSkipped) and event.detail == covo.call_notes.CANCELLED
