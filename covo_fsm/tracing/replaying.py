"""Running recorded runs again, offline, with today's prompts, hooks and tools."""

import asyncio
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from types import SimpleNamespace
from typing import Any, NamedTuple

from attrs import evolve, field, frozen

import covo_fsm as covo
from covo_fsm._support.credentials import MASK
from covo_fsm.sessions import InboxRecord
from covo_fsm.stores import MemoryStore
from covo_fsm.tracing.capture import merged
from covo_fsm.tracing.compare import Difference, first_difference, is_step
from covo_fsm.tracing.masking import Masker, Redact
from covo_fsm.tracing.notes import Request
from covo_fsm.tracing.playback import PATIENCE, ReplayProvider, ending, play_call
from covo_fsm.tracing.recorded_run import RecordedRun
from covo_fsm.tracing.starting_point import begin

ENDS = ("tool_execution_end", "tool_skipped")  # of a call


@frozen
class Replay:
    """The new events, with updates merged; the last run's `error`; and the first difference."""

    events: tuple[covo.AgentEvent, ...] = field(repr=lambda events: f"<{len(events)} events>")
    error: Exception | None
    difference: Difference | None

    def assert_same(self) -> None:
        """Raise `AssertionError`, naming the first event that differs, if one does."""
        __tracebackhide__ = True
        if self.difference is not None:
            raise AssertionError(str(self.difference)) from self.error


class _Options(NamedTuple):
    run_tools: bool | Collection[str]
    requests: bool
    steer: bool
    mask: Masker


async def replay(
    run: RecordedRun | Sequence[RecordedRun],
    agent: covo.Agent[Any, Any],
    *,
    run_tools: bool | Collection[str] = False,
    compare_requests: bool = True,
    prompt: covo.Prompt | None = None,
    steer: bool = True,
    deps: Any = None,
    redact: Redact | bool = True,
) -> Replay:
    """Run an agent on recorded input and replies, as far as the first run that differs.

    The agent is opened, as by any use, and left open. Its model, store and subscribers are unused.

    Args:
        run: One run, or those of a session.
        run_tools: The tools that run, or `True` for all. The others do what is on record.
        compare_requests: Whether a change in what the model is sent is a difference.
        prompt: In place of the recorded one, which is as the hooks left it.
        steer: Whether to send the recorded steering again.
        redact: The tracer's, if that was your own.
    """
    if not isinstance(agent, covo.Agent):
        raise covo.UsageError(f"replay takes a recorded run, then an Agent, not {agent!r:.60}")
    if isinstance(run_tools, str) or not isinstance(run_tools, bool | Collection):
        raise covo.UsageError(f"run_tools is a bool or a list of names, not {run_tools!r:.60}")
    for name in () if isinstance(run_tools, bool) else run_tools:
        if name not in [tool.name for tool in await agent.reachable_tools()]:
            raise covo.UsageError(f"run_tools names {name!r}, and the agent has no such tool")
    options = _Options(run_tools, compare_requests, steer, Masker(redact))
    events: list[covo.AgentEvent] = []
    last = Replay((), None, None)
    for each in _of_agents(run if isinstance(run, list | tuple) and run else [run]):
        last = await _Director(each, agent, options, prompt).replay(deps)
        events += last.events
        if last.difference:
            break
    return Replay(tuple(events), last.error, last.difference)


def _of_agents(runs: Sequence[Any]) -> Iterator[RecordedRun]:
    """A tracing session stands for the runs in it."""
    for run in runs:
        is_bare = isinstance(run, RecordedRun) and run.noted(run.start).calls is None
        is_session = is_bare and all(event.type == "custom" for event in run.events[1:-1])
        yield from _of_agents(run.children) if is_session else [run]


class _PricedProvider(ReplayProvider):
    """It has the price of the model that it stands for, so that a budget runs out as it did."""

    def __init__(self, run: RecordedRun, agent: covo.Agent[Any, Any]) -> None:
        super().__init__(run, withheld=True)
        config = agent.config
        stages = [config.in_stage(name) for name in config.flow.graph.stages] if config.flow else []
        models = [model for each in (config, *stages) for model in each.models]
        self._usual = agent.model
        self._latest_name = getattr(agent.model, "name", self._latest_name)
        self._by_name: dict[str, Any] = {s.model: s for s in run.noted(run.events[-1]).spent}
        self._by_name |= {getattr(m, "name", type(m).__name__): m for m in reversed(models)}

    def __getattr__(self, name: str) -> Any:
        if name not in ("price", "vendor", "host"):
            raise AttributeError(name)
        return getattr(self._by_name.get(self.name, self._usual), name)


