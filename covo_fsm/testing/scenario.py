"""A conversation with faults in it, as data that prints as the code that makes it."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args

from attrs import evolve, fields, frozen

Action = Literal[
    "prompt",
    "continue",
    "resume",
    "approve",
    "approve_first",
    "edit",
    "reject",
    "reject_first",
    "compact",
]
Place = Literal["event", "hook", "store", "tool", "model"]
EventFault = Literal[
    "cancel", "cancel_twice", "leave", "subscriber", "crash", "steer", "listen", "emit"
]
HookFault = Literal["deny", "ask", "error", "stop", "abort"]
Kind = EventFault | HookFault

ACTIONS: tuple[Action, ...] = get_args(Action)
PLACES: tuple[Place, ...] = get_args(Place)
KINDS: tuple[Kind, ...] = get_args(EventFault) + get_args(HookFault)

# The words that a reply is written in. Content words may stand side by side; an ending comes last.
CALL_WORDS = ("tool", "once", "sync", "approval", "failing", "complains", "huge", "image")
BAD_CALL_WORDS = ("invalid", "mistyped", "unknown")
CONTENT_WORDS = ("text", *CALL_WORDS, *BAD_CALL_WORDS, "own", "refused", "oversize")
ENDING_WORDS = ("cut", "filtered", "refusal", "silence", "retryable", "fatal", "empty")


def _as_code(data: Any) -> str:
    given = ((f.name, getattr(data, f.name), f.default) for f in fields(type(data)))
    changed = (f"{name}={value!r}" for name, value, default in given if value not in (default, []))
    return f"{type(data).__name__}({', '.join(changed)})"


@frozen(repr=False)
class Fault:
    """Something that happens to a run.

    Args:
        kind: The caller is cancelled (`cancel`, `cancel_twice`); the consumer leaves (`leave`); a
            subscriber raises (`subscriber`); the process dies (`crash`); steering, a listener or a
            custom event arrives (`steer`, `listen`, `emit`). Or a hook denies (`deny`), asks for
            approval (`ask`), raises (`error`), or stops the run as cancelled (`stop`) or as failed
            (`abort`).
        at: The number of the point at which it happens, from 0.
        place: What `at` counts: events, calls of the kit's hooks, writes to the store, runs of the
            kit's async tools, or replies. By default the first group of kinds counts events, and
            the second hook calls.
    """

    kind: Kind
    at: int
    place: Place | None = None

    __repr__ = _as_code

    @property
    def where(self) -> Place:
        """The place, or else the usual one for this kind."""
        return self.place or ("hook" if self.kind in get_args(HookFault) else "event")


def can_strike(kind: Kind, phase: str) -> bool:
    """Whether a fault can happen in this hook phase; "" stands for any other place."""
    needs = {"deny": ("before_", "check_"), "ask": ("before_tool",)}
    return phase.startswith(needs.get(kind, ""))


@frozen(repr=False)
class Step:
    """One run.

    Args:
        action: How it starts. `resume` brings no decision, `approve_first` and `reject_first`
            bring one, and `edit` approves with other arguments.
        session: The name of its session.
        replies: What the model does, as words for each reply; after them it answers. `text` is
            text. `tool`, `once` and `sync` are calls that work, and only the first is idempotent.
            `approval` pauses, `failing` raises, `complains` raises `ToolError`, `huge` returns more
            than the model has room for, and `image` a picture that it refuses. `invalid`,
            `mistyped` and `unknown` cannot run. `own` calls up to 20 of your tools, and `all`
            every one. `refused` and `oversize` make the step's prompt one that the model never
            takes. `cut`, `filtered`, `refusal`, `silence`, `retryable`, `fatal` and `empty` end
            the reply badly.
        fault: What goes wrong: one fault, or a list.
        overlap: Whether it runs at the same time as the step before it.
        stream: Whether its caller reads the events, or only awaits the result.
        parallel: Its `max_parallel_tools`, if not the agent's.
        upgraded: Whether it has a later version of the kit's tools, which have another default and
            need no approval.
    """

    action: Action = "prompt"
    session: str = "a"
    replies: Sequence[str] = ()
    fault: Fault | Sequence[Fault] | None = None
    overlap: bool = False
    stream: bool = True
    parallel: int | None = None
    upgraded: bool = False

    __repr__ = _as_code

    @property
    def faults(self) -> Sequence[Fault]:
        """Its faults, however many."""
        return [self.fault] if isinstance(self.fault, Fault) else self.fault or ()


Scenario = Sequence[Step]


def simpler(scenario: Scenario) -> Iterator[Scenario]:
    """The scenarios that are one change simpler, the boldest changes first."""
    steps = list(scenario)
    for index in range(len(steps) if len(steps) > 1 else 0):
        yield steps[:index] + steps[index + 1 :]
    for index, step in enumerate(steps):
        for other in _simpler_steps(step):
            yield [*steps[:index], other, *steps[index + 1 :]]


def _simpler_steps(step: Step) -> Iterator[Step]:
    for name in ("fault", "overlap", "stream", "parallel", "upgraded"):
        if (plain := evolve(step, **{name: getattr(Step(), name)})) != step:
            yield plain
    if not isinstance(step.fault, Fault):
        for dropped in range(len(step.faults)):
            others = [*step.faults[:dropped], *step.faults[dropped + 1 :]]
            yield evolve(step, fault=others[0] if len(others) == 1 else others)
    replies = list(step.replies)
    for index, reply in enumerate(replies):
        words = reply.split()
        for dropped in range(len(words)):
            rest = " ".join(words[:dropped] + words[dropped + 1 :])
            shorter = evolve(
                step, replies=[*replies[:index], *[rest][: bool(rest)], *replies[index + 1 :]]
            )
            yield shorter
            if isinstance(step.fault, Fault):  # in a shorter run, the same moment comes earlier
                for at in range(step.fault.at):
                    yield evolve(shorter, fault=evolve(step.fault, at=at))
