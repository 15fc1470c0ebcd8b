"""The `message` state: one request to one model, from `message_start` to `message_end`."""

from collections.abc import Sequence
from contextlib import aclosing
from typing import Any

from covo_fsm._support.threads import off_loop_if
from covo_fsm.errors import (
    CutReply,
    Deny,
    InvalidOutput,
    ProviderError,
    UnsupportedContent,
    UsageError,
)
from covo_fsm.hooks.chain import name_of
from covo_fsm.hooks.contexts import ModelContext
from covo_fsm.machine.dispatch import take, taker
from covo_fsm.machine.events import REPLY_ACCEPTED, MessageEnd, MessageStart, MessageUpdate
from covo_fsm.messages import EMPTY_REPLY, NO_USAGE, AssistantMessage, Usage
from covo_fsm.model import Delta, Finish, ModelRequest, Provider
from covo_fsm.result import Status
from covo_fsm.rules.case import RuleBroken
from covo_fsm.rules.declaring import Rule
from covo_fsm.runtime.answers import require_valid
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.reply import Reply
from covo_fsm.runtime.run import Run
from covo_fsm.runtime.scope import InnerScope
from covo_fsm.spending import Spend

MAX_PAUSES = 10
AN_UPDATE = MessageUpdate()

Failure = ProviderError | UnsupportedContent


class Attempt(InnerScope):
    """It ends in one of three ways: with a `failure`, with a `rejection`, or accepted.

    Attributes:
        message: The whole reply, unless the attempt failed.
        misfits: Whether the rejection is that the answer does not fit the output type.
    """

    context: ModelContext[Any]

    def __init__(
        self, run: Run, config: Config, model: Provider, request: ModelRequest, reply: Reply
    ) -> None:
        super().__init__(run, ModelContext(run, request), self._end)
        self.message = EMPTY_REPLY
        self.failure: Failure | None = None
        self.rejection: Deny | None = None
        self.misfits = False
        self._config = config
        self._model = model
        self._reply = reply
        self._is_aside = bool(request.purpose)
        # Until the checks accept a reply, its updates wait here, and no event has its text.
        holds = config.chain.holds_updates or self._is_aside or bool(self.debts)
        self._held: list[MessageUpdate] | None = [] if holds else None

    @property
    def debts(self) -> Sequence[Rule]:
        """The `always` rules that this request's tools could meet, and that are still owed."""
        governor = self.run.governor
        return governor.owed(self.context.request.tools) if governor else ()

    async def make(self, number: int, pauses: int) -> None:
        """Make the turn's attempt of this `number`, after so many paused replies in a row."""
        await self.run.ready()
        await self.open(MessageStart(name_of(self._model), number))
        async with self:
            try:
                self.message = await self._receive()
                if self.message.unfinished and pauses == MAX_PAUSES:
                    raise CutReply(f"the provider paused its reply more than {MAX_PAUSES} times")
            except (ProviderError, UnsupportedContent) as error:
                self.failure = error
                self.context._ended("failed", error)
                return
            if not self._is_aside:
                await self._judge()

    async def _receive(self) -> AssistantMessage:
        run, reply, context = self.run, self._reply, self.context
        feed, stop = run.feed, run.stop
        tell = taker(run.lifecycle, AN_UPDATE) if self._held is None else self._held.append
        try:
            with stop.interruptible():
                async with aclosing(self._model.stream(context.request)) as items:
                    async for item in items:
                        if type(item) is Delta:
                            tell(reply.add(item))
                            if feed.is_behind or stop.cause is not None:
                                await run.ready()
                        elif isinstance(item, Usage):
                            reply.usage = item
                        elif isinstance(item, Finish):
                            reply.finish = item
                        else:
                            raise UsageError(
                                f"{name_of(self._model)}.stream yielded {type(item).__name__}, "
                                "not a Delta, Usage or Finish"
                            )
        finally:
            estimate = reply.estimated_usage(context.request)
            if reply.finish or estimate or reply.usage != NO_USAGE:
                run.spend(Spend.of(self._model, reply.usage, estimate))
            context._response_usage, context._finish = reply.usage, reply.finish
        message = context._response = await off_loop_if(reply.has_long_calls, reply.message)
        reply.require_whole(message)
        context._finish = reply.finish
        return message

    async def _judge(self) -> None:
        try:
            if (finish := self._reply.finish) and finish.reason == "malformed":
                raise Deny(finish.detail)
            if not self.message.tool_calls and not self.message.unfinished:
                if debts := self.debts:
                    raise RuleBroken(debts[0])
                await self._check_output()
            await take(self.run.lifecycle, REPLY_ACCEPTED, self)
        except Deny as denial:
            self.rejection = denial
            self.context._ended("rejected", denial)
            return
        held, self._held = self._held, None
        for update in held or ():
            self.run.lifecycle.fire(update)
            if self.run.feed.is_behind:
                await self.run.ready()

    async def _check_output(self) -> None:
        try:
            output = self._config.output_of(self.message.text)
        except InvalidOutput:
            self.misfits = True
            raise
        if self._config.validate_output:
            await require_valid(self.run, self._config, output)

    def _end(self, status: Status, error: str | None) -> MessageEnd:
        context, usage = self.context, self._reply.usage
        if self._is_aside:
            context._response = self.message
            return MessageEnd(status, error, EMPTY_REPLY, usage, self.message.text)
        if self._held is not None or status == "rejected":
            context._response = EMPTY_REPLY
        elif context._response is None:
            context._response = self._reply.message()
        return MessageEnd(status, error, context._response, usage)
