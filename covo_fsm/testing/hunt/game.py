"""Plays one story on the real agent, while the properties watch its tools' functions."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import ExitStack, suppress
from types import SimpleNamespace
from typing import Any

from attrs import define, field, frozen

from covo_fsm._support.json import dumps
from covo_fsm.agent import Agent
from covo_fsm.errors import (
    Deferred,
    Deny,
    IllegalTransition,
    OutcomeUnknown,
    SessionNotFound,
    ToolError,
    ToolTimeout,
    describe,
)
from covo_fsm.hooks.contexts import RunContext, ToolContext
from covo_fsm.machine import events as e
from covo_fsm.messages import ToolCall
from covo_fsm.model import ModelRequest, ReplyItem
from covo_fsm.result import Approve, Decision, PendingCall, Reject, Result
from covo_fsm.rules import Rule
from covo_fsm.rules.case import Outcome
from covo_fsm.rules.observer import Observer, Violation
from covo_fsm.stores.memory import MemoryStore
from covo_fsm.testing.choosing import reachable_tools
from covo_fsm.testing.goals import may_return_false
from covo_fsm.testing.hunt.constants import Scalar
from covo_fsm.testing.hunt.story import AFTER, ANSWER, MISHAPS, SIGNAL, Story, calls_of
from covo_fsm.testing.hunt.values import leaves_of, resolved
from covo_fsm.testing.report import Report
from covo_fsm.testing.runner import TIMEOUT, spin, stuck
from covo_fsm.testing.scripted import ScriptedProvider
from covo_fsm.testing.switches import use_model
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.examples import example
from covo_fsm.tools.results import UnfaithfulResult, render

MOST_APPROVALS = 20  # in a row; a guard may ask for ever
SUSPICIOUS_WAIT = 0.1  # seconds, after which a run may be waiting for a dead agent's lock


@frozen
class Setup:
    """What all stories of one hunt share. `make_options` gives the arguments of a new `Agent`."""

    make_options: Callable[[], Mapping[str, Any]]
    report: Report
    properties: tuple[Rule, ...] = ()
    deps: Any = None
    run_tools: bool = False
    arguments: Mapping[str, Mapping[str, Any]] = field(factory=dict)
    timeout: float = TIMEOUT


@define
class Played:
    """A call of the story. Its `fate` is how it reads, and `outcome` is unset if it did not run."""

    call: ToolCall
    sent: dict[str, Any]
    fate: str = " is not run"
    outcome: Outcome | None = None
    traits: object = None  # what sets it apart from other calls of its tool

    def __str__(self) -> str:
        return f"{self.call.name}({', '.join(map(repr, self.sent.values()))}){self.fate}"


@frozen
class _Counting:
    hears_subagents = True
    report: Report

    def __call__(self, event: e.AgentEvent) -> None:
        self.report.count([event])


class Game:
    """One story. It is the agent's model, and its innermost middleware.

    Attributes:
        told: What has happened: for each reply its calls, and words in between.
        offered: The tools on offer when the story last said to answer. If that answer was a
            sub-agent's, then also those of each request after it.
        trouble: For each tool, and "" for the runs, the latest refusal or error.
        error: What a function of a property has raised.
    """

    name = "scripted"

    def __init__(self, setup: Setup, story: Story) -> None:
        self.story = story
        self.told: list[list[Played] | str] = []
        self.played: dict[str, Played] = {}  # by the id of the call
        self.stages: list[str] = []
        self.offered: list[tuple[str, ...]] = [()]
        self.leaves: dict[str, Scalar] = {}
        self.trouble: dict[str, str] = {}
        self.violations: list[Violation] = []
        self.error: Exception | None = None
        self.requests = 0
        self._setup = setup
        self._moves = deque(story)
        self._mishap = ""
        self._running = 0
        self._deferred: dict[str, ToolContext[Any]] = {}
        self._tools: dict[str, Tool] = {}
        self._dead: list[Agent[Any, Any]] = []
        self._has_crashed = asyncio.Event()
        self._forced_models = ExitStack()
        self._observer = Observer(setup.properties)
        self._session = f"kit-{os.urandom(6).hex()}"

    # The application's side

    async def play(self) -> None:
        """Play all of it, and close every agent."""
        with self._forced_models:
            await self._begin(MemoryStore())
            try:
                while self._moves:
                    left = len(self._moves)
                    await self._take_next()
                    if len(self._moves) == left:  # the model was never asked
                        self._moves.popleft()
            finally:
                self._end_session()
                self._dead.append(self._agent)
                await self._bury()

    async def _begin(self, store: MemoryStore) -> None:
        options = dict(self._setup.make_options())
        extensions = list(options["extensions"])
        if any(each is other for a in self._dead for each in a.extensions for other in extensions):
            await self._bury()
        passes_down = SimpleNamespace(before_any_run=self._watch_subagents)
        probe = SimpleNamespace(
            name="covo-fsm-hunt",
            middleware=lambda: [self._watch],
            lifecycle_hook=lambda: passes_down,
        )
        options |= {"store": store, "extensions": [*extensions, probe]}
        self._agent: Agent[Any, Any] = await Agent.create(**options)
        self._agent.subscribe(self._hear)
        self._agent.subscribe(_Counting(self._setup.report))
        tools = await reachable_tools(self._agent, self._setup.deps)
        self._tools = {tool.name: tool for tool in reversed(tools)}
        for agent in dict.fromkeys([self._agent, *(tool.agent for tool in tools if tool.agent)]):
            self._forced_models.enter_context(use_model(agent, self))

    async def _bury(self) -> None:
        while self._dead:
            with suppress(Exception):  # the laws are another search's business
                await asyncio.wait_for(self._dead.pop().aclose(), self._setup.timeout)

    async def _restart(self) -> None:
        """The old agent stands still, as a dead process does: none of its clean-up runs yet."""
        store, old = MemoryStore(), self._agent.store
        for session_id in await old.sessions():
            journal = await store.open(session_id)
            await journal.append(await old.read(session_id))
            await journal.close()
        self._dead.append(self._agent)
        self._has_crashed.clear()
        await self._begin(store)

    def _end_session(self) -> None:
        self.violations += self._observer.violations()
        self._observer = Observer(self._setup.properties)
        self._session += "-next"

    async def _take_next(self) -> None:
        agent, session, deps = self._agent, self._session, self._setup.deps
        if not isinstance(word := self._moves[0], str) or word == ANSWER:
            await self._run(agent.run("Go on.", session_id=session, deps=deps))
            return
        self._moves.popleft()
        if word in (*MISHAPS, "reject", "ignore"):  # there is nothing for it to befall
            return
        self.told.append(word)
        if word == "resume":
            await self._run(agent.resume(session, deps=deps))
        elif word == "restart":
            await self._restart()
        elif word == "new session":
            self._end_session()
        else:
            data = self._setup.arguments.get(name := word.removeprefix(SIGNAL))
            await self._run(agent.signal(session, name, data=data, deps=deps))

    async def _run(self, work: Coroutine[Any, Any, Any]) -> None:
        """What is pending is approved, unless the story says otherwise."""
        for _ in range(MOST_APPROVALS):
            result = await self._outcome_of(work)
            if result is None or result.status != "paused":
                return
            says_so = self._moves and self._moves[0] in ("reject", "ignore")
            needs_approval = any(call.kind == "approval" for call in result.pending)
            usual = "approve" if needs_approval else "the result comes"
            self.told.append(word := str(self._moves.popleft()) if says_so else usual)
            if word == "ignore":
                return
            decisions = {call.id: self._decision(call, word) for call in result.pending}
            work = self._agent.resume(self._session, decisions, deps=self._setup.deps)
        work.close()

    def _decision(self, call: PendingCall, word: str) -> Decision:
        if word == "reject" or call.kind == "approval":
            return Reject() if word == "reject" else Approve()
        if context := self._deferred.pop(call.id.rpartition("/")[2], None):
            self._returned(context, self.played[context.call_id], True)
        return Result(True)

    async def _outcome_of(self, work: Coroutine[Any, Any, Any]) -> Any:
        self._caller = caller = asyncio.create_task(work)
        caller.add_done_callback(lambda _: caller.cancelled() or caller.exception())
        crash = asyncio.create_task(self._has_crashed.wait())
        try:
            for seconds in (SUSPICIOUS_WAIT, self._setup.timeout):
                either: list[asyncio.Task[Any]] = [caller, crash]
                if (await asyncio.wait(either, timeout=seconds, return_when="FIRST_COMPLETED"))[0]:
                    break
                await self._bury()
            else:
                raise stuck("a run", self._setup.timeout)
        finally:
            crash.cancel()
        if not caller.done():
            await self._restart()
        elif not caller.cancelled():
            if caller.exception() is None:
                return caller.result()
            if not isinstance(caller.exception(), SessionNotFound | IllegalTransition):
                self.trouble[""] = str(describe(caller.exception()))
        return None

    def _hear(self, event: e.AgentEvent) -> None:
        if isinstance(event, e.AgentStart | e.StageChange):
            self.stages += filter(
                None, [getattr(event, "dest", None) or getattr(event, "stage", "")]
            )
        elif isinstance(event, e.ToolSkipped) and event.reason in ("denied", "invalid"):
            self.trouble[event.name] = event.detail
        elif isinstance(event, e.MessageEnd) and event.status == "completed":
            if not event.aside and not event.message.tool_calls:
                self._observer.answer()
        elif isinstance(event, e.AgentEnd) and event.status in ("rejected", "failed"):
            self._observer.drop_debts()

    # The model's side

    def stream(self, request: ModelRequest) -> AsyncGenerator[ReplyItem, None]:
        """The story's next reply; or, if something else comes next, an answer."""
        self.requests += 1
        answer = dumps(example(request.output.schema, "a")).decode() if request.output else "Done."
        reply: Any = answer if request.purpose else self._next_calls(request) or answer
        return ScriptedProvider([reply]).stream(request)

    def _next_calls(self, request: ModelRequest) -> list[ToolCall]:
        moves = self._moves
        offered = tuple(tool.name for tool in request.tools)
        if not moves and self.told[-1:] == [ANSWER]:
            self.offered.append(offered)
        if not moves or (isinstance(moves[0], str) and moves[0] != ANSWER):
            return []
        calls = calls_of(moves.popleft())
        self._mishap = str(moves.popleft()) if moves and moves[0] in MISHAPS else ""
        if not calls:
            self.offered = [offered]
            self.told.append(ANSWER)
            return []
        played = [Played(call, resolved(call.arguments, self.leaves)) for call in calls]
        new = {f"hunt{len(self.played) + place:05}": each for place, each in enumerate(played)}
        self.played |= new
        self.told.append(played)
        return [ToolCall(id, each.call.name, each.sent) for id, each in new.items()]

    # The tools' side

    def _watch_subagents(self, context: RunContext[Any]) -> None:
        context.pass_down(middleware=self._watch)

    async def _watch(self, context: ToolContext[Any], call_next: Any) -> Any:
        tool = self._tools.get(context.name)
        played = self.played.get(context.call_id) or Played(ToolCall("", context.name), {})
        if not self._observer.has_settled(context.idempotency_key):
            facts = context.call_id, context.name, context.arguments, tool, context.approved
            played.traits = self._observe(self._observer.start, context.idempotency_key, *facts)
        is_agent = tool is not None and tool.agent is not None
        self._running += not is_agent
        try:
            value = await self._call(context, call_next, tool, is_agent)
        except BaseException as error:
            is_declined = isinstance(error, ToolError | Deny) and not is_agent
            is_declined &= not isinstance(error, OutcomeUnknown)
            played.fate = " declines" if is_declined else f" raises {type(error).__name__}"
            self.trouble[context.name] = str(describe(error))
            if isinstance(error, Deferred):
                self._deferred[context.call_id] = context
            self._ended(context, played, "nothing" if is_declined else "unknown", "")
            raise
        finally:
            self._running -= not is_agent
        self._returned(context, played, value)
        if self._mishap in AFTER and not self._running:  # so that no other call is left in doubt
            await self._strike(context)
        return value

    async def _call(
        self, context: ToolContext[Any], call_next: Any, tool: Tool | None, is_agent: bool
    ) -> Any:
        if self._mishap == "decline":
            self._struck()
            raise ToolError("Declined.")
        if self._setup.run_tools or is_agent:
            await spin()  # as a real service would, it lets the calls beside it begin
            return await call_next(context)
        if self._mishap == "false" and tool and may_return_false(tool):
            self._struck()
            return False
        await spin()
        return True if tool and may_return_false(tool) else "(not run)"

    def _returned(self, context: ToolContext[Any], played: Played, value: Any) -> None:
        text = ""
        with suppress(UnfaithfulResult):
            text = render(value)[0]
        self.leaves |= (leaves := leaves_of(context.name, text))
        played.fate = " returns False" if value is False else ""
        played.traits = played.traits, tuple(each for each in leaves.values() if type(each) is bool)
        # The agent's own `where` will go by an older result, if it never hears of this one.
        enforced = self._agent.config.rules.by_tool.get(context.name, ())
        is_lost = self._mishap in AFTER and any(rule.where for rule in enforced)
        outcome: Outcome = "false" if value is False else "returned"
        self._ended(context, played, "unknown" if is_lost else outcome, text)

    def _ended(
        self, context: ToolContext[Any], played: Played, outcome: Outcome, text: str
    ) -> None:
        played.outcome = outcome
        self._observe(self._observer.end, context.idempotency_key, outcome, text)

    def _observe(self, step: Callable[..., object], *facts: Any) -> object:
        try:
            return step(*facts)
        except Exception as error:  # raised from here, it would pass for the tool's
            self.error = self.error or error
            return None

    def _struck(self) -> str:
        mishap, self._mishap = self._mishap, ""
        self._setup.report.faults[mishap] += 1
        return mishap

    async def _strike(self, context: ToolContext[Any]) -> None:
        self.told.append(mishap := self._struck())
        context.note_effect()
        if mishap == "error":
            raise ConnectionError("The connection was lost.")
        if mishap == "timeout":
            raise ToolTimeout(f"{context.name} timed out: outcome unknown.")
        await spin(20)  # for the calls beside it to store their results
        if mishap == "crash":
            self._has_crashed.set()
        else:
            self._caller.cancel()
        await asyncio.Future()
