"""What a component keeps on itself. The kit looks, and changes nothing."""

import asyncio
import dis
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from types import CodeType, FunctionType, MemberDescriptorType, MethodType
from typing import Any
from unittest.mock import patch

from covo_fsm.hooks.contexts import current_run
from covo_fsm.testing.laws import Violation, is_theirs
from covo_fsm.tools.definition import Tool

CONTAINERS = (dict, list, tuple, set, frozenset, deque)
LOCKS = (asyncio.Lock, type(threading.Lock()))
ROOM, HOLDERS = "the room in", "the number of holders of"  # a semaphore, and a lock
MOST_ITEMS, MOST_THINGS, DEEPEST = 30, 1000, 8  # of a container, the latest items are looked into


@lru_cache(1024)
def _their_classes(kind: type) -> list[type]:
    """A class and its bases, as far as the user wrote them."""
    return [
        base
        for base in kind.__mro__
        if any(type(f) is FunctionType and is_theirs(f.__code__) for f in vars(base).values())
    ]


def _inside(path: str, thing: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(thing, CONTAINERS):
        items = list(thing.values() if isinstance(thing, dict) else thing)[-MOST_ITEMS:]
        yield from ((f"{path}[...]", item) for item in items)
    elif isinstance(thing, Tool | partial):
        yield from ((path, part) for part in (thing.func, *getattr(thing, "args", ())))
    elif isinstance(thing, MethodType):
        yield type(thing.__self__).__name__, thing.__self__
    elif isinstance(thing, FunctionType) and is_theirs(code := thing.__code__):
        for name, cell in zip(code.co_freevars, thing.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                yield name, cell.cell_contents
        yield from ((n, thing.__globals__[n]) for n in code.co_names if n in thing.__globals__)
    kind: Any = type(thing)
    for base in _their_classes(kind):
        for name, value in [*vars(base).items(), *getattr(thing, "__dict__", {}).items()]:
            if isinstance(value, MemberDescriptorType):
                value = getattr(thing, name, None)
            if name in ("__call__", "__init__") or not name.startswith("__"):
                yield f"{kind.__name__}.{name}", value


def walk(parts: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """All that named parts can reach: attributes, items, closures and globals, each with a path."""
    waiting, met = deque((path, part, 0) for path, part in parts), set[int]()
    while waiting and len(met) < MOST_THINGS:
        path, thing, depth = waiting.popleft()
        if isinstance(thing, int | float):
            yield path, thing
        elif id(thing) not in met and not isinstance(thing, str | None):
            met.add(id(thing))
            yield path, thing
            if depth < DEEPEST:
                waiting += ((*inner, depth + 1) for inner in _inside(path, thing))


def levels(parts: Iterable[tuple[str, Any]]) -> Counter[str]:
    """Each count, size, lock and semaphore in some parts, as a number by its path."""
    found: Counter[str] = Counter()
    for path, thing in walk(parts):
        if isinstance(thing, int | float):
            found[path] += thing  # type: ignore[assignment]
        elif isinstance(thing, CONTAINERS):
            found[f"the size of {path}"] += len(thing)
        elif isinstance(thing, asyncio.Queue | queue.Queue | queue.SimpleQueue):
            found[f"the size of {path}"] += thing.qsize()
        elif isinstance(thing, asyncio.Semaphore | threading.Semaphore):
            found[f"{ROOM} {path}"] += thing._value
        elif isinstance(thing, LOCKS):
            found[f"{HOLDERS} {path}"] += thing.locked()
    return found


def differing(one: Counter[str], other: Counter[str]) -> set[str]:
    """The paths whose levels differ."""
    return {path for path in one.keys() | other.keys() if one[path] != other[path]}


def words_in(parts: Iterable[tuple[str, Any]]) -> list[str]:
    """The short texts in the parts' collections, and then in their code. A guard looks for such."""
    listed, written = set[Any](), set[Any]()
    for _, thing in walk(parts):
        is_code = isinstance(thing, FunctionType) and is_theirs(thing.__code__)
        for each in thing.__code__.co_consts if is_code else [thing]:
            if isinstance(each, CONTAINERS):
                listed.update(word for word in list(each)[:MOST_ITEMS] if isinstance(word, str))
            elif isinstance(each, str):
                written.add(each)
    return [word for word in [*sorted(listed), *sorted(written - listed)] if 0 < len(word) < 30]


@lru_cache(1024)
def names_in(code: CodeType) -> frozenset[str]:
    """The attributes, globals and instructions that some code uses, at any depth."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    instructions = (each.opname for each in dis.get_instructions(code))
    return frozenset(code.co_names).union(instructions, *inner)


class Overwrites:
    """Finds an attribute in which each run, or each call, keeps something of its own.

    Such an attribute is set before it is read. If two do that at once, and one reads what the other
    has set, they are mixed up. A counter or a cache that all share is read first.
    """

    def __init__(self, found: Callable[[Violation], None]) -> None:
        self._found = found
        self._own: dict[object, tuple[Any, object] | None] = {}  # `None` where it was read first
        self._setter: dict[object, object] = {}

    @contextmanager
    def watching(self, kinds: Iterable[type]) -> Iterator[None]:
        """Watch the instances of those of these classes that are the user's."""
        with ExitStack() as stack:
            for kind in (kind for kind in kinds if kind in _their_classes(kind)):
                for name, spy in self._spies(kind.__getattribute__, kind.__setattr__).items():
                    stack.enter_context(patch.object(kind, name, spy))
            yield

    def _spies(self, get: Any, put: Any) -> dict[str, Any]:
        def getting(thing: object, name: str) -> Any:
            value = get(thing, name)
            for what, owner in _owners():
                slot = what, id(thing), name
                own = self._own.setdefault((owner, slot), None)
                if own and self._setter[slot] not in (None, owner) and repr(own[0]) != repr(value):
                    self._found(_mixed_up(what, f"{type(thing).__name__}.{name}"))
            return value

        def setting(thing: object, name: str, value: Any) -> None:
            put(thing, name, value)
            for what, owner in _owners():
                slot = what, id(thing), name
                if is_own := bool(self._own.get((owner, slot), True)):
                    self._own[owner, slot] = value, thing  # so that its id stays its own
                self._setter[slot] = owner if is_own else None

        return {"__getattribute__": getting, "__setattr__": setting}


def _owners() -> list[tuple[str, object]]:
    """The run that this code is part of, and its task or thread: a call beside others has one."""
    if (run := current_run()) is None:
        return []
    worker = asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()
    return [("run", run.run_id), ("call", worker)]


def _mixed_up(what: str, attribute: str) -> Violation:
    return Violation(
        f"{what}s that overlap are not kept apart: one has set {attribute}, and read back what "
        f"another has set; keep it in context.state, or by context.{what}_id"
    )
