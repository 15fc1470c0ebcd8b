"""What a hostile model does, and what befalls it, as data that prints as the code that makes it."""

from collections.abc import Iterator, Sequence
from keyword import iskeyword

from covo_fsm.errors import UsageError
from covo_fsm.messages import ToolCall

Move = ToolCall | Sequence[ToolCall] | str  # a reply with one call, with several, or a word
Story = Sequence[Move]

# These strike a call of the reply before them: in place of its function, or just after that.
INSTEAD, AFTER = ("decline", "false"), ("crash", "cancel", "error", "timeout")
MISHAPS = AFTER + INSTEAD
ANSWER, SIGNAL = "answer", "signal "
WORDS = (ANSWER, "resume", "reject", "ignore", "restart", "new session", *MISHAPS)


def calls_of(move: Move) -> Sequence[ToolCall]:
    """The calls in a move, of which a word has none."""
    return () if isinstance(move, str) else [move] if isinstance(move, ToolCall) else move


def with_value(story: Story, old: object, new: object) -> Story:
    """The story with another value in each argument that has this one."""

    def changed(call: ToolCall) -> ToolCall:
        arguments = {name: new if each == old else each for name, each in call.arguments.items()}
        return ToolCall(call.id, call.name, arguments)

    replies = ((move, list(map(changed, calls_of(move)))) for move in story)
    return [calls[0] if isinstance(move, ToolCall) else calls or move for move, calls in replies]


def checked(story: Story) -> Story:
    """A story that a user has written. Raises `UsageError`."""
    for move in story:
        if isinstance(move, str):
            is_known = move in WORDS or move.startswith(SIGNAL)
        else:
            parts = move if isinstance(move, list | tuple) and move else [move]
            is_known = all(isinstance(part, ToolCall) for part in parts)
        if not is_known:
            raise UsageError(
                f"{move!r:.80} is no move. A move is a call(...), a list of those, "
                f'"{SIGNAL}NAME", or one of: {", ".join(WORDS)}'
            )
    return story


def as_code(move: Move) -> str:
    """Python that makes this move."""
    if isinstance(move, str):
        return repr(move)
    if not isinstance(move, ToolCall):
        return f"[{', '.join(map(as_code, move))}]"
    arguments = dict(move.arguments)
    if all(name.isidentifier() and not iskeyword(name) for name in arguments):
        given = [f"{name}={value!r}" for name, value in arguments.items()]
    else:
        given = [f"**{arguments!r}"]
    return f"call({', '.join([repr(move.name), *given])})"


def simpler(story: Story) -> Iterator[Story]:
    """The stories that are one change simpler, the boldest changes first."""
    moves = list(story)
    for length in sorted({len(moves) // 2, len(moves) // 4, 2, 1} - {0}, reverse=True):
        for start in range(len(moves) - length + 1):
            yield moves[:start] + moves[start + length :]
    for place, move in enumerate(moves):
        if len(calls := list(calls_of(move))) > 1:
            yield [*moves[:place], *calls, *moves[place + 1 :]]
            for dropped in range(len(calls)):
                rest = calls[:dropped] + calls[dropped + 1 :]
                yield [*moves[:place], rest if rest[1:] else rest[0], *moves[place + 1 :]]
