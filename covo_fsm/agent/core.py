"""What an agent is made of, how it opens and closes, and how it starts any run."""

from collections.abc import Mapping
from typing import Any, Self

from typing_extensions import TypeVar

from covo_fsm._support.log import log
from covo_fsm.hooks.extensions import Extension
from covo_fsm.messages import Prompt
from covo_fsm.model import ModelSettings, Provider
from covo_fsm.options import OF_THE_CONFIG, InputOptions, StreamOptions, config_fields
from covo_fsm.result import Result, RunResult
from covo_fsm.runtime.bridge import call_sync, sync_twin
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.handles import Handle
from covo_fsm.runtime.opening import Opener
from covo_fsm.runtime.runs import Runs
from covo_fsm.runtime.starting import checked_input, take_session
from covo_fsm.sessions.store import Store
from covo_fsm.tools.collection import Tools
from covo_fsm.tools.definition import Tool

H = TypeVar("H", bound=Handle[Any])
PATIENCE = 30.0  # seconds that news from outside waits for a busy session


class AgentCore:
    """The part of `Agent` that the rest stands on."""

    forced_model: Provider | None = None

    def _set_up(self, config: Config, original: Opener | None) -> None:
        self.config = config
        self.known_as = ""
        self._runs = Runs(config.store)
        self._opener = Opener(self, config, self._runs, original)
        if config.flow:
            config.flow.seal()

    # What it is made of

    @property
    def models(self) -> tuple[Provider, ...]:
        """The models, in the order of failover."""
        return self.config.models

    @property
    def model(self) -> Provider | None:
        """The model that is asked first."""
        return next(iter(self.models), None)

    @property
    def store(self) -> Store:
        """Where sessions are kept."""
        return self.config.store

    @property
    def settings(self) -> ModelSettings:
        """The options of each model request."""
        return self.config.settings

    @property
    def extensions(self) -> tuple[Extension, ...]:
        """The extensions, in order."""
        return self.config.extensions

    @property
    def tools(self) -> Tools:
        """The agent's own tools, its flow's, and those of each extension that has been opened."""
        return self._opener.so_far.tools

    async def reachable_tools(self) -> list[Tool]:
        """The tools of this agent and of its sub-agents, at any depth. It opens them all."""
        agents: list[AgentCore] = [self]
        tools: list[Tool] = []
        for agent in agents:
            own = (await agent._opener.open(agent, partly=True)).tools
            tools += own
            agents += set(own.agents).difference(agents)
        return tools

    async def hook_names(self) -> dict[str, tuple[str, ...]]:
        """Who runs at each guard and callback of the table, in order; and the middleware."""
        return (await self._opener.open(self)).hook_names()

    # Opening and closing

    async def __aenter__(self) -> Self:
        await self._opener.enter(self)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def __enter__(self) -> Self:
        return call_sync(self.__aenter__())

    def __exit__(self, *_: object) -> None:
        self.close()

    async def aclose(self) -> None:
        """Stop the runs under way, dispose of the extensions, and close idle connections.

        Sync tools that are running get up to ten seconds to finish, and their results are stored.
        """
        self._opener.is_closed = True
        errors: list[BaseException] = []
        stages = self.config.flow.stages.values() if self.config.flow else ()
        parts = (*self.models, *(model for stage in stages for model in stage.models), self.store)
        closers = [getattr(part, "aclose", None) for part in parts]
        for step in filter(None, [self._runs.close, self._opener.close, *closers]):
            try:
                errors += await step() or ()
            except BaseException as error:
                errors.append(error)
        errors.sort(key=lambda error: isinstance(error, Exception))  # a cancellation goes first
        for further in errors[1:]:
            log.error("a further error while closing an agent", exc_info=further)
        if errors:
            raise errors[0]

    def close(self) -> None:
        """The sync twin of `aclose`."""
        call_sync(self.aclose())

    reachable_tools_sync = sync_twin(reachable_tools)
    hook_names_sync = sync_twin(hook_names)

    # Starting a run

    async def _to_end(self, prompt: Prompt | None, options: Mapping[str, Any]) -> RunResult[Any]:
        run: Handle[Any] = await self._start(Handle, prompt, options)
        await run._see_out()
        return run._outcome()

    async def _start(self, kind: type[H], prompt: Prompt | None, options: Mapping[str, Any]) -> H:
        if unknown := options.keys() - {*StreamOptions.__annotations__, "errand", "patience"}:
            known = ", ".join(InputOptions.__annotations__)
            raise TypeError(f"a run has no option {min(unknown)!r}. It takes: {known}")
        rest = {name: value for name, value in options.items() if value is not None}
        config = await self._config_for({name: rest.pop(name) for name in OF_THE_CONFIG & {*rest}})
        # Work that ends outside cannot choose a moment when its session is free.
        decisions = rest.get("decisions")
        has_result = isinstance(decisions, Mapping) and Result in map(type, decisions.values())
        patience = rest.pop("patience", PATIENCE if has_result else 0)
        place = rest.pop("session_id", None), rest.pop("history", None)
        session = await take_session(config, *place, patience)
        try:
            given = await checked_input(config, session, prompt, **rest)
            is_attachable = options.get("store") is None
            return self._runs.start(kind, config, session, given, is_attachable)
        except BaseException:
            await session.close()
            raise

    async def _config_for(self, options: Mapping[str, Any]) -> Config:
        own = config_fields(
            **{**options, "model": self.forced_model} if self.forced_model else options
        )
        config = await self._opener.open(self)
        return config.for_run(**own, asks_no_other_model=bool(self.forced_model)) if own else config
