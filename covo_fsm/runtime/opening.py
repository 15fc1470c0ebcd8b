"""Opening and closing an agent's extensions, once each, from any thread or event loop.

An extension belongs to the agent that was first given it, and the copies that `evolve` makes of
that agent borrow it. The first of them to open calls `init`, and the last to close calls `dispose`.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet, WeakValueDictionary, ref

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.log import log
from covo_fsm._support.slots import Slots
from covo_fsm.errors import UsageError
from covo_fsm.hooks.extensions import Extension
from covo_fsm.runtime.config import Config, require_apart
from covo_fsm.runtime.extension_parts import ExtensionParts
from covo_fsm.runtime.governor import with_subagents
from covo_fsm.runtime.runs import Runs

_in_use: "WeakValueDictionary[int, _Shared]" = WeakValueDictionary()  # by id(extension)
# The locks that this code holds. An `init` may open another agent, so there can be several.
_tickets: ContextVar[tuple[object, ...]] = ContextVar("covo_fsm_opening", default=())


class _Lock:
    """Lets one of an agent and its copies open or close at a time."""

    def __init__(self) -> None:
        self._slot = Slots(lambda: 1)
        self._ticket: object = None

    @property
    def is_mine(self) -> bool:
        return self._ticket in _tickets.get()

    @asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        if self.is_mine:
            raise UsageError(
                "an extension cannot use or close its agent in init, after_init or dispose, "
                "but for invoke_tool"
            )
        async with self._slot:
            self._ticket = object()
            token = _tickets.set((*_tickets.get(), self._ticket))
            try:
                yield
            finally:
                _tickets.reset(token)
                self._ticket = None


class _Shared:
    """One extension. It is open while it has `parts`, and stays so while it has `keepers`."""

    def __init__(self, extension: Extension, agent: object, owner: "Opener") -> None:
        self.extension = extension
        self.agent = ref(agent)
        self.owner = ref(owner)
        self.parts: ExtensionParts | None = None
        self.is_initialised = False
        self.users: WeakSet[Opener] = WeakSet()
        self.keepers: WeakSet[Opener] = WeakSet()

    async def open(self) -> None:
        extension = self.extension
        shareable = getattr(extension, "shareable", False)
        if not shareable and _in_use.setdefault(id(extension), self) is not self:
            raise UsageError(
                f"extension {extension.name!r} is in use by another open agent: "
                "make a second one, or set shareable = True"
            )
        try:
            # Never a copy: one that the extension kept would serve the users of all the others.
            await _call(extension, "init", self.agent())
        except BaseException:
            _in_use.pop(id(extension), None)
            raise
        self.is_initialised = True
        self.parts = ExtensionParts(extension)

    async def close(self) -> None:
        self.parts, self.is_initialised = None, False
        for user in self.users:
            user.opened = None
        try:
            await _call(self.extension, "dispose")
        finally:
            _in_use.pop(id(self.extension), None)


class Opener:
    """Turns one agent's configuration into one that has its extensions' parts too.

    Args:
        original: The opener of the agent that this one is a copy of.
    """

    def __init__(
        self, agent: object, config: Config, runs: Runs, original: "Opener | None"
    ) -> None:
        config = config.with_flow_tools()
        self.opened = None if config.extensions or _is_governed(config) else config
        self.is_closed = False
        self._config = config
        self._runs = runs
        self._lock: _Lock = original._lock if original else _Lock()
        borrowed = {id(each.extension): each for each in original._shared} if original else {}
        self._shared: list[_Shared] = [
            borrowed.get(id(each)) or _Shared(each, agent, self) for each in config.extensions
        ]
        self._lenders = [each.agent() for each in self._shared if each.agent() is not agent]
        for each in self._shared:
            each.users.add(self)

    @property
    def so_far(self) -> Config:
        """The configuration, with the parts of those extensions that are open."""
        if self.opened is not None:
            return self.opened
        config = self._config
        for each in self._shared:
            config = each.parts.added_to(config) if each.parts else config
        return config.with_tools_of_rules()

    def require_open(self) -> None:
        """Raise if the agent has been closed."""
        if self.is_closed:
            raise UsageError("this agent is closed")

    async def enter(self, agent: object) -> None:
        """Open, and keep the borrowed extensions open too until this agent is closed."""
        await self.open(agent, entering=True)
        for each in self._shared:
            each.keepers.add(self)

    async def open(self, agent: object, *, partly: bool = False, entering: bool = False) -> Config:
        """Open each extension. With `partly`, an `init` that asks gets the parts so far."""
        self.require_open()
        if self.opened is not None:
            return self.opened
        if partly and self._lock.is_mine:
            return self.so_far
        async with self._lock.held():
            self.require_open()
            try:
                self.opened = self.opened or await self._with_extensions(agent)
            except BaseException:
                for error in await self._dispose_of_unkept():
                    log.error("dispose failed after an init had failed", exc_info=error)
                raise
            for each in self._shared:
                # A copy that is made for one request is never closed, so the owner stands in.
                owner = each.owner()
                each.keepers.add(self if entering or not owner or owner.is_closed else owner)
            return self.opened

    async def _with_extensions(self, agent: object) -> Config:
        config = self._config
        for each in self._shared:
            if each.parts is None:
                await each.open()
            assert each.parts is not None
            config = each.parts.added_to(config)
        config = config.with_tools_of_rules()
        await _check_flow_and_rules(config, agent)
        for each in self._shared:
            await _call(each.extension, "after_init", agent)
        return config

    async def close(self) -> list[BaseException]:
        """Dispose of the extensions that no other agent keeps, and return what they raised."""
        for each in self._shared:
            each.keepers.discard(self)
            for user in () if each.keepers else list(each.users):
                if user._runs.is_busy() and not user.is_closed:
                    await user._runs.close()
        async with self._lock.held():
            for each in self._shared:  # it may have been opening meanwhile
                each.keepers.discard(self)
            return await self._dispose_of_unkept()

    async def _dispose_of_unkept(self) -> list[BaseException]:
        errors = []
        for each in reversed(self._shared):
            if each.is_initialised and not each.keepers:
                try:
                    await each.close()
                except BaseException as error:
                    errors.append(error)
        return errors


def _is_governed(config: Config) -> bool:
    configs = [config, *(each.config for each in with_subagents(config.tools.agents))]
    return any(each.flow or each.rules for each in configs)


async def _check_flow_and_rules(config: Config, agent: Any) -> None:
    if not _is_governed(config):
        return
    tools = await agent.reachable_tools()
    config.rules.check(tools)
    subagents = [tool.agent for tool in tools if tool.agent not in (None, agent)]
    if config.flow:
        require_apart(config.flow, (tool for each in subagents for tool in each.tools))


async def _call(extension: Extension, member: str, *arguments: Any) -> None:
    if method := getattr(extension, member, None):
        await awaited(method(*arguments))
