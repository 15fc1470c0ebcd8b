"""What stands behind a context: a run, or one call of `invoke_tool`."""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from covo_fsm._support.slots import Slots
from covo_fsm.errors import UsageError
from covo_fsm.machine.events import Entry
from covo_fsm.machine.lifecycle import Handler
from covo_fsm.messages import NO_USAGE, AssistantMessage, Message, Prompt
from covo_fsm.model import Provider
from covo_fsm.sessions.records import Record
from covo_fsm.sessions.session import Session
from covo_fsm.spending import Spend


class Caller(NamedTuple):
    """A call that is running. Any run that its tool starts is a sub-agent's."""

    host: "Host"
    call_id: str
    may_overlap: bool
    known_as: str


CALLER: ContextVar[Caller | None] = ContextVar("covo_fsm_caller", default=None)


class PassedDown(NamedTuple):
    """What a run's sub-agents must obey. See `RunContext.pass_down`."""

    hook: object
    guard: Callable[[Any], object] | None
    middleware: Callable[[Any, Any], Any] | None


class Aside(NamedTuple):
    """A hook's own request to a model. See `RunContext.ask_model`."""

    messages: Sequence[Message]
    system_prompt: str
    models: Sequence[Provider]
    purpose: str
    transformed: bool


class Host:
    """The facts that contexts show, and what they can ask for. This bare one has no run."""

    entry: Entry | None = None
    model: Provider | None = None
    turn = 0
    usage = NO_USAGE

    def __init__(self, session: Session, deps: Any, agent_id: int) -> None:
        self.session = session
        self.deps = deps
        self.agent_id = agent_id
        self.run_id = os.urandom(16).hex()
        self.spent: list[Spend] = []
        self.has_ended = False
        self.is_closing = False  # its agent is
        caller = CALLER.get()
        is_late = caller is not None and caller.host.has_ended
        if is_late and session.id is not None:  # a conversation of its own, begun after the call
            caller = None
        self.caller = None if is_late else caller
        passed_down = caller.host.passed_down if caller else ()
        self.passed_down: list[PassedDown] = [p for p in passed_down if not (is_late and p.hook)]
        # The rules that bind it, by the host whose session remembers for them.
        self.rulebooks: dict[Host, Any] = caller.host.rulebooks if caller else {}
        self.memory_prefix = ""  # of its own rules' names, if a caller's session remembers for them
        self.with_effects: set[str] = set()  # calls that say so, or whose sub-agent has run a tool

    @cached_property
    def alone(self) -> Slots:
        """Held by a tool that must run alone. Sub-agents that run side by side share it."""
        return (
            self.caller.host.alone if self.caller and self.caller.may_overlap else Slots(lambda: 1)
        )

    def keeper(self) -> "Host":
        """The run whose session outlasts this one. A sub-agent's own ends with its call."""
        host = self
        while host.caller and (host.session.id is None or host.session.is_scratch):
            host = host.caller.host
        return host

    @property
    def phase(self) -> Any:
        """The context of the phase whose edge was taken last."""
        return None

    @property
    def given(self) -> dict[str, Any]:
        """See `RunContext.given`."""
        return {}

    @property
    def is_stopping(self) -> bool:
        """Whether no more tools may start."""
        return False

    @property
    def is_shutting_down(self) -> bool:
        """Whether it is being stopped because its agent closes, or its event loop."""
        return self.is_closing or (self.caller is not None and self.caller.host.is_shutting_down)

    def spend(self, *requests: Spend) -> None:
        for each in requests:
            self.usage += each.usage
        self.spent += requests
        self.session.spent += requests

    def emit(self, name: str, data: Any) -> None:
        """With no run, no one listens."""

    def update(self, call_id: str, name: str, data: Any) -> None:
        """With no run, no one listens."""

    async def save_state(self) -> None:
        """With no run, nothing is stored."""

    async def remember(self, news: Callable[[], Sequence[Record]]) -> None:
        """Commit what `news` gives, with no other change between the two. Any loop may ask."""
        await self.session.commit(*news())

    async def as_stored(self, message: Message) -> Message | None:
        """A sub-agent's message as the persist hooks leave it, or `None` if they refuse it."""
        return message

    def cancelled_from_outside(self, cancellation: BaseException) -> None:
        """With no run, the cancellation is simply the caller's."""

    def subscribe(self, handler: Handler) -> Callable[[], None]:
        raise _no_run("subscribe to")

    def steer(self, prompt: Prompt) -> None:
        raise _no_run("steer")

    def abort(self, error: BaseException) -> None:
        raise _no_run("stop")

    async def replace_history(self, messages: Sequence[Message]) -> None:
        raise _no_run("replace the history of")

    async def transform(self, messages: Sequence[Message]) -> Sequence[Message]:
        raise _no_run("transform messages for")

    async def ask_model(self, aside: Aside) -> AssistantMessage:
        raise _no_run("ask a model in")


def _no_run(action: str) -> UsageError:
    return UsageError(f"invoke_tool has no run to {action}")
