"""Opening and closing an agent's extensions, once each, from any thread or event loop.

An agent and the copies that `evolve` makes of it are a family. They share the extensions that they
have in common: the first to open calls `init`, and the last to close calls `dispose`.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.log import log
from covo_fsm._support.slots import Slots
from covo_fsm.errors import UsageError
from covo_fsm.hooks.extensions import Extension
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.extension_parts import ExtensionParts

_owners: "WeakValueDictionary[int, Family]" = WeakValueDictionary()  # by id(extension)
# The turns at opening or closing that this code is part of. One may open another agent.
_turns: ContextVar[tuple[object, ...]] = ContextVar("covo_fsm_opening", default=())


class Family:
    """The extensions that are open, each with the agent that its `init` was given."""

    def __init__(self) -> None:
        self.members: WeakSet[Opener] = WeakSet()
        self._open: dict[int, tuple[Extension, ref[Any]]] = {}  # by id(extension)
        self._parts: dict[int, ExtensionParts] = {}
        self._lock = Slots(lambda: 1)
        self._turn: object = None

    @property
    def is_reentered(self) -> bool:
        """Whether this code is part of an `init` or a `dispose` of the family's."""
        return self._turn in _turns.get()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """One member at a time opens or closes."""
        if self.is_reentered:
            raise UsageError(
                "an extension cannot use or close its agent in init or dispose, but for invoke_tool"
            )
        async with self._lock:
            self._turn = object()
            token = _turns.set((*_turns.get(), self._turn))
            try:
                yield
            finally:
                _turns.reset(token)
                self._turn = None

    async def open(self, extension: Extension, agent: object) -> tuple[ExtensionParts, object]:
        """Initialise an extension, unless it is open. Returns its parts, and its agent."""
        key = id(extension)
        if key not in self._open:
            shareable = getattr(extension, "shareable", False)
            if not shareable and _owners.setdefault(key, self) is not self:
                raise UsageError(
                    f"extension {extension.name!r} is in use by another open agent: "
                    "make a second one, or set shareable = True"
                )
            try:
                await _call(extension, "init", agent)
            except BaseException:
                _owners.pop(key, None)
                raise
            self._open[key] = extension, ref(agent)
            self._parts[key] = ExtensionParts(extension)
        return self._parts[key], self._open[key][1]()

    async def dispose_of_unused(self) -> list[BaseException]:
        """Dispose, in reverse, of the extensions that no member holds. Returns what they raised."""
        members = list(self.members)
        held = {key for member in members if member.holds_on for key in member.extension_ids}
        unused = [key for key in reversed(self._open) if key not in held]
        for member in members:
            if not member.extension_ids.isdisjoint(unused):
                member.opened = None
        errors = []
        for key in unused:
            self._parts.pop(key, None)
            try:
                await _call(self._open.pop(key)[0], "dispose")
            except BaseException as error:
                errors.append(error)
            _owners.pop(key, None)
        return errors


class Opener:
    """Turns one agent's configuration into one that has its extensions' parts too."""

    def __init__(self, config: Config, family: Family, is_busy: Callable[[], bool]) -> None:
        self.family = family
        self.opened = None if config.extensions else config
        self.so_far = config  # while it opens
        self.extension_ids = set(map(id, config.extensions))
        # A copy that is made for one request is never closed, so while idle it keeps nothing open.
        self.will_be_closed = not family.members
        self.is_closed = False
        self._config = config
        self._is_busy = is_busy
        self._initialisers: list[object] = []  # an extension may need the agent that it was given
        family.members.add(self)

    @property
    def holds_on(self) -> bool:
        """Whether its extensions must stay open."""
        is_open = self.opened is not None and not self.is_closed
        return is_open and (self.will_be_closed or self._is_busy())

    def require_open(self) -> None:
        """Raise if the agent has been closed."""
        if self.is_closed:
            raise UsageError("this agent is closed")

    async def open(self, agent: object, *, partly: bool = False) -> Config:
        """Open each extension. With `partly`, an `init` that asks gets the parts so far."""
        self.require_open()
        if self.opened is not None:
            return self.opened
        if partly and self.family.is_reentered:
            return self.so_far
        async with self.family.turn():
            self.require_open()
            try:
                self.opened = self.opened or await self._with_extensions(agent)
            except BaseException:
                for error in await self.family.dispose_of_unused():
                    log.error("dispose failed after an init had failed", exc_info=error)
                raise
            finally:
                self.so_far = self._config
            return self.opened

    async def _with_extensions(self, agent: object) -> Config:
        for extension in self._config.extensions:
            parts, initialiser = await self.family.open(extension, agent)
            self._initialisers += [] if initialiser is agent else [initialiser]
            self.so_far = parts.added_to(self.so_far)
        for extension in self._config.extensions:
            await _call(extension, "after_init", agent)
        return self.so_far

    async def close(self) -> list[BaseException]:
        """Dispose of the extensions that no other agent holds, and return what they raised."""
        async with self.family.turn():
            return await self.family.dispose_of_unused()


async def _call(extension: Extension, member: str, *arguments: object) -> None:
    if method := getattr(extension, member, None):
        await awaited(method(*arguments))
