"""A conversation with faults in it, as data that prints as the code that makes it."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, Literal, TypeVar, get_args

from attrs import evolve, fields, frozen

from covo_fsm.messages import ToolCall

T = TypeVar("T")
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
    "rewind",
    "fork",
    "copy",
]
Own = Literal["tools", "choose_tools", "system_prompt", "output_type", "max_turns"]
Place = Literal["event", "hook", "store", "tool", "model", "wait"]
EventFault = Literal[
    "cancel", "cancel_twice", "leave", "subscriber", "crash", "steer", "listen", "emit"
]
HookFault = Literal["deny", "ask", "error", "stop", "abort"]
Kind = EventFault | HookFault
Word = str | ToolCall
Reply = Word | Sequence[Word]

GOING_BACK: tuple[Action, ...] = ("rewind", "fork", "copy")
ACTIONS: tuple[Action, ...] = tuple(each for each in get_args(Action) if each not in GOING_BACK)
KINDS: tuple[Kind, ...] = get_args(EventFault) + get_args(HookFault)

# The words that a reply is written in. Content words may stand side by side; an ending comes last.
CALL_WORDS = ("tool", "once", "sync", "approval", "failing", "complains", "huge", "image")
RARE_CALL_WORDS = ("later", "ends")  # most applications have no such tool, so no check plays them
BAD_CALL_WORDS = ("invalid", "mistyped", "unknown")
CONTENT_WORDS = ("text", *CALL_WORDS, *BAD_CALL_WORDS, "own", "any", "refused", "oversize")
ENDING_WORDS = ("cut", "filtered", "refusal", "silence", "retryable", "fatal", "empty")


def words_of(reply: Reply) -> list[Word]:
    """The words and the calls of a reply, one by one."""
    pieces = [reply] if isinstance(reply, str | ToolCall) else reply
    return [
        word for piece in pieces for word in (piece.split() if isinstance(piece, str) else [piece])
    ]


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
        place: What `at` counts: events, calls of the kit's hooks, writes to the store, runs of
            tools, replies, or the times that the run waits. By default the first group of kinds
            counts events, and the second hook calls.
    """

    kind: Kind
    at: int
    place: Place | None = None

    __repr__ = _as_code

    @property
    def where(self) -> Place:
        """The place, or else the usual one for this kind."""
        return self.place or ("hook" if self.kind in get_args(HookFault) else "event")


def can_strike(kind: Kind, place: Place, name: str) -> bool:
    """Whether a fault can happen at a point. That of a hook is named for its phase."""
    if place == "wait":
        return kind in ("cancel", "cancel_twice")
    needs = {"deny": ("before_", "check_"), "ask": ("before_tool",)}
    return kind not in needs or (place == "hook" and name.startswith(needs[kind]))


@frozen(repr=False)
class Step:
    """One run.

    Args:
        action: How it starts. `resume` brings no decision, `approve_first` and `reject_first`
            bring one, and `edit` approves with other arguments. `fork` and `copy` move the
            conversation to a new session, and continue there.
        session: The name of its session. With `None`, it is a plain run that has none.
        replies: What the model does, as words for each reply; after them it answers. `text` is
            text, `tool` and `approval` call tools of the kit's, `own` calls yours, and so does a
            tool's name or a `call(...)`. docs/testing.md has all the words.
        fault: What goes wrong: one fault, or a list.
        overlap: Whether it runs at the same time as the step before it.
        stream: Whether its caller reads the events, or only awaits the result. With `"partial"`,
            it reads `partial_output()`.
        parallel: Its `max_parallel_tools`, if not the agent's.
        upgraded: Whether it has a later version of the kit's tools, which have another default and
            need no approval.
        prompt: The name of a sample, such as `picture` or `long`, or else the prompt itself.
        restart: Whether the agent is closed first, and a new one made on the same store.
        stage: A stage of the flow, in which `set_stage` first puts the session.
        before: The index that `rewind`, `fork` and `copy` go back to, or to the nearest before it.
        own: An option for which the run has a value of its own.
    """

    action: Action = "prompt"
    session: str | None = "a"
    replies: Sequence[Reply] = ()
    fault: Fault | Sequence[Fault] | None = None
    overlap: bool = False
    stream: bool | Literal["partial"] = True
    parallel: int | None = None
    upgraded: bool = False
    prompt: str = ""
    restart: bool = False
    stage: str | None = None
    before: int = 0
    own: Own | None = None

    __repr__ = _as_code

    @property
    def faults(self) -> Sequence[Fault]:
        """Its faults, however many."""
        return [self.fault] if isinstance(self.fault, Fault) else self.fault or ()


Scenario = Sequence[Step]


def simpler(scenario: Scenario) -> Iterator[Scenario]:
    """The scenarios that are one change simpler, the boldest changes first."""
    steps = list(scenario)
    yield from _shorter(steps)
    for index, step in enumerate(steps):
        for other in _simpler_steps(step):
            yield [*steps[:index], other, *steps[index + 1 :]]


def _shorter(things: list[T]) -> Iterator[list[T]]:
    """The list without one half, then without a quarter, and so on. It is never empty."""
    size = len(things)
    while size := size // 2:
        for start in range(0, len(things), size):
            yield things[:start] + things[start + size :]


def _simpler_steps(step: Step) -> Iterator[Step]:
    for name in (
        "fault",
        "overlap",
        "stream",
        "parallel",
        "upgraded",
        "prompt",
        "restart",
        "action",
        "before",
        "own",
    ):
        if (plain := evolve(step, **{name: getattr(Step(), name)})) != step:
            yield plain
    if not isinstance(step.fault, Fault):
        for dropped in range(len(step.faults)):
            others = [*step.faults[:dropped], *step.faults[dropped + 1 :]]
            yield evolve(step, fault=others[0] if len(others) == 1 else others)
    replies = list(step.replies)
    fewer: list[list[Reply]] = [*[[]] * bool(replies), *_shorter(replies)]
    for index, reply in enumerate(replies):
        for words in _shorter(words_of(reply)):
            is_text = all(isinstance(word, str) for word in words)
            rest = " ".join(map(str, words)) if is_text else words
            fewer.append([*replies[:index], rest, *replies[index + 1 :]])
    yield from (evolve(step, replies=each) for each in fewer)
    if isinstance(step.fault, Fault):  # in a shorter run, the same moment comes earlier
        for each, at in product(fewer, range(step.fault.at)):
            yield evolve(step, replies=each, fault=evolve(step.fault, at=at))
