"""What a turn sends: the history, less what the model cannot take, with the prompt and tools."""

from collections.abc import Iterator, Sequence

from attrs import evolve

from covo_fsm._support.log import log
from covo_fsm.errors import InvalidHistory, UsageError
from covo_fsm.hooks.chain import awaited, name_of
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest, Provider
from covo_fsm.runtime import limits as finding
from covo_fsm.runtime.attempt import Attempt
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.history import sendable
from covo_fsm.sessions.records import ModelLimits
from covo_fsm.sessions.shortening import shortened, weight, without_refused

LEFT_OUT = "covo_fsm.left_out"  # the name of the event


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
        self._built: dict[object, ModelRequest] = {}  # by what was refused
        self._on_trial: dict[str, ModelLimits] = {}
        self._suspicions: dict[str, Iterator[ModelLimits]] = {}
        self._overflows = 0

    def _limits(self, model: Provider) -> ModelLimits | None:
        if not self._on_trial and not self._run.session.limits:
            return None
        name = name_of(model)
        return self._on_trial.get(name) or self._run.session.limits.get(name)

    async def for_model(self, model: Provider) -> ModelRequest:
        limits = self._limits(model)
        refused = _refused(limits)
        if refused not in self._built:
            self._built[refused] = await self._build(limits)
        whole = self._built[refused]
        if limits is None:
            return whole
        messages = self._within(limits.room, whole.messages)
        is_shortened = messages is not whole.messages
        if is_shortened or refused:
            facts = {"model": limits.model, "for_lack_of_room": is_shortened}
            self._run.emit(
                LEFT_OUT, facts | {"refused": sorted({*limits.stripped, *limits.withheld})}
            )
        return evolve(whole, messages=messages) if is_shortened else whole

    async def _build(self, limits: ModelLimits | None) -> ModelRequest:
        run, config = self._run, self._config
        messages = (*run.session.history.for_model, *self._corrections)
        with run.stop.interruptible():
            if config.transforms or _refused(limits):
                messages = await transformed(run, config, messages, limits)
            system_prompt = await _system_prompt(run, config)
            tools = await config.tools.enabled(run.context)
        output = config.output.spec if config.output else None
        return ModelRequest(
            messages, system_prompt, tools, config.settings, output, self._reformatting
        )

    def _within(self, room: int | None, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        if room is None:
            return messages
        # Corrections stay whole. They look like new prompts, and must not push out the real one.
        end = len(messages) - len(self._corrections)
        body, tail = messages[:end], messages[end:]
        if tail != self._corrections:
            body, tail = messages, ()
        short = shortened(body, room - sum(map(weight, tail)))
        return messages if short is body else (*short, *tail)

    def reduce(self, model: Provider, failed: Attempt) -> bool:
        name = name_of(model)
        limits = self._limits(model) or ModelLimits(name)
        whole = self._built[_refused(limits)].messages
        if finding.lacked_room(failed):
            sent = self._within(limits.room, whole)
            room = finding.smaller_room(failed, whole, sent, self._overflows)
            self._overflows += 1
            is_less = sum(map(weight, self._within(room, whole))) < sum(map(weight, sent))
            reduced = evolve(limits, room=room) if is_less else None
        else:
            history = self._run.session.history.messages
            if name not in self._suspicions:
                self._suspicions[name] = finding.suspicions(limits, history, model, failed)
            suspicion = next(self._suspicions[name], None) if finding.was_refused(failed) else None
            reduced = suspicion and evolve(suspicion, room=limits.room)
        if reduced:
            self._on_trial[name] = reduced
        return reduced is not None

    def was_taken(self, model: Provider) -> None:
        if self._on_trial and (limits := self._on_trial.get(name_of(model))):
            self._run.session.limits[limits.model] = limits
            log.warning(
                "%s does not take all of this conversation, so some is left out", limits.model
            )


def _refused(limits: ModelLimits | None) -> object:
    has_any = limits is not None and (limits.stripped or limits.withheld)
    return (limits.stripped, limits.withheld) if limits and has_any else None


async def transformed(
    run: Run, config: Config, messages: Sequence[Message], limits: ModelLimits | None
) -> tuple[Message, ...]:
    """Messages without what the model has refused, and through each extension's transform."""
    if limits is not None:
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
    own = config.system_prompt
    if not callable(own) and not config.prompt_suffixes:
        return own or ""
    texts = {"system_prompt": await awaited(own(run.context)) if callable(own) else own}
    for owner, suffix in config.prompt_suffixes:
        texts[f"{owner}.system_prompt_suffix"] = await awaited(suffix())
    for source, text in texts.items():
        if not isinstance(text, str | None):
            raise UsageError(f"{source} must return text, not {type(text).__name__}")
    return "\n\n".join(filter(None, texts.values()))
