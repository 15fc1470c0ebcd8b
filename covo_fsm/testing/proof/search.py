"""Finding a path to a goal, among more states than could ever be listed.

Twenty rules make a million states in each stage, but few of them bear on one goal. So a search
begins by leaving all counters out, which only adds paths: if it finds none, there is none. If it
finds one that a rule refuses, that rule's counter is taken in, and the search begins again.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from operator import le
from typing import NamedTuple

from covo_fsm.testing.proof.goals import MET, Breach, Reach
from covo_fsm.testing.proof.world import Counter, Move, Place, World

Goal = Breach | Reach
Path = list[Move]


class TooLarge(Exception):
    """A budget is spent."""


class Budget:
    """Steps of work, which unlike seconds are the same on every machine."""

    def __init__(self, steps: int) -> None:
        self._left = steps

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooLarge


class _State(NamedTuple):
    place: Place
    progress: int  # the goal's number
    counts: tuple[int, ...]


class _Node(NamedTuple):
    state: _State
    move: Move | None = None
    before: "_Node | None" = None

    def path(self) -> Path:
        moves, node = [], self
        while node.move and node.before:
            moves.append(node.move)
            node = node.before
        return moves[::-1]


class _Step(NamedTuple):
    """A move, with each counter as its place in a state's `counts`."""

    move: Move
    is_minded: bool
    needs: tuple[tuple[int, int], ...]
    adds: tuple[tuple[int, int], ...]  # each with its highest count
    clears: tuple[int, ...]


class _View:
    """The world with only some of its counters."""

    def __init__(self, world: World, goal: Goal, counters: Sequence[Counter], budget: Budget):
        counts = tuple(map(_first_count, counters))
        self.start = _Node(_State(world.start, goal.at_start(world.start), counts))
        self.budget = budget
        self._world = world
        self._goal = goal
        self._index = {counter: place for place, counter in enumerate(counters)}
        self._steps: dict[Place, list[_Step]] = {}

    def following(self, node: _Node) -> Iterator[_Node]:
        place, progress, counts = node.state
        if place not in self._steps:
            self._steps[place] = self._steps_from(place)
        self.budget.spend(len(self._steps[place]))
        for move, is_minded, needs, adds, clears in self._steps[place]:
            if needs and any(counts[index] >= limit for index, limit in needs):
                continue
            changed = list(counts)
            for index, highest in adds:
                changed[index] = min(changed[index] + 1, highest)
            for index in clears:
                changed[index] = 0
            further = self._goal.after(progress, move) if is_minded else progress
            yield _Node(_State(move.dest, further, tuple(changed)), move, node)

    def _steps_from(self, place: Place) -> list[_Step]:
        index, highest, steps = self._index, self._world.highest, []
        self.budget.spend(len(moves := self._world.moves(place)))
        for move in moves:
            is_minded = self._goal.minds(move)
            clears = tuple(index[c] for c in move.clears if c in index) if move.clears else ()
            if is_minded or clears or move.dest != place:  # nothing else can help
                needs = tuple((index[c], limit) for c, limit in move.needs if c in index)
                adds = tuple((index[c], highest[c]) for c in move.adds if c in index)
                steps.append(_Step(move, is_minded, needs, adds, clears))
        return steps


def any_path(world: World, goal: Goal, budget: Budget) -> Path | None:
    """A path to the goal, if there is any. Raises `TooLarge`."""
    return _refining(_greedily, world, goal, budget)


def shortest_path(world: World, goal: Goal, budget: Budget) -> Path:
    """A shortest one, to a goal that has one. Raises `TooLarge`."""
    return _refining(_breadth_first, world, goal, budget) or []


def _refining(
    search: Callable[[_View], Path | None], world: World, goal: Goal, budget: Budget
) -> Path | None:
    counters: list[Counter] = []
    while (path := search(_View(world, goal, counters, budget))) is not None:
        if not (refusing := _refusing(path)):
            return path
        counters += refusing
    return None


def _greedily(view: _View) -> Path | None:
    """A state whose counts are all as low can do all that another can, so the lowest go first."""
    lowest: defaultdict[object, set[tuple[int, ...]]] = defaultdict(set)
    order = count()
    queue: list[tuple[int, int, _Node]] = []
    found: Iterator[_Node] = iter([view.start])
    while True:
        for node in found:
            place, progress, counts = node.state
            if progress == MET:
                return node.path()
            rivals = lowest[place, progress]
            if counts in rivals:
                continue
            view.budget.spend(len(rivals))
            if not any(all(map(le, rival, counts)) for rival in rivals):
                rivals -= {rival for rival in rivals if all(map(le, counts, rival))}
                rivals.add(counts)
                heapq.heappush(queue, (sum(counts), next(order), node))
        if not queue:
            return None
        node = heapq.heappop(queue)[2]
        is_outdone = node.state.counts not in lowest[node.state[:2]]
        found = iter(()) if is_outdone else view.following(node)


def _breadth_first(view: _View) -> Path | None:
    seen, queue = {view.start.state}, deque([view.start])
    while queue:
        for node in view.following(queue.popleft()):
            if node.state.progress == MET:
                return node.path()
            if node.state not in seen:
                seen.add(node.state)
                queue.append(node)
    return None


def _first_count(counter: Counter) -> int:
    return int(counter[1] == "only")


def _refusing(path: Path) -> list[Counter]:
    """The counters that stand in a path's way."""
    counts: dict[Counter, int] = {}
    found = {}
    for move in path:
        for counter, limit in move.needs:
            if counts.get(counter, _first_count(counter)) >= limit:
                found[counter] = True
        counts |= {counter: counts.get(counter, 0) + 1 for counter in move.adds}
        counts |= dict.fromkeys(move.clears, 0)
    return list(found)


def tightened(world: World, goal: Goal, path: Path) -> Path:
    """A path without those moves and detours that it can do without."""
    for start in reversed(range(len(path))):
        place = path[start - 1].dest if start else world.start
        for end in reversed(range(start + 1, len(path))):
            if path[end - 1].dest == place and _meets(world, goal, path[:start] + path[end:]):
                path = path[:start] + path[end:]
                break
    return path


def _meets(world: World, goal: Goal, path: Path) -> bool:
    progress = goal.at_start(world.start)
    for move in path:
        if progress != MET and goal.minds(move):
            progress = goal.after(progress, move)
    return progress == MET and not _refusing(path)
