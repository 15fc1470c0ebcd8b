"""A Hypothesis state machine over a real agent."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, get_args

from attrs import evolve

from covo_fsm._support.extras import needs
from covo_fsm.agent import Agent
from covo_fsm.machine.events import AgentEvent
from covo_fsm.testing.harness import Harness
from covo_fsm.testing.laws import Law, Suspicion, Violation
from covo_fsm.testing.runner import Runner
from covo_fsm.testing.scenario import GOING_BACK, Action, Fault, Own, Step
from covo_fsm.testing.search import Search, impatience_with
from covo_fsm.testing.strategies import steps

with needs("testing"):
    from hypothesis import strategies as st
    from hypothesis.errors import FailedHealthCheck
    from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

moments = st.integers(0, 25)
any_step = steps(all_features=True)


class Shrunk(Violation, FailedHealthCheck):
    """A failure that is short already. Hypothesis passes one of this class on at once."""


class AgentMachine(RuleBasedStateMachine):
    """Prompts, cancels, pauses, defers, decides, steers, compacts, rewinds, crashes and restarts.

    Every rule checks the laws. Override `options` to put your own parts in; add rules that call
    `play`, or that await `self.agent` through `self.runner.run`.
    """

    def options(self) -> dict[str, Any]:
        """Keyword arguments for the `Agent`, such as `extensions` and `store`. No model."""
        return {}

    def __init__(self) -> None:
        super().__init__()
        self.harness = Harness(self.options)
        self._played: list[Step] = []
        self._listener: tuple[list[AgentEvent], int, Callable[[], None]] | None = None
        self._former: list[tuple[list[AgentEvent], int]] = []
        self._failure: Violation | None = None
        with ExitStack() as on_failure:
            self.runner = on_failure.enter_context(Runner(watched=True))
            self.runner.run(self.harness.open())
            on_failure.pop_all()

    @property
    def agent(self) -> Agent[Any, Any]:
        """The agent. A restart makes a new one."""
        return self.harness.agent

    def teardown(self) -> None:
        """Check that each session still answers a prompt. Close, and check that nothing is left."""
        try:
            with self.runner:
                self.runner.run(self.harness.close(last_prompts=not self._failure))
        except Violation as violation:
            if not self._failure:  # what follows from a failure must not hide it
                self._shrink(violation)
                if not isinstance(violation, Suspicion):
                    raise
        if self._failure:
            self._shrink(self._failure)

    def _shrink(self, failure: Violation) -> None:
        """Raise a short form of a failure. One that needs a rule of yours is left to Hypothesis."""
        search = Search(lambda: Harness(self.options))
        steps = [evolve(step, overlap=False) for step in self._played]
        trial = search.attempt(steps, hurried=True, impatience=impatience_with(failure))
        if short := trial.violation and search.shrunk(trial):
            plays = "".join(f"    machine.play({step!r})\n" for step in short.scenario)
            code = f"    machine = {type(self).__name__}()\n{plays}    machine.teardown()"
            raise Shrunk(short.told(code)) from failure

    def play(self, step: Step, action: Action | None = None, fault: Fault | None = None) -> None:
        """Play one step, with this action and this fault if they are given."""
        step = evolve(step, action=action or step.action, fault=fault or step.fault)
        if step.restart and self._listener:
            self.unsubscribe()
        self._played.append(step)
        try:
            self.runner.run(self.harness.play([step]))
        except Violation as violation:
            self._failure = violation
            raise

    @rule(step=any_step)
    def prompt(self, step: Step) -> None:
        """A run with new input."""
        self.play(step, "prompt")

    @rule(step=any_step)
    def continue_run(self, step: Step) -> None:
        """A run with none."""
        self.play(step, "continue")

    @rule(step=any_step)
    def pause(self, step: Step) -> None:
        """A run that ends with two calls pending."""
        self.play(evolve(step, replies=["approval tool approval"], fault=None), "prompt")

    @rule(step=any_step, is_overtaken=st.booleans())
    def defer(self, step: Step, is_overtaken: bool) -> None:
        """A run that ends awaiting two results. A prompt may overtake them."""
        self.play(evolve(step, replies=["once later later"], fault=None), "prompt")
        if is_overtaken:
            self.play(step, "prompt")

    @rule(step=any_step)
    def end_by_tool(self, step: Step) -> None:
        """A run that a tool ends."""
        self.play(evolve(step, replies=["once ends"]), "prompt")

    @rule(step=any_step, own=st.sampled_from(get_args(Own)))
    def prompt_with_option(self, step: Step, own: Own) -> None:
        """A run with an option of its own."""
        self.play(evolve(step, own=own), "prompt")

    @rule(step=any_step)
    def read_partial_output(self, step: Step) -> None:
        """A run whose caller reads the answer as it grows."""
        self.play(evolve(step, stream="partial"), "prompt")

    @rule(step=any_step, how=st.sampled_from(GOING_BACK))
    def go_back(self, step: Step, how: Action) -> None:
        """Rewind the session, or go on in a fork or a copy of it."""
        self.play(step, how)

    @rule(step=any_step)
    def approve(self, step: Step) -> None:
        """Approve what is pending, and give the results that are awaited."""
        self.play(step, "approve")

    @rule(step=any_step)
    def reject(self, step: Step) -> None:
        """Reject what is pending."""
        self.play(step, "reject")

    @rule(step=any_step, how=st.sampled_from(["approve_first", "reject_first", "edit", "resume"]))
    def decide(self, step: Step, how: Action) -> None:
        """Decide on one pending call, approve with other arguments, or resume with no decision."""
        self.play(step, how)

    @rule(step=any_step)
    def compact(self, step: Step) -> None:
        """Replace the history."""
        self.play(step, "compact")

    @rule(step=any_step, at=moments)
    def cancel(self, step: Step, at: int) -> None:
        """A run whose caller is cancelled."""
        self.play(step, fault=Fault("cancel", at))

    @rule(step=any_step, at=moments)
    def steer(self, step: Step, at: int) -> None:
        """A run that is steered."""
        self.play(step, fault=Fault("steer", at))

    @rule(step=any_step, at=moments)
    def crash(self, step: Step, at: int) -> None:
        """A run whose writes stop reaching the store."""
        self.play(step, fault=Fault("crash", at))

    @rule(step=any_step)
    def restart(self, step: Step) -> None:
        """A run on a new agent, with new parts and the same store."""
        self.play(evolve(step, restart=True))

    @precondition(lambda self: self._listener is None)
    @rule()
    def subscribe(self) -> None:
        """Add a listener."""
        heard: list[AgentEvent] = []
        self._listener = heard, len(self.harness.seen), self.agent.subscribe(heard.append)

    @precondition(lambda self: self._listener is not None)
    @rule()
    def unsubscribe(self) -> None:
        """Remove it."""
        assert self._listener is not None
        (heard, _, unsubscribe), self._listener = self._listener, None
        unsubscribe()
        self._former.append((heard, len(heard)))

    @invariant()
    def listeners_hear_exactly_their_time(self) -> None:
        """A listener gets every event while it is subscribed, and no other."""
        if self._listener is not None:
            heard, since, _ = self._listener
            runs = [seen for seen in self.harness.seen[since:] if seen.agent is self.agent]
            if heard != [event for seen in runs for event in seen.events]:
                raise Law.SUBSCRIBERS.broken("a subscriber missed events")
        if any(len(heard) != count for heard, count in self._former):
            raise Law.SUBSCRIBERS.broken("a subscriber got events after it had unsubscribed")
