"""What a turn sends: the history, less what the model cannot take, with the prompt and tools."""

from collections.abc import Sequence

from attrs import evolve

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.log import log
from covo_fsm.errors import InvalidHistory, UsageError
from covo_fsm.hooks.chain import name_of
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest, Provider
from covo_fsm.runtime.attempt import Attempt
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.limits import Search
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.history import sendable
from covo_fsm.sessions.records import ModelLimits
from covo_fsm.sessions.shortening import without_refused

LEFT_OUT = "covo_fsm.left_out"  # the name of the event
NOTHING = (), ()  # is refused


class Requests:
    """The request for each model of a turn. This plain kind has one, which never changes."""

    def __init__(self, request: ModelRequest) -> None:
        self._request = request

    async def for_model(self, model: Provider) -> ModelRequest:
        """What to send this model now."""
        return self._request

    def reduce(self, model: Provider, failed: Attempt) -> bool:
        """Leave more out from now on, if that may cure this failure. Returns whether it did."""
        return False

    def was_taken(self, model: Provider) -> None:
        """Note that the model has replied to its latest request."""


class TurnRequests(Requests):
    """The conversation's requests. What a model is found not to take stays with the session."""

    def __init__(
        self, run: Run, config: Config, corrections: Sequence[Message], reformatting: bool
    ) -> None:
        self._run = run
        self._config = config
        self._corrections = tuple(corrections)
        self._reformatting = reformatting
        self._whole: dict[object, ModelRequest] = {}  # before any shortening, by what was refused
        self._searches: dict[int, Search] = {}  # by id(model); most turns need none

    def _search(self, model: Provider) -> Search:
        if id(model) not in self._searches:
            self._searches[id(model)] = Search(self._run.session, model)
        return self._searches[id(model)]

    async def for_model(self, model: Provider) -> ModelRequest:
        if not self._searches and not self._run.session.limits:
            self._whole[NOTHING] = self._whole.get(NOTHING) or await self._build(None)
            return self._whole[NOTHING]
        search = self._search(model)
        limits = search.limits
        refused = limits.stripped, limits.withheld
        whole = self._whole[refused] = self._whole.get(refused) or await self._build(limits)
        messages = search.fitted(whole, limits.room)
        is_shortened = messages is not whole.messages
        if is_shortened or limits.has_refusals:
            facts = {"model": limits.model, "for_lack_of_room": is_shortened}
            self._run.emit(LEFT_OUT, facts | {"refused": sorted({*refused[0], *refused[1]})})
        return evolve(whole, messages=tuple(messages)) if is_shortened else whole

    async def _build(self, limits: ModelLimits | None) -> ModelRequest:
        run, config = self._run, self._config
        messages = (*run.session.history.for_model, *self._corrections)
        with run.stop.interruptible():
            if config.transforms or limits:
                messages = await transformed(run, config, messages, limits)
            system_prompt = await _system_prompt(run, config)
            tools = await config.on_offer.enabled(run.context)
        output = config.output.spec if config.output else None
        return ModelRequest(
            messages, system_prompt, tools, config.settings, output, self._reformatting
        )

    def reduce(self, model: Provider, failed: Attempt) -> bool:
        if getattr(model, "ignores_requests", False):
            return False
        search = self._search(model)
        whole = self._whole[search.limits.stripped, search.limits.withheld]
        return search.guess_again(whole, failed)

    def was_taken(self, model: Provider) -> None:
        if self._searches and self._search(model).keep():
            log.warning("%s does not take all of a session, so some is left out", name_of(model))


async def transformed(
    run: Run, config: Config, messages: Sequence[Message], limits: ModelLimits | None
) -> tuple[Message, ...]:
    """Messages without what the model has refused, and through each extension's transform."""
    if limits is not None and limits.has_refusals:
        stored = run.session.history.messages
        marked = ([stored[place] for place in each] for each in (limits.stripped, limits.withheld))
        messages = without_refused(messages, *marked)
    for owner, transform in config.transforms:
        changed = await awaited(transform(list(messages), run.context))
        try:
            messages = sendable(changed)
        except InvalidHistory as error:
            raise InvalidHistory(f"{owner}.transform_context: {error}") from None
    return tuple(messages)


async def _system_prompt(run: Run, config: Config) -> str:
    own, stage = config.system_prompt, config.stage
    if not callable(own) and not config.prompt_suffixes and not (stage and stage.prompt):
        return own or ""
    given = {"system_prompt": own} | ({f"stage {stage.name!r}": stage.prompt} if stage else {})
    texts = {
        source: await awaited(prompt(run.context)) if callable(prompt) else prompt
        for source, prompt in given.items()
    }
    for owner, suffix in config.prompt_suffixes:
        texts[f"{owner}.system_prompt_suffix"] = await awaited(suffix())
    for source, text in texts.items():
        if not isinstance(text, str | None):
            raise UsageError(f"{source} must return text, not {type(text).__name__}")
    return "\n\n".join(filter(None, texts.values()))
