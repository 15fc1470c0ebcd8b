"""The workflow, and all that Temporal's history holds of a run."""

import asyncio
import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import timedelta
from itertools import chain
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError

ACTIVITY = "covo_fsm.step"
MAX_VERDICT_BYTES = 16 * 1024
# Temporal demands a limit. A dead worker is noticed by its heartbeat, and not by this.
LONGEST_STEP = timedelta(days=365)


@dataclass(frozen=True)
class Job:
    """One run. With no `prompt_id`, it finishes what the session has left unfinished."""

    session_id: str
    prompt_id: str | None
    heartbeat_timeout: float
    max_attempts: int


@dataclass(frozen=True)
class Verdict:
    """Whether a pending call is `approved`, and `by` whom.

    `arguments` go with an approval, and `reason` with a rejection.
    """

    call_id: str
    approved: bool
    by: str | None = None
    reason: str = ""
    arguments: dict[str, Any] | None = None


@dataclass(frozen=True)
class Waiting:
    """A call that waits for an "approval" or a "result", as `kind` says.

    `refused` says that its last verdict had invalid arguments.
    """

    call_id: str
    name: str
    refused: bool = False
    kind: str = "approval"


@dataclass(frozen=True)
class Step:
    """What the activity is to do: run as far as it can, or only `discard` what was queued."""

    session_id: str
    prompt_id: str | None = None
    verdict: Verdict | None = None
    discard: bool = False
    result_id: str | None = None


@dataclass(frozen=True)
class Outcome:
    """A completed run. Its answer is the last message of the session.

    With a flow, `stage` is where the run has led.
    """

    session_id: str
    stage: str | None = None


Progress = list[Waiting] | Outcome  # a step gives the calls that wait; or none, and perhaps a stage


# It keeps no global state, and the sandbox would import the whole engine again for every run.
@workflow.defn(name="covo_fsm.agent", sandboxed=False)
class AgentWorkflow:
    """Takes one run to its end, through crashes and pauses. `submit` starts it."""

    def __init__(self) -> None:
        self._waiting: list[Waiting] = []
        self._verdicts: dict[str, Verdict] = {}
        self._results: list[str] = []  # the ids under which they are queued
        self._stage: str | None = None

    @workflow.run
    async def run(self, job: Job) -> Outcome:
        """Run the agent, and again after each verdict or result, until the run has completed."""
        queued = job.prompt_id  # what the step under way has to take from the store
        try:
            if job.prompt_id or not self._results:
                await self._advance(Step(job.session_id, job.prompt_id), job)
            while self._waiting or self._results:
                queued = None
                await workflow.wait_condition(lambda: bool(self._results or self._verdicts))
                if self._results:
                    queued = self._results.pop(0)
                    await self._advance(Step(job.session_id, result_id=queued), job)
                else:
                    verdict = next(iter(self._verdicts.values()))
                    await self._advance(Step(job.session_id, verdict=verdict), job)
        except (ActivityError, asyncio.CancelledError):
            for each in filter(None, chain([queued], self._results)):
                with suppress(ActivityError):
                    await _take(Step(job.session_id, each, discard=True), job)
            raise
        return Outcome(job.session_id, self._stage)

    async def _advance(self, step: Step, job: Job) -> None:
        waiting = await _take(step, job)
        if isinstance(waiting, Outcome):
            self._stage, waiting = waiting.stage, []
        decided = step.verdict and step.verdict.call_id
        others = {call.call_id: call for call in self._waiting if call.call_id != decided}
        self._waiting = [others.get(call.call_id, call) for call in waiting]
        undone = others.keys() & {call.call_id for call in waiting}
        self._verdicts = {id: each for id, each in self._verdicts.items() if id in undone}

    @workflow.query
    def pending(self) -> list[Waiting]:
        """The calls that wait for a verdict. `agent.pending` has their arguments."""
        approvals = (call for call in self._waiting if call.kind == "approval")
        return [call for call in approvals if call.call_id not in self._verdicts]

    @workflow.signal
    def result_queued(self, result_id: str) -> None:
        """Sent by `give_result`."""
        self._results.append(result_id)

    @workflow.update
    def decide(self, verdict: Verdict) -> None:
        """Accept a verdict, and return before it is acted on. A call takes only one."""
        self._verdicts.setdefault(verdict.call_id, verdict)

    @decide.validator
    def _check(self, verdict: Verdict) -> None:
        """An update that is refused here leaves no trace in the history."""
        if len(json.dumps(asdict(verdict))) > MAX_VERDICT_BYTES:
            fault = f"a verdict takes up to {MAX_VERDICT_BYTES} bytes as JSON"
        elif any(c.call_id == verdict.call_id and c.kind == "result" for c in self._waiting):
            fault = f"call {verdict.call_id!r:.80} waits for a result: use give_result"
        elif all(call.call_id != verdict.call_id for call in self.pending()):
            fault = f"call {verdict.call_id!r:.80} is not pending: it is unknown, or was decided"
        else:
            return
        raise ApplicationError(fault, type="UsageError")


async def _take(step: Step, job: Job) -> Progress:
    activity = workflow.start_activity(
        ACTIVITY,
        step,
        result_type=cast(type, Progress),
        start_to_close_timeout=LONGEST_STEP,
        heartbeat_timeout=timedelta(seconds=job.heartbeat_timeout),
        retry_policy=RetryPolicy(maximum_attempts=job.max_attempts),
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
    )
    try:
        progress: Progress = await asyncio.shield(activity)
    except asyncio.CancelledError:  # shielded, or a step that ends just then would swallow this
        activity.cancel()
        with suppress(ActivityError):
            await activity
        raise
    return progress
