"""The `message` state: build a request, and make attempts at it until one is answered."""

import asyncio
import random
from contextlib import aclosing
from itertools import count
from typing import TYPE_CHECKING

from covo_fsm.errors import (
    CutReply,
    Deny,
    InvalidHistory,
    InvalidOutput,
    ProviderError,
    Refusal,
    ReplyRejected,
    UsageError,
    describe,
)
from covo_fsm.hooks.chain import awaited, log, name_of
from covo_fsm.hooks.contexts import ModelContext
from covo_fsm.machine.events import REPLY_ACCEPTED, MessageEnd, MessageStart, MessageUpdate
from covo_fsm.messages import EMPTY_REPLY, AssistantMessage, ToolResult, Usage, UserMessage
from covo_fsm.model import Delta, Finish, ModelRequest, Provider
from covo_fsm.result import Status
from covo_fsm.runtime.reply import Reply
from covo_fsm.runtime.scope import InnerScope
from covo_fsm.sessions.history import sendable

if TYPE_CHECKING:
    from covo_fsm.runtime.state import RunState

FIRST_WAIT, LONGEST_WAIT = 0.5, 8.0
MAX_PAUSES = 10
LONGEST_RETRY_AFTER = 120.0  # a server that asks for more is not waited for


async def build_request(run: "RunState") -> ModelRequest:
    """This turn's request: the history through the transforms, the system prompt, the tools."""
    parts, context = run.parts, run.context
    messages = (*run.history.for_model, *run.corrections)
    with run.stop.interruptible():
        for owner, transform in parts.transforms:
            changed = await awaited(transform(list(messages), context))
            try:
                messages = sendable(changed)
            except InvalidHistory as error:
                raise InvalidHistory(f"{owner}.transform_context: {error}") from None
        prompts = []
        for source, part in parts.system_prompts:
            text = part if isinstance(part, str) else await awaited(part(context))
            if not isinstance(text, str | None):
                raise UsageError(f"{source} must return text, not {type(text).__name__}")
            prompts.append(text)
        tools = await parts.toolbox.offered(context)
    output = run.config.output.spec if run.config.output else None
    system_prompt = "\n\n".join(filter(None, prompts))
    return ModelRequest(messages, system_prompt, tools, run.settings, output, run.reformatting)


async def ask(run: "RunState", request: ModelRequest) -> "Attempt":
    """Make attempts until one needs no other, and return that one.

    Each model gets its retries before the next takes over. The run then stays with that one.
    """
    numbers = count(1)
    errors: list[tuple[str, ProviderError]] = []
    for place, model in enumerate(run.models):
        run.model = model
        if errors:
            log.warning("%s failed (%s), so %s is asked", *errors[-1], name_of(model))
        for retries in count():
            attempt = Attempt(run, model, request)
            await attempt.make(next(numbers))
            if (error := attempt.failure) is None or attempt.context._new_turn:
                run.models = run.models[place:] + run.models[:place]
                return attempt
            if isinstance(error, CutReply | Refusal):  # the model has answered, in its way
                raise error
            wait = _wait_before_retry(error, retries)
            if (
                not error.retryable
                or retries == run.config.max_retries
                or wait > LONGEST_RETRY_AFTER
            ):
                errors.append((name_of(model), error))
                break
            with run.stop.interruptible():
                await asyncio.sleep(wait)
    *earlier, (_, last) = errors
    for name, error in earlier:
        last.add_note(f"Before that, {name} failed with {describe(error)}")
    raise last


def _wait_before_retry(error: ProviderError, retries: int) -> float:
    if error.retry_after is not None:
        return error.retry_after
    return min(FIRST_WAIT * 2.0 ** min(retries, 10), LONGEST_WAIT) * random.uniform(0.75, 1)