class _Director:
    """One run. It brings about what came from outside: input, a cancellation, the tools' work."""

    holds_updates = False

    def __init__(
        self, run: RecordedRun, agent: covo.Agent[Any, Any], options: _Options, prompt: Any = None
    ) -> None:
        self._provider = _PricedProvider(run, agent)
        self._run, self._agent, self._options = run, agent, options
        self._events: list[covo.AgentEvent] = []
        self._requests: dict[int | None, Request] = {}
        self._below: Difference | None = None  # in a sub-agent
        self._steps = self._ends = 0
        self._cancel_at = _steps_before_cancellation(run)
        # For each time that a call id ran: how many calls ended before it, and its events.
        self._calls: dict[str | None, deque[list[Any]]] = defaultdict(deque)
        self._inputs: dict[int, list[covo.UserMessage]] = defaultdict(list)  # by the turn before
        turn = ends = 0
        for event in run.events:
            times = self._calls.get(getattr(event, "call_id", run.noted(event).call_id))
            if isinstance(event, covo.TurnStart) and not event.turn.purpose:
                turn = event.turn.number
            elif isinstance(event, covo.HistoryAppend) and event.message.role == "user":
                self._inputs[turn].append(event.message)
            elif isinstance(event, covo.ToolExecutionStart):
                self._calls[event.call_id].append([0])
            elif times and event.type != "tool_skipped":
                times[-1][0] = ends
                times[-1].append(event)
            ends += event.type in ENDS
        self._fatal_turn = turn if getattr(run.events[-1], "error", None) else None
        first, waiting = self._inputs[0], len(run.noted(run.start).inbox)
        stored = first.pop(waiting) if run.start.entry == "prompt" and first[waiting:] else None
        self._prompt = prompt or (stored.content if stored else "(It was never stored.)")
        is_rewritten = prompt is None and any(notes.rewritten for notes in run.notes.values())
        self._rewritten, self._before_prompt = stored if is_rewritten else None, waiting

    async def replay(self, deps: Any, caller: covo.ToolContext[Any] | None = None) -> Replay:
        agent, store, error = await self._agent.__aenter__(), MemoryStore(), None
        store.is_scratch = caller is not None  # type: ignore[attr-defined]
        self._caller = caller
        restorer = SimpleNamespace(before_message_persist=self._restore_prompt)
        last = SimpleNamespace(name=__name__, lifecycle_hook=lambda: restorer)
        double = agent.evolve(
            model=None,
            store=store,
            hooks=[self, *agent.config.hooks],
            extensions=[*agent.extensions, last],
            middleware=[self._stand_in, *agent.config.middleware],
            max_retries=len(self._run.events),  # the recording says which failures were tried again
        )
        double.forced_model = self._provider
        async with double:
            double.subscribe(self._follow)
            try:
                await begin(double, self._run, self._prompt, deps=deps)
            except Exception as raised:
                if not self._events and not isinstance(raised, covo.Deny):
                    raise  # the replay could not be set up
                error = raised
        new = RecordedRun(tuple(merged(self._events, {})), requests=self._requests)
        difference = self._below or first_difference(self._run, new, self._options.mask)
        if difference and MASK in repr((self._run.events, self._run.history, self._run.state)):
            difference = evolve(difference, has_masks=True)
        return Replay(new.events, error, difference)

    def _follow(self, event: covo.AgentEvent) -> None:
        context: Any = covo.current_run()
        self._events.append(event)
        if isinstance(event, covo.AgentStart):
            context.state.update(deepcopy(self._run.state))
            self._steer(context)
        elif isinstance(event, covo.TurnStart) and context.turn == self._fatal_turn:
            self._steer(context)  # at its end, no more is taken
        elif isinstance(event, covo.MessageStart) and self._options.requests:
            self._requests[event.seq] = Request.of(context.phase.request)
        elif isinstance(event, covo.AgentEnd) and self._caller:
            for each in context.spent:
                self._caller.add_usage(each)
        self._ends += event.type in ENDS
        self._steps += is_step(event)
        if self._steps == self._cancel_at:
            context.stop(ending(self._run))

    def _steer(self, context: covo.RunContext[Any]) -> None:
        """Send what came before the next turn, unless the run's own hooks or tools have."""
        inbox = next(each.data for each in context.records() if isinstance(each, InboxRecord))
        for message in self._inputs.pop(context.turn, ()) if self._options.steer else ():
            if message not in inbox and not covo.call_notes.is_from_engine(message):
                with suppress(covo.RunEnded):
                    context.steer(message.content)

    after_turn = _steer

    def _restore_prompt(self, context: covo.PersistContext[Any]) -> None:
        """Hooks had rewritten the prompt already, and have now done so twice."""
        self._before_prompt -= context.message.role == "user"
        if self._rewritten and self._before_prompt < 0:
            context.message, self._rewritten = self._rewritten, None

    def check_response(self, context: covo.ModelContext[Any]) -> None:
        if self._provider.rejection:
            raise self._provider.rejection

    async def _stand_in(self, context: covo.ToolContext[Any], call_next: covo.CallNext) -> Any:
        run, real, tool = self._run, self._options.run_tools, self._agent.tools.get(context.name)
        times = self._calls[context.call_id]
        place, *events = times.popleft() if times else [0]
        children = [c for c in run.children if c.noted(c.start).call_id == context.call_id]
        if tool and tool.agent and children:
            for child in children:
                director = _Director(child, tool.agent, self._options)
                outcome = await director.replay(context.deps, context)
                self._below = self._below or outcome.difference
        elif real if isinstance(real, bool) else context.name in real:
            return await call_next(context)
        with suppress(TimeoutError):  # so that the calls of a batch end in the recorded order
            async with asyncio.timeout(PATIENCE):
                while self._ends < place:
                    await asyncio.sleep(0)
        return await play_call(run, events, context, tool)


def _steps_before_cancellation(run: RecordedRun) -> int | None:
    """How many steps came first. A reply under way is stopped by its provider."""
    if getattr(run.events[-1], "status", None) == "cancelled":
        for count, event in enumerate(filter(is_step, run.events)):
            is_skipped = getattr(event, "detail", None) == covo.call_notes.CANCELLED
            if is_skipped or getattr(event, "status", None) == "cancelled":
                return None if event.type == "message_end" else count
    return None
