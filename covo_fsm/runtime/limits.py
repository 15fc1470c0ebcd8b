"""Finding out what a model does not take of a conversation: how much fits, and what it refuses.

Providers seldom say either in a way that can be relied on. So we guess, the next request tries the
guess, and only one that worked is kept. Now and then even that is put to the test again.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from attrs import evolve

from covo_fsm._support.json import dumps
from covo_fsm.errors import ContextOverflow, CutReply, ProviderError, Refusal, UnsupportedContent
from covo_fsm.hooks.chain import name_of
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest, Provider
from covo_fsm.runtime.attempt import Attempt, Failure
from covo_fsm.sessions.records import ModelLimits
from covo_fsm.sessions.session import Session
from covo_fsm.sessions.shortening import attachments_of, least_whole_weight, shortened, weight

NUMBER = re.compile(r"(?<![\w.-])[0-9][0-9,]{2,11}(?![\w-])")
FIRST_ROOM = 200_000  # tokens to try first, however large one message is
SHRINKING = (0.7, 0.5, 0.25)  # of the last request, for the first, second and any later overflow
MARGIN = 0.75  # of a stated window, to leave room for the reply
ABOUT_CONTENT = re.compile(r"\b(image|audio|video|file|media|url)|moderation|flagged", re.I)
ABOUT_NATIVE = re.compile(r"thinking|thought|encrypted|reasoning.? item", re.I)
BAD_REQUEST = (None, 400, 413, 415, 422, 500)
TRUSTED_FOR = 20  # messages; or, if that is more, until the history has grown by half


class Search:
    """One turn's search for a request that one model takes. `limits` is the guess to try now."""

    def __init__(self, session: Session, model: Provider) -> None:
        self._session = session
        self._model = model
        self._history = history = session.history.messages
        self._prompt = next((each for each in reversed(history) if each.role == "user"), None)
        none = ModelLimits(name_of(model), len(history))
        self._known = known = session.limits.get(none.model, none)
        found = known.found_at
        is_trusted = found is not None and len(history) - found < max(TRUSTED_FOR, found / 2)
        self.limits = known if is_trusted else none
        self._overflows = 0
        self._guesses: Iterator[ModelLimits] | None = None

    def fitted(self, request: ModelRequest, room: int | None) -> Sequence[Message]:
        """The messages of a request, within some room."""
        if room is None:
            return request.messages
        return shortened(request.messages, room - _overhead(request), self._prompt)

    def keep(self) -> bool:
        """The model has taken the request. Returns whether it is newly found to have limits."""
        stored = self._session.limits
        if self.limits.room is None and not self.limits.has_refusals:
            stored.pop(self.limits.model, None)
            return False
        is_new = self.limits.model not in stored
        stored[self.limits.model] = self.limits
        return is_new

    def guess_again(self, whole: ModelRequest, failed: Attempt) -> bool:
        """Change `limits`, if that may cure this failure. Returns whether to try once more."""
        assert failed.failure is not None
        if _lacked_room(failed):
            guess = self._with_less_room(whole, failed.failure)
        else:
            guess = self._with_suspects(failed.failure) if _was_refused(failed.failure) else None
        if guess is None:
            return False
        # An error that says little may have passed by itself, so the next turn tries all again.
        is_new = (guess.stripped, guess.withheld) != (self._known.stripped, self._known.withheld)
        is_sure = not (is_new and _is_vague(failed.failure))
        self.limits = evolve(guess, found_at=len(self._history) if is_sure else None)
        return True

    def _with_less_room(self, whole: ModelRequest, error: Failure) -> ModelLimits | None:
        overhead = _overhead(whole)
        sent = sum(map(weight, self.fitted(whole, self.limits.room)))
        share = SHRINKING[min(self._overflows, len(SHRINKING) - 1)]
        if stated := _stated_share(error):
            room = min((sent + overhead) * stated * MARGIN - overhead, sent * share)
        elif 2 * max(map(weight, whole.messages)) > sum(map(weight, whole.messages)):
            room = min(sent * min(share, 0.5), FIRST_ROOM)  # one message is most of it
        else:
            room = sent * share
        # Before anything worse, try what worked earlier, and what keeps the latest step whole.
        earlier = (self._known.room or 0) - overhead
        least_whole = 0 if stated else least_whole_weight(whole.messages, self._prompt)
        room = max(room, *(each for each in (earlier, least_whole, 0) if each < 0.9 * sent))
        self._overflows += 1
        limits = evolve(self.limits, room=int(room) + overhead)
        return limits if sum(map(weight, self.fitted(whole, limits.room))) < sent else None

    def _with_suspects(self, error: Failure) -> ModelLimits | None:
        self._guesses = self._guesses or self._guesses_at_refusal(error)
        guess = next(self._guesses, None)
        return guess and evolve(guess, room=self.limits.room)

    def _guesses_at_refusal(self, error: Failure) -> Iterator[ModelLimits]:
        known, tried = self._known, [self._known]
        if known.has_refusals and not self.limits.has_refusals:
            yield known
        may_pass = _is_vague(error) and not getattr(error, "retryable", False)
        for stripped, withheld in self._suspects(error):
            guess = evolve(
                known,
                stripped=tuple(sorted({*known.stripped, *stripped})),
                withheld=tuple(sorted({*known.withheld, *withheld})),
            )
            if guess not in tried:
                if may_pass and len(tried) == 1:
                    yield known  # once more, in case the fault was the server's and has passed
                tried.append(guess)
                yield guess

    def _suspects(self, error: Failure) -> Iterator[tuple[Iterable[int], Iterable[int]]]:
        """The places whose extras go, and those that go whole. The prompt is never one."""
        history = self._history
        latest = {message.role: place for place, message in enumerate(history)}
        prompt, reply = latest.get("user", -1), latest.get("assistant", -1)
        others = [place for place in range(len(history)) if place != prompt]
        attached = [place for place in others if attachments_of(history[place])]
        if isinstance(error, UnsupportedContent):
            unsendable = {place for place in others if not _accepts(self._model, history[place])}
            yield unsendable.intersection(attached), unsendable.difference(attached)
        signed = [place for place in others if getattr(history[place], "native", None)]
        if ABOUT_NATIVE.search(str(error)):
            yield signed, ()

        # What the model has replied to was taken once, so what came since is the likelier cause.
        yield [place for place in attached if place > reply], ()
        if isinstance(error, ProviderError) and error.retryable and not _names_content(error):
            return  # probably the server's own fault
        yield [p for p in attached if any(each.url for each in attachments_of(history[p]))], ()
        yield attached, ()
        if _is_vague(error):
            yield signed, ()

        # Text is suspected only where an earlier run has failed on it too.
        if unanswered := range(reply + 1, prompt):
            yield (), unanswered
        if self._session.id is None:  # then nothing is on record of what earlier runs found
            yield (), _never_answered(history[: prompt + 1])
        if unanswered:
            yield attached, range(max(reply, 0), prompt)
        if sum(history[place].role == "user" for place in unanswered) > 1:
            yield (), range(prompt)


