"""The agent loop. It moves only by firing triggers, which a `Scope` does as it opens and closes."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar

from attrs import asdict

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.threads import BLOCKED_LOOPS, uninterrupted
from covo_fsm.errors import (
    CovoError,
    Deny,
    MaxTurnsExceeded,
    ProviderError,
    UnsupportedContent,
    UsageError,
)
from covo_fsm.hooks.chain import name_of, status_of
from covo_fsm.hooks.contexts import CURRENT_RUN, AgentContext, RunContext
from covo_fsm.hooks.host import CALLER, Aside
from covo_fsm.machine.events import AgentEnd, AgentStart, TurnContext, TurnEnd, TurnStart
from covo_fsm.machine.table import AGENT_RUN
from covo_fsm.messages import AssistantMessage, Message, UserMessage
from covo_fsm.model import ModelRequest
from covo_fsm.result import RunResult, Status
from covo_fsm.rules.case import RuleBroken
from covo_fsm.runtime.answers import ending_result, output_from, require_valid
from covo_fsm.runtime.batch import calls_that_wait, run_batch
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.feeds import Feed
from covo_fsm.runtime.left_open import abandon, deliver
from covo_fsm.runtime.model_call import ModelCalls
from covo_fsm.runtime.recorder import Recorder
from covo_fsm.runtime.requests import transformed
from covo_fsm.runtime.run import Run, RunInput
from covo_fsm.runtime.scope import Scope, as_run_error
from covo_fsm.sessions.history import sendable
from covo_fsm.sessions.records import Record
from covo_fsm.sessions.session import Session, decisions_in
from covo_fsm.tools.notes import is_of_signal

T = TypeVar("T")


class AgentLoop(Run):
    """A run with the loop that drives it. Read from `drive` down."""

    def __init__(
        self, config: Config, session: Session, given: RunInput, feed: Feed, agent_id: int
    ) -> None:
        super().__init__(config, session, given, feed, agent_id)
        self.result: RunResult[Any] | None = None
        self._given = given
        self._recorder = Recorder(self)
        self._model_calls = ModelCalls(self)
        self._is_answered = False
        self._is_aside = False
        self._keeps_inbox = given.errand is not None
        self._output: Any = None

    async def drive(self) -> None:
        """The run's own task. It never raises: the outcome is `result` and `stop.cause`."""
        given, parent = self._given, CURRENT_RUN.get()
        parent_id = parent.run_id if parent else None
        CURRENT_RUN.set(self.context)
        CALLER.set(None)
        context = AgentContext(self, given.prompt)
        phases = self.config.chain.phases
        if given.prompt is None:
            phases = {phase: pairs for phase, pairs in phases.items() if phase != AGENT_RUN}
        scope = Scope(self, context, partial(self._agent_end, context), phases)
        decisions = decisions_in(given.decided) if given.decided else None
        try:
            self.stop.check()
            await scope.open(AgentStart(given.entry, parent_id, decisions, self.session.stage))
            async with scope:
                try:
                    await self._converse(context._prompt)
                except BaseException as error:
                    self.stop.record(as_run_error(error))
                await self._wind_up(context)
            await self._recorder.save()  # what after-hooks have put in the state
        except BaseException as error:
            self.stop.record(as_run_error(error))
        await self.release()

    async def _converse(self, prompt: UserMessage | None) -> None:
        session, given = self.session, self._given
        self.stop.check()
        if given.errand is not None:
            if prompt is not None:  # it is only judged: a later run is to store it
                await self._recorder.as_stored(prompt, status="cancelled")
                self.stop.check()
            await given.errand.do(self, self._recorder)
            return
        if self.has_choosers and prompt is None:
            await self.choose_tools()
        if given.decided:
            await self._recorder.save(*given.decided)
        for call_id, delivery in given.results.items():
            await deliver(self, self._recorder, call_id, delivery)
            self.stop.check()
        if prompt is not None:
            await self._store_prompt(prompt)
        elif session.calls:
            await self._take_turn(open_calls=tuple(session.calls))
        elif given.entry == "resume":  # perhaps all was done but the telling
            self._conclude(self.config, session.history.messages[-1])
            await self._conclude_by_tool(self.config)
            if self._is_answered and session.inbox and all(map(is_of_signal, session.inbox)):
                self._keeps_inbox = True  # that is news for the next request, and no question
                return

        turns = 0
        while not session.calls and not (self._is_answered and self.steering.shut_if_empty()):
            await self._recorder.steering(len(session.inbox))
            self.stop.check()
            if turns == self.config.max_turns:
                await self._model_calls.drop_debts()
                raise MaxTurnsExceeded(
                    f"no answer after {turns} turns; raise max_turns to allow more"
                )
            turns += 1
            await self._take_turn()

    async def _store_prompt(self, prompt: UserMessage) -> None:
        """What earlier runs have left comes first: open calls, and steering."""
        for call_id in list(self.session.calls):
            await abandon(self, self._recorder, call_id)
        await self._recorder.steering(self.steering.from_earlier_runs)
        self.stop.check()
        await self._recorder.prompt(prompt, self._given.prompt_id)

    async def _take_turn(self, open_calls: tuple[str, ...] = ()) -> None:
        """A reply and its calls; or first of all, the calls that an earlier run left open."""
        self.stop.check()
        self._is_answered = False
        self.turn += 1
        if self.has_choosers and not open_calls:
            await self.choose_tools()
        config, turn, context = self.config, TurnContext(self.turn, open_calls), RunContext(self)
        scope = Scope(self, context, lambda status, error: TurnEnd(status, error, turn))
        await scope.open(TurnStart(turn))
        async with scope:
            if open_calls:
                calls = list(self.session.history.open_calls.values())
                await run_batch(self, self._recorder, config, calls, offered=None)
            else:
                await self._reply(config, context)
            if self.session.calls:
                context._ended("paused", None)
            elif config.tools.can_end_run and not self.is_stopping:
                await self._conclude_by_tool(config)

    async def _reply(self, config: Config, turn: RunContext[Any]) -> None:
        attempt = await self._model_calls.reply(config)
        if attempt.failure or attempt.rejection:  # the next turn asks again
            turn._ended(attempt.context.status or "failed", attempt.context.error)
            return
        reply, offered = attempt.message, attempt.context.request.tools
        calls = reply.tool_calls
        waiting = calls_that_wait(calls, config, offered, self.governor) if calls else ()
        stored = await self._recorder.reply(reply, waiting)
        if reply.tool_calls:  # if they could not be stored, the run is stopping, and skips them
            await run_batch(self, self._recorder, config, (stored or reply).tool_calls, offered)
        elif stored:
            self._conclude(config, stored)

    def _conclude(self, config: Config, message: Message) -> None:
        """Take a stored message as the answer, if it is one."""
        if isinstance(message, AssistantMessage) and not message.unfinished:
            self._output = config.output_of(message.text)
            self._is_answered = True

    async def _conclude_by_tool(self, config: Config) -> None:
        """Take the result of an `ends_run` tool as the answer, unless that would be refused."""
        if not (result := ending_result(self.session.history, config.tools)):
            return
        try:
            if self.governor and (debts := self.governor.owed([t.spec for t in config.on_offer])):
                raise RuleBroken(debts[0])
            output = output_from(result, config, self.values)
            await require_valid(self, config, output)
        except Deny as denial:
            self._model_calls.refuse_output(denial)
        else:
            self._output, self._is_answered = output, True

    async def _wind_up(self, context: AgentContext[Any]) -> None:
        session = self.session
        self.steering.shut()
        await self._recorder.steering(0 if self._keeps_inbox else len(session.inbox))
        if session.calls and not self.is_stopping and self._given.errand is None:
            context._ended("paused", None)
            if session.id is None:  # it needs one to be resumed by
                await session.keep(self.config.store)
                self.lifecycle.session_id = session.id
        await self._recorder.save()

    def _agent_end(self, context: AgentContext[Any], status: Status, error: str | None) -> AgentEnd:
        context._result = self._settle(status)
        return AgentEnd(status, error, self.usage, self.session.stage)

    def _settle(self, status: Status) -> RunResult[Any]:
        session = self.session
        messages = tuple(session.history.messages)
        self.has_ended = True
        facts = session.id, messages, self.usage, session.pending, self._output, session.stage
        self.result = RunResult(status, self.run_id, *facts, tuple(self.spent), session.state)
        return self.result

    async def release(self) -> None:
        """After the last event: let the session go, and flush the subscribers."""
        self.steering.shut()
        try:
            await self.session.close()
        except BaseException as error:
            self.stop.record(error)
        for flush in self.lifecycle.flushers("aflush", "flush") if self.result else ():
            try:
                with self.stop.patient():
                    await awaited(flush())
            except BaseException as error:
                self.stop.record(error)
        if (cause := self.stop.cause) is not None:
            result = self.result or self._settle(status_of(cause))
            if isinstance(cause, CovoError):
                cause.result = result

    # What hooks and middleware can ask of the loop

    @property
    def given(self) -> dict[str, Any]:
        given, config = self._given, self.config
        errand: Any = given.errand
        results = [each.result for each in given.results.values()]
        own = asdict(errand, recurse=False) if errand else {}
        return {"flow": config.flow, "prompt": given.prompt, "results": results, **own}

    async def save_state(self) -> None:
        if self.session.has_unsaved_state:
            await uninterrupted(self._recorder.save())

    async def remember(self, news: Callable[[], Sequence[Record]]) -> None:
        def require_under_way() -> None:
            if self.has_ended:
                raise Deny("The run whose rules bind this call has ended.")

        async def save() -> None:
            require_under_way()
            await self._recorder.save(news=news)

        require_under_way()
        await self._on_own_loop(save)

    async def as_stored(self, message: Message) -> Message | None:
        return await self._on_own_loop(partial(self._recorder.as_stored, message))

    async def _on_own_loop(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """A sub-agent that a sync tool runs may be on another."""
        if asyncio.get_running_loop() is self.loop:
            return await work()
        if self.loop in BLOCKED_LOOPS.get() or not self.loop.is_running():
            raise UsageError(
                "the rules of the calling run cannot be applied while its event loop stands "
                "still: in an async tool, await the other agent and do not use its _sync calls"
            )
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(), self.loop))

    async def replace_history(self, messages: Sequence[Message]) -> None:
        await self._recorder.replace(messages)

    async def transform(self, messages: Sequence[Message]) -> Sequence[Message]:
        limits = self.session.limits.get(name_of(self.model))
        return await transformed(self, self.config, messages, limits)

    async def ask_model(self, aside: Aside) -> AssistantMessage:
        if self._is_aside or self.lifecycle.depth != 1:
            raise UsageError("ask_model is for before_turn and after_turn, one request at a time")
        if not (aside.models or self.config.models):
            raise UsageError("this agent has no model: pass models=")
        self._is_aside = True
        try:
            messages = aside.messages if aside.transformed else await self.transform(aside.messages)
            request = ModelRequest(
                sendable(messages),
                aside.system_prompt,
                (),
                self.config.settings,
                purpose=aside.purpose,
            )
            # A stop may cancel the hook that asks, and the scopes of this turn must still close.
            return await uninterrupted(self._take_aside(request, aside))
        finally:
            self._is_aside = False

    async def _take_aside(self, request: ModelRequest, aside: Aside) -> AssistantMessage:
        """A turn with no turn hooks, since one of those is asking. Its failure is that hook's."""
        turn, context = TurnContext(self.turn, (), aside.purpose), RunContext(self)
        scope = Scope(self, context, lambda status, error: TurnEnd(status, error, turn), {})
        self.stop.check()
        await scope.open(TurnStart(turn))
        async with scope:
            try:
                return (await self._model_calls.aside(self.config, request, aside.models)).message
            except (ProviderError, UnsupportedContent) as error:
                context._ended("failed", error)  # raised in here, it would stop the run
        assert context.error is not None
        raise context.error
