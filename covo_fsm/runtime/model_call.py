"""Getting a reply: retries, failover, smaller requests, and corrections."""

import asyncio
import random
from collections.abc import Iterator, Sequence
from itertools import count

from covo_fsm._support.log import log
from covo_fsm.errors import (
    CutReply,
    Deny,
    EmptyReply,
    InvalidOutput,
    ProviderError,
    Refusal,
    ReplyRejected,
    describe,
)
from covo_fsm.hooks.chain import name_of
from covo_fsm.messages import Message, ToolResult, UserMessage
from covo_fsm.model import ModelRequest, Provider
from covo_fsm.rules.case import RuleBroken
from covo_fsm.rules.declaring import Rule
from covo_fsm.runtime.attempt import Attempt, Failure
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.reply import Reply
from covo_fsm.runtime.requests import Requests, TurnRequests
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.shortening import weight

FIRST_WAIT, LONGEST_WAIT = 0.5, 8.0
LONGEST_RETRY_AFTER = 120.0  # a server that asks for more is not waited for
NUDGE = "Your reply was empty. Go on: answer the user, or call a tool."


class ModelCalls:
    """A run's requests to its models. It owns what one turn's reply leaves for the next."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._corrections: list[Message] = []  # rejected replies and why: sent, and never stored
        self._times_corrected = 0
        self._reformatting = False  # the last answer did not fit the output type
        self._demanded: Sequence[Rule] = ()  # the debts that an answer was last rejected for
        self._pauses = 0  # unfinished replies in a row

    async def reply(self, config: Config) -> Attempt:
        """A turn's last attempt. Unless that was accepted, the next turn asks again."""
        requests = TurnRequests(self._run, config, self._corrections, self._reformatting)
        attempt = await self._ask(config, self._in_order(config), requests)
        self._pauses = self._pauses + 1 if attempt.message.unfinished else 0
        if attempt.rejection:
            await self._ask_for_correction(config, attempt)
        elif self._needs_nudge(config, attempt):
            self._times_corrected += 1
            self._corrections = [*self._corrections, UserMessage(NUDGE)]
        elif not attempt.failure:
            self._corrections, self._times_corrected, self._reformatting = [], 0, False
        return attempt

    async def aside(
        self, config: Config, request: ModelRequest, models: Sequence[Provider]
    ) -> Attempt:
        """The last attempt at a hook's own request."""
        own, models = self._run.model, () if config.asks_no_other_model else models
        try:
            return await self._ask(config, models or self._in_order(config), Requests(request))
        finally:
            self._run.model = own

    def refuse_output(self, denial: Deny) -> None:
        """Tell the model in its next request why a tool's result has not ended the run."""
        self._corrections = [UserMessage(f"That cannot be your answer yet: {denial.reason}")]

    async def drop_debts(self) -> None:
        """The run fails over what the model cannot pay, and later ones must not fail on it too."""
        if self._demanded and self._run.governor:
            await self._run.governor.drop_debts(self._demanded)

    def _in_order(self, config: Config) -> Sequence[Provider]:
        """A run stays with the model that has taken over. Those that take only a part go last."""
        models = config.models
        if len(models) == 1:
            return models
        first = next((n for n, model in enumerate(models) if model is self._run.model), 0)
        return sorted(models[first:] + models[:first], key=self._lacks_room)

    def _lacks_room(self, model: Provider) -> bool:
        session = self._run.session
        limits = session.limits.get(name_of(model))
        room = limits.room if limits else None
        return room is not None and room < sum(map(weight, session.history.messages))

    async def _ask(self, config: Config, models: Sequence[Provider], requests: Requests) -> Attempt:
        """Try each model. If none takes the request, try those again that may take less."""
        numbers = count(1)
        while True:
            failed: list[tuple[Provider, Attempt, Failure]] = []
            for model in models:
                if failed:
                    last, _, error = failed[-1]
                    log.warning(
                        "%s failed (%s), so %s is asked", name_of(last), error, name_of(model)
                    )
                attempt = await self._with_retries(config, model, requests, numbers)
                if not attempt.failure:
                    requests.was_taken(model)
                    return attempt
                if self._wants_new_turn(config, attempt):
                    return attempt
                failed.append((model, attempt, attempt.failure))
                if isinstance(attempt.failure, CutReply | Refusal):  # it has answered, in its way
                    del failed[:-1]
                    break
            models = [model for model, attempt, _ in failed if requests.reduce(model, attempt)]
            if not models:
                *earlier, (_, _, final) = failed
                for model, _, error in earlier:
                    final.add_note(f"Before that, {name_of(model)} failed with {describe(error)}")
                raise final

    async def _with_retries(
        self, config: Config, model: Provider, requests: Requests, numbers: Iterator[int]
    ) -> Attempt:
        run = self._run
        run.model = model
        request = await requests.for_model(model)
        taken = run.session.history.call_ids
        if self._corrections:
            taken = taken | {m.call_id for m in self._corrections if isinstance(m, ToolResult)}
        typed = request.output is not None
        numbered = run.session.id is None or getattr(model, "numbers_calls", False)
        for retries in count():
            reply = Reply(taken, request.tools, typed, numbered)
            attempt = Attempt(run, config, model, request, reply)
            await attempt.make(next(numbers), self._pauses)
            wait = _wait_before_retry(attempt.failure, retries)
            if wait is None or retries == config.max_retries or attempt.context._new_turn:
                break
            with run.stop.interruptible():
                await asyncio.sleep(wait)
        return attempt

    def _wants_new_turn(self, config: Config, attempt: Attempt) -> bool:
        if attempt.context.request.purpose:
            return False
        return attempt.context._new_turn or self._needs_nudge(config, attempt)

    def _needs_nudge(self, config: Config, attempt: Attempt) -> bool:
        """Some models say nothing after a tool's result, and would again if asked the same."""
        return (
            isinstance(attempt.failure, EmptyReply)
            and self._run.session.history.messages[-1].role == "tool"
            and self._times_corrected < config.max_corrections
        )

    async def _ask_for_correction(self, config: Config, attempt: Attempt) -> None:
        message, denial = attempt.message, attempt.rejection
        assert denial is not None
        if isinstance(denial, RuleBroken):
            self._demanded = attempt.debts
        if self._times_corrected >= config.max_corrections:
            if isinstance(denial, RuleBroken):
                await self.drop_debts()
            if isinstance(denial, InvalidOutput):
                raise denial
            raise ReplyRejected(denial.reason) from denial
        note = f"Your reply was rejected: {denial.reason}\nCorrect it, and reply again."
        results = [ToolResult(c.id, c.name, f"Not run. {note}", True) for c in message.tool_calls]
        said = [message] if message.text.strip() or results else []
        told = results if results else [UserMessage(note)]
        self._corrections = [*self._corrections, *said, *told]
        self._times_corrected += 1
        self._reformatting = attempt.misfits


def _wait_before_retry(error: Failure | None, retries: int) -> float | None:
    """The seconds until the next attempt, or `None` if another would not help."""
    if not isinstance(error, ProviderError) or not error.retryable:
        return None
    if error.retry_after is not None:
        return error.retry_after if error.retry_after <= LONGEST_RETRY_AFTER else None
    return min(FIRST_WAIT * 2.0 ** min(retries, 10), LONGEST_WAIT) * random.uniform(0.75, 1)