def _overhead(request: ModelRequest) -> int:
    """The estimated tokens of all but the messages."""
    schemas = [[tool.name, tool.description, tool.parameters] for tool in request.tools]
    return len(dumps([request.system_prompt, schemas])) // 4


def _lacked_room(failed: Attempt) -> bool:
    """Whether the request was too large, or left too little of the window for its reply."""
    finish, usage = failed.context.finish, failed.context.response_usage
    if isinstance(failed.failure, ContextOverflow):
        return True
    if finish is None or finish.reason != "length" or usage.input_tokens < usage.total_tokens / 8:
        return False
    at_own_limit = usage.output_tokens == failed.context.request.settings.max_tokens
    return _is_window(usage.total_tokens) and not at_own_limit


def _is_window(tokens: int) -> bool:
    """Context windows are round numbers, give or take a token or two."""
    return tokens > 250 and any((tokens + 2) % unit <= 4 for unit in (256, 500))


def _stated_share(error: Failure) -> float | None:
    """How much of the request would fit, if the error gives its size and the window's."""
    numbers = {int(number.replace(",", "")) for number in NUMBER.findall(str(error))}
    asked = max(numbers, default=0)
    windows = [number for number in numbers if number < asked and _is_window(number)]
    return max(windows) / asked if windows else None


def _was_refused(error: Failure) -> bool:
    """Whether something in the messages may be why the request failed."""
    if isinstance(error, CutReply):
        return error.is_filtered
    if isinstance(error, UnsupportedContent | Refusal):
        return True
    if type(error) is not ProviderError:
        return error.status_code == 403 and _names_content(error)
    is_final = not error.retryable or error.status_code == 500
    return (is_final and error.status_code in BAD_REQUEST) or _names_content(error)


def _is_vague(error: Failure) -> bool:
    return type(error) is ProviderError and not _names_content(error)


def _names_content(error: ProviderError) -> bool:
    return bool(ABOUT_CONTENT.search(error.message) or ABOUT_NATIVE.search(error.message))


def _never_answered(history: Sequence[Message]) -> Iterator[int]:
    """The prompts and results that a later prompt followed before any reply did."""
    is_overtaken = False
    for place in reversed(range(len(history))):
        role = history[place].role
        if is_overtaken and role != "assistant":
            yield place
        is_overtaken = role == "user" or (is_overtaken and role == "tool")


def _accepts(model: Provider, message: Message) -> bool:
    try:
        getattr(model, "accept", id)(message)
    except UnsupportedContent:
        return False
    return True
