"""What the kit observes of runs and sessions. The laws are checked on this alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from attrs import define, evolve, field

from covo_fsm.agent import Agent
from covo_fsm.hooks.contexts import RunContext
from covo_fsm.machine.events import AgentEvent, HistoryAppend, HistoryReplace
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest
from covo_fsm.result import Decision, PendingCall, RunResult, SessionView, Status
from covo_fsm.spending import Spend
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.scenario import Action, Kind, Place, Step
from covo_fsm.tools.definition import Tool

E = TypeVar("E")
Arguments = dict[str, Any]

SECRET = "kit-secret"  # in the text of an exception that the model must not see
BROKEN = "kit-broken"  # in the text of a reply that must not be stored
COUNT = "kit_calls"  # the key in `state` that the kit's tools count under, if it is alone


@define
class SessionLog:
    """What is remembered of a session from run to run. Each call of a kit's tool has a note."""

    id: str
    marker: str  # a word that is in all the input of this session, and in none of another's
    notes: set[str] = field(factory=set)
    unrunnable: set[str] = field(factory=set)  # the notes of invalid calls, and of broken replies
    ran: Counter[str] = field(factory=Counter)  # by note
    # The calls that were ever pending, by id, each with the arguments that it is approved for.
    approved: dict[str, list[Arguments]] = field(factory=dict)
    steered: list[str] = field(factory=list)
    offered: list[Message] = field(factory=list)  # to the first persist hook
    # The lists and dicts that were in its state, by id, each as it was at the end of its run.
    containers: dict[int, tuple[object, str]] = field(factory=dict)
    origins: dict[str, set[str]] = field(factory=dict)  # the calls that gave each result
    may_lack_steering: bool = False  # since a write was lost, or the session went back
    given: list[str] = field(factory=list)  # the results for deferred calls
    # Those that were taken and are not yet stored, each with whether no hook may have refused it.
    owed: dict[str, bool] = field(factory=dict)
    stored_count: int | None = None  # `COUNT`, as of the latest write
    counts: dict[int, int | None] = field(factory=dict)  # the same before each message, by index


@define
class HookCall:
    """A call of the kit's `outer` hook, which comes before the user's, or its `inner` one."""

    probe: str
    phase: str
    context: RunContext[Any]
    status: Status | None
    subject: Any  # the context's prompt, request or message at that moment, if it has one
    has_returned: bool = False
    has_raised: bool = False  # on cue


class Point(NamedTuple):
    """A moment at which a fault can come. `name` is a phase, or the type of an event."""

    place: Place
    name: str
    subject: str

    def __str__(self) -> str:
        name = f"{self.name} of {self.subject}" if self.subject else self.name
        return {
            "event": f"at the event {name}",
            "hook": f"in {name}",
            "store": f"at the write after {name}",
            "tool": f"while {self.subject} ran",
            "model": "as the model's reply was about to end",
            "wait": f"while the run was waiting, after {name}",
        }[self.place]


@define
class Sent:
    """A request of the conversation, as the model got it."""

    request: ModelRequest
    events_before: int
    turn: int


@define
class Seen:
    """All that was observed of one run.

    Attributes:
        is_alone: Whether the agent has no part of the user's that could steer a run, so that all
            that happens is the kit's doing or the engine's.
        is_transformed: Whether an extension of the user's changes what is sent.
        tools: All that the run has had, by name.
        counts: By the number of events before a write, the `COUNT` that was stored until then.
        copies: The events again, from the subscriber that brings faults, and from one after it.
        points: The points that were reached in each place.
        struck: The faults that came, each with its point.
        causes: The errors that the kit has raised and that end the run, in order.
        stopped_at: How many events there were when the run was first told to stop.
        arrivals: The ids, names and arguments of calls, as they reached the outermost middleware.
        returned: What came back out of that, by call id.
        found: What was found while the run was under way.
    """

    step: Step
    session: SessionLog
    agent: Agent[Any, Any]
    is_alone: bool
    is_transformed: bool
    view_before: SessionView
    tools: dict[str, Tool]
    decisions: dict[str, Decision] | None = None

    events: list[AgentEvent] = field(factory=list)
    copies: tuple[list[AgentEvent], list[AgentEvent]] = field(factory=lambda: ([], []))
    read: list[AgentEvent] = field(factory=list)
    partial_outputs: list[Any] = field(factory=list)
    counts: dict[int, int | None] = field(factory=dict)
    snapshots: list[AgentEvent] = field(factory=list)
    sent: list[Sent] = field(factory=list)
    open_replies: int = 0
    metered: int = 0  # requests whose usage was reported
    hook_calls: list[HookCall] = field(factory=list)
    arrivals: list[tuple[str, str, Arguments]] = field(factory=list)
    returned: dict[str, Any] = field(factory=dict)
    found: list[Violation] = field(factory=list)

    points: defaultdict[Place, list[Point]] = field(factory=lambda: defaultdict(list))
    struck: list[tuple[Kind, Point]] = field(factory=list)
    causes: list[BaseException] = field(factory=list)
    stopped_at: int | None = None
    was_cancelled: bool = False
    has_left: bool = False
    has_lost_writes: bool = False

    result: RunResult[Any] | None = None
    error: BaseException | None = None
    stored: Sequence[Message] = ()
    pending: Sequence[PendingCall] = ()
    state: dict[str, Any] = field(factory=dict)
    spent: Sequence[Spend] = ()

    @property
    def before(self) -> Sequence[Message]:
        """The history that the run began with."""
        return self.view_before.messages

    @property
    def pending_before(self) -> Sequence[PendingCall]:
        """The calls that were pending then."""
        return self.view_before.pending

    @property
    def action(self) -> Action:
        """How the run starts. A new session can only be prompted."""
        if not self.before:
            return "prompt"
        return "continue" if self.step.action in ("fork", "copy") else self.step.action

    @property
    def is_errand(self) -> bool:
        """Whether it is a run with no turns."""
        return self.action in ("compact", "rewind")

    @property
    def went_well(self) -> bool:
        """Whether the run and all in it completed, with no call skipped."""
        ends = [getattr(event, "status", getattr(event, "reason", None)) for event in self.events]
        return self.result is not None and set(ends) <= {None, "completed"}

    @cached_property
    def sent_text(self) -> str:
        """All that the model was sent, with each message and each tool once."""
        requests = [sent.request for sent in self.sent]
        parts = {id(part): part for each in requests for part in (*each.messages, *each.tools)}
        rest = [evolve(request, messages=(), tools=()) for request in requests]
        return repr([*(getattr(part, "description", part) for part in parts.values()), *rest])

    def of_type(self, kind: type[E]) -> list[E]:
        """The events of one class."""
        return [event for event in self.events if isinstance(event, kind)]

    def passed(self, probe: str, phase: str) -> list[HookCall]:
        """One probe's calls in one phase, that returned."""
        return [
            call
            for call in self.hook_calls
            if call.phase == phase and call.probe == probe and call.has_returned
        ]

    def history(self, events: int | None = None) -> list[Message]:
        """The history after so many events, or after all, going by the events."""
        messages = list(self.before)
        for event in self.events[:events]:
            if isinstance(event, HistoryAppend):
                messages.append(event.message)
            elif isinstance(event, HistoryReplace):
                messages = list(event.messages)
        return messages