class Attempt:
    """One request to one model: one message scope."""

    def __init__(self, run: "RunState", model: Provider, request: ModelRequest) -> None:
        self.run = run
        self.model = model
        self.context = ModelContext(run, request)
        self.failure: ProviderError | None = None
        taken = run.history.call_ids
        if run.corrections:
            taken = taken | {m.call_id for m in run.corrections if isinstance(m, ToolResult)}
        self.reply = Reply(taken, request.tools)
        # Until the checks accept a reply, its updates wait here, and no event has its text.
        self.held: list[MessageUpdate] | None = [] if run.parts.hooks.holds_updates else None

    async def make(self, number: int) -> None:
        """Go from `message_start` to `message_end`. A provider's error is left in `failure`."""
        run, context = self.run, self.context
        scope = InnerScope(run, context, self._message_end)
        await run.ready()
        await scope.open(MessageStart(name_of(self.model), number))
        async with scope:
            try:
                message = await self._receive()
            except ProviderError as error:
                self.failure = error
                context._ended("failed", error)
                return
            try:
                if (finish := self.reply.finish) and finish.reason == "malformed":
                    raise Deny(finish.detail)
                if not message.tool_calls and not message.unfinished:
                    await self._check_output(message)
                await run.lifecycle.fire_hooked(REPLY_ACCEPTED, scope)
            except Deny as denial:
                context._ended("rejected", denial)
            else:
                await self._release()
        if isinstance(context.error, Deny):
            self._ask_for_correction(message, context.error)
        elif run.corrections:
            run.corrections, run.rejections, run.reformatting = [], 0, False

    async def _receive(self) -> AssistantMessage:
        run, reply, stop = self.run, self.reply, self.run.stop
        tell = run.lifecycle.fire if self.held is None else self.held.append
        try:
            with stop.interruptible():
                async with aclosing(self.model.stream(self.context.request)) as items:
                    async for item in items:
                        if type(item) is Delta:
                            tell(reply.add(item))
                            if run.reader_is_behind or stop.cause is not None:
                                await run.ready()
                        elif isinstance(item, Usage):
                            reply.usage = item
                        elif isinstance(item, Finish):
                            reply.finish = item
                        else:
                            raise UsageError(
                                f"{name_of(self.model)}.stream yielded {type(item).__name__}, "
                                "not a Delta, Usage or Finish"
                            )
        finally:
            run.usage += reply.usage
            self.context._response_usage = reply.usage
            self.context._finish = reply.finish
        message = self.context._response = reply.message()
        reply.require_whole(message)
        run.pauses = run.pauses + 1 if message.unfinished else 0
        if run.pauses > MAX_PAUSES:
            raise CutReply(f"the provider paused its reply more than {MAX_PAUSES} times")
        return message

    async def _check_output(self, message: AssistantMessage) -> None:
        self.run.reformatting = True
        output = self.run.output_of(message)
        self.run.reformatting = False
        if (validate := self.run.config.validate_output) is None:
            return
        try:
            with self.run.stop.interruptible():
                verdict = await awaited(validate(output))
            if verdict is not None and verdict is not True and verdict is not output:
                if verdict:  # a reason or a corrected value, which must not pass for consent
                    raise UsageError("validate_output returns nothing; to refuse, raise Deny")
                raise Deny("the output was refused")
        except Deny as denial:
            raise InvalidOutput(denial.reason) from denial
        self.run.stop.check()

    async def _release(self) -> None:
        held, self.held = self.held, None
        for update in held or ():
            self.run.lifecycle.fire(update)
            if self.run.reader_is_behind:
                await self.run.ready()

    def _message_end(self, status: Status, error: str | None) -> MessageEnd:
        context = self.context
        if self.held is not None or status == "rejected":
            context._response = EMPTY_REPLY
        elif context._response is None:
            context._response = self.reply.message()
        return MessageEnd(status, error, context._response, self.reply.usage)

    def _ask_for_correction(self, message: AssistantMessage, denial: Deny) -> None:
        run = self.run
        if run.rejections == run.config.max_corrections:
            if isinstance(denial, InvalidOutput):
                raise denial
            raise ReplyRejected(denial.reason) from denial
        run.rejections += 1
        note = f"Your reply was rejected: {denial.reason}\nCorrect it, and reply again."
        results = [ToolResult(c.id, c.name, f"Not run. {note}", True) for c in message.tool_calls]
        run.corrections += [message, *results] if results else [message, UserMessage(note)]
