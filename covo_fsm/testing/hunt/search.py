"""Choosing stories: first to get anywhere at all, then to break a property there."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import chain, zip_longest
from typing import NamedTuple

from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow
from covo_fsm.messages import ToolCall
from covo_fsm.rules import Call, Matching, Rule
from covo_fsm.rules.observer import selects
from covo_fsm.testing.hunt.game import Game
from covo_fsm.testing.hunt.story import ANSWER, SIGNAL, WORDS, Move, Story, calls_of, with_value
from covo_fsm.testing.hunt.values import Values
from covo_fsm.tools.definition import Tool

# Effort is counted in requests to the model, so that every machine plays the same stories.
EFFORT_TO_EXPLORE, EFFORT_TO_VARY, EFFORT_TO_ATTACK, EFFORT_AT_RANDOM = 3000, 1000, 2500, 800
EFFORT_OF_A_STORY = 3  # for making its agent
RANDOM_STORIES = 120
LONGEST_REPETITION = 100
INTERRUPTIONS: tuple[list[Move], ...] = (
    ["crash", "resume"],
    ["crash"],
    [ANSWER],
    ["restart"],
    ["new session"],
    ["cancel"],
    ["error"],
    ["decline"],
    ["false"],
    ["reject"],
    ["ignore"],
    ["timeout"],
    [ANSWER] * 12,
)


class Way(NamedTuple):
    """A story that has done something new, and where it leaves the model."""

    story: Story
    stage: str | None
    offered: tuple[str, ...]


class Search:
    """Plays stories until one breaks a property.

    Attributes:
        broken: That story's game.
        reached: The stages that were entered, and the tools whose functions returned.
        trouble: The latest refusal or error of each tool.
    """

    def __init__(
        self,
        play: Callable[[Story], Game],
        tools: Sequence[Tool],
        flow: Flow | None,
        properties: Sequence[Rule],
        values: Values,
    ) -> None:
        for rule in (rule for rule in properties if rule.limit > LONGEST_REPETITION):
            raise UsageError(
                f"a hunt repeats a call {LONGEST_REPETITION} times at most, so it could not break "
                f"{rule}: use prove, or a lower limit in the test"
            )
        self.broken: Game | None = None
        self.reached: set[tuple[str, str]] = set()
        self.trouble: dict[str, str] = {}
        self._play = play
        self._tools = {tool.name: tool for tool in reversed(tools)}
        self._edges = flow.edges if flow else ()
        self._properties = properties
        self._values = values
        self._effort = 0
        self._traits: set[object] = set()
        self._good: dict[str, ToolCall] = {}  # for each tool, the first call that succeeded
        self._ways: list[Way] = []

    def run(self) -> None:
        """Search, until something is `broken` or the effort is spent."""
        self._spend(EFFORT_TO_EXPLORE, self._explorations())
        self._spend(EFFORT_TO_VARY, self._forbidden_calls())
        self._spend(EFFORT_TO_VARY, self._repetitions())
        attacks = zip_longest(*map(self._attacks, self._ways_to_attack()))
        self._spend(EFFORT_TO_ATTACK, filter(None, chain.from_iterable(attacks)))
        self._spend(EFFORT_AT_RANDOM, self._random_stories())

    def _spend(self, effort: int, stories: Iterator[Story]) -> None:
        self._effort, played = 0, set()
        while not self.broken and self._effort < effort:
            if (story := next(stories, None)) is None:
                return
            if (key := repr(story)) not in played:
                played.add(key)
                self._try(story)

    def _try(self, story: Story) -> None:
        game = self._play([*story, ANSWER])
        self._effort += game.requests + EFFORT_OF_A_STORY
        if game.violations:
            self.broken = game
        ran = [each for each in game.played.values() if each.outcome in ("returned", "false")]
        good = [each.call for each in ran if each.outcome == "returned"]
        self._good = {call.name: call for call in reversed(good)} | self._good
        self._values.learn(good, game.leaves)
        self.reached |= {("stage", stage) for stage in game.stages}
        self.reached |= {("tool", each.call.name) for each in ran}
        self.trouble |= game.trouble
        traits = {*game.stages, *((e.call.name, e.outcome, e.traits) for e in ran), game.offered[0]}
        if not self._ways or not traits <= self._traits:
            self._traits |= traits
            stage = game.stages[-1] if game.stages else None
            for offered in dict.fromkeys(game.offered):  # in a sub-agent, and back in each caller
                answers = [ANSWER] * game.offered.index(offered)
                self._ways.append(Way([*story, *answers], stage, offered))

    # Getting anywhere

    def _explorations(self) -> Iterator[Story]:
        """From each way found, the newest first: each tool that is on offer, and each signal."""
        yield []
        waiting: list[Way] = []
        known, varied = 0, set[str]()
        while waiting := waiting + self._ways[known:]:
            known, (story, stage, on_offer) = len(self._ways), waiting.pop()
            leaving = [edge for edge in self._edges if edge.source == stage]
            yield from ([*story, SIGNAL + e.trigger] for e in leaving if e.kind == "signal")
            offered = [name for name in on_offer if name in self._tools]
            for name in offered:
                is_hard = name not in varied or name not in self._good
                varied.add(name)
                calls = self._values.calls(self._tools[name]) if is_hard else [self._good[name]]
                yield from ([*story, call] for call in calls)
            # A tool may need several others first.
            staying = set(offered) - {edge.trigger for edge in leaving}
            others = self._good_calls(staying)
            for name in offered if others[1:] else ():
                if name not in self._good:
                    calls = self._values.calls(self._tools[name])
                    yield from ([*story, *others, call] for call in calls[:3])

    def _good_calls(self, names: Collection[str]) -> list[Move]:
        """A call of each tool that has had a good one. A sub-agent makes its own, and answers."""
        moves: list[Move] = []
        for name, call in self._good.items():
            if name in names:
                moves.append(call)
                if agent := self._tools[name].agent:
                    own = {tool.name for tool in agent.tools if tool.agent is None}
                    moves += [*self._good_calls(own), ANSWER]
        return moves

    # Breaking a property

    def _call_of(self, name: str, after: Story) -> ToolCall:
        """A good call of a tool, which agrees with the last call of a story where it can."""
        tool = self._tools[name]
        usual = (self._good.get(name) or self._values.usual(tool)).arguments
        last = [call.arguments for move in after[-1:] for call in calls_of(move)]
        shared = {key: value for each in last for key, value in each.items() if key in usual}
        return self._values.usual(tool, usual | shared)

    def _forbidden_calls(self) -> Iterator[Story]:
        """Each call that a `matching` picks out, in each place that offers its tool."""
        places = {way.offered: way.story for way in reversed(self._ways)}
        for each in dict.fromkeys(each for rule in self._properties for each in rule.tools):
            if each.predicates:
                calls = self._values.selected(self._tools[each.name], partial(_may_select, each))
                ways = [story for offered, story in places.items() if each.name in offered]
                yield from ([*story, call] for call in calls for story in ways)

    def _repetitions(self) -> Iterator[Story]:
        """A way that has led past a limited call, gone again: as it was, and in the other case."""
        limits = (rule for rule in self._properties if rule.kind == "at_most")
        limited = {name for rule in limits for name in rule.tool_names}
        for story, *_ in self._ways:
            calls = [call for move in story for call in calls_of(move) if call.name in limited]
            texts = [v for call in calls for v in call.arguments.values() if isinstance(v, str)]
            if calls:
                yield [*story, *story]
            for text in texts:
                yield [*story, *with_value(story, text, text.swapcase())]

    def _ways_to_attack(self) -> Iterator[Story]:
        """Stories that end in what a property forbids, or that would if they were changed."""
        for rule in self._properties:
            named = set(rule.tool_names)
            for story, *_ in self._ways:
                last = {call.name for move in story[-1:] for call in calls_of(move)}
                if story and not last & named:
                    continue
                if rule.kind == "always":
                    yield story
                for each in rule.tools:
                    times = rule.limit if rule.kind == "at_most" else 1
                    yield [*story, *[self._call_of(each.name, story)] * max(times, 1)]
                if rule.kind == "at_most":  # the way there may have to be gone again
                    yield [*story, *story]

    def _attacks(self, story: Story) -> Iterator[Story]:
        """A story with one thing changed, the changes near its end first."""
        yield story
        for place in reversed(range(len(story))):
            before, move, after = story[:place], story[place], story[place + 1 :]
            yield from ([*before, move, *words, *after] for words in INTERRUPTIONS)
            yield [*before, *after]
            if not isinstance(move, ToolCall):
                continue
            for count in range(1, len(after) + 1) if all(map(calls_of, after)) else ():
                together = [move, *(call for each in after[:count] for call in calls_of(each))]
                yield [*before, together, *after[count:]]
                yield [*before, together[::-1], *after[count:]]
            others = self._values.calls(self._tools[move.name], move.arguments)[1:]
            yield from ([*before, other, *after] for other in others[:8])

    def _random_stories(self) -> Iterator[Story]:
        """Hypothesis draws a way that has been found, and what follows it."""
        import hypothesis
        from hypothesis import strategies as st

        named = [name for rule in self._properties for name in rule.tool_names]
        of_tools = [
            st.sampled_from([self._call_of(name, []), *self._values.calls(tool)[:6]])
            for name, tool in self._tools.items()
            for _ in range(1 + 2 * (name in named))
        ]
        if not of_tools:
            return
        signals = [SIGNAL + edge.trigger for edge in self._edges if edge.kind == "signal"]
        calls = st.sampled_from(of_tools).flatmap(lambda each: each)
        replies = calls | st.lists(calls, min_size=2, max_size=3)
        words = st.sampled_from([*WORDS, *dict.fromkeys(signals)])
        steps = st.lists(st.tuples(replies, st.lists(words, max_size=2)), min_size=1, max_size=5)
        stories: list[Story] = []

        @hypothesis.settings(
            max_examples=RANDOM_STORIES,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate],
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(st.sampled_from([way.story for way in self._ways]), steps)
        def draw(way: Story, steps: list[tuple[Move, list[str]]]) -> None:
            stories.append([*way, *(move for reply, words in steps for move in (reply, *words))])

        draw()
        yield from stories


def _may_select(matching: Matching, call: Call) -> bool:
    try:
        return selects((matching,), call)
    except Exception:  # it needs a run, for its `deps`
        return True
