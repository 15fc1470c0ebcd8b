"""Finding out what a model does not take of a conversation: how much fits, and what it refuses.

Providers seldom say either in a way that can be relied on. So each function here makes a guess,
the next request tries it, and only a guess that worked is kept.
"""

import re
from collections.abc import Iterable, Iterator, Sequence

from attrs import evolve

from covo_fsm.errors import (
    ContextOverflow,
    CutReply,
    ProviderError,
    Refusal,
    UnsupportedContent,
)
from covo_fsm.messages import Message
from covo_fsm.model import Provider
from covo_fsm.runtime.attempt import Attempt
from covo_fsm.sessions.records import ModelLimits
from covo_fsm.sessions.shortening import attachments_of, weight

NUMBER = re.compile(r"(?<![\w.-])[0-9][0-9,]{2,11}(?![\w-])")
FIRST_ROOM = 200_000  # tokens to try first, however large one message is
SHRINKING = (0.7, 0.5, 0.25)  # of the last request, for the first, second and any later overflow
MARGIN = 0.75  # of a stated window, to leave room for the reply
ABOUT_CONTENT = re.compile(r"\b(image|audio|video|file|media|url)|moderation|flagged", re.I)
BAD_REQUEST = (None, 400, 413, 415, 422)


def lacked_room(failed: Attempt) -> bool:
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


def smaller_room(
    failed: Attempt, whole: Sequence[Message], sent: Sequence[Message], overflows: int
) -> int:
    """The room to try next, after `sent` did not fit, and so many `overflows` before that."""
    size = sum(map(weight, sent))
    share = SHRINKING[min(overflows, len(SHRINKING) - 1)]
    numbers = {int(number.replace(",", "")) for number in NUMBER.findall(str(failed.failure))}
    asked = max(numbers, default=0)
    if windows := [number for number in numbers if number < asked and _is_window(number)]:
        return int(size * min(MARGIN * max(windows) / asked, share))
    if 2 * max(map(weight, whole)) > sum(map(weight, whole)):  # one message is most of it
        return min(int(size * min(share, 0.5)), FIRST_ROOM)
    return int(size * share)


def was_refused(failed: Attempt) -> bool:
    """Whether something in the messages may be why the request failed."""
    error = failed.failure
    if isinstance(error, CutReply):
        return error.is_filtered
    if not isinstance(error, ProviderError) or isinstance(error, Refusal):
        return True
    is_plain = type(error) is ProviderError
    if is_plain and (error.status_code == 500 or not error.retryable):
        return error.status_code in (*BAD_REQUEST, 500) or _names_content(error)
    return (is_plain or error.status_code == 403) and _names_content(error)


def _names_content(error: ProviderError) -> bool:
    return bool(ABOUT_CONTENT.search(error.message))


def suspicions(
    limits: ModelLimits, history: Sequence[Message], model: Provider, failed: Attempt
) -> Iterator[ModelLimits]:
    """Things to leave out, from the likeliest and smallest on. The latest prompt is never one."""
    tried = [limits]
    for stripped, withheld in _suspects(history, model, failed):
        suspicion = evolve(
            limits,
            stripped=tuple(sorted({*limits.stripped, *stripped})),
            withheld=tuple(sorted({*limits.withheld, *withheld})),
        )
        if suspicion not in tried:
            tried.append(suspicion)
            yield suspicion


def _suspects(
    history: Sequence[Message], model: Provider, failed: Attempt
) -> Iterator[tuple[Iterable[int], Iterable[int]]]:
    """Pairs of the places whose attachments go, and the places that go whole."""
    latest = {message.role: place for place, message in enumerate(history)}
    prompt, reply = latest.get("user", -1), latest.get("assistant", -1)
    others = [place for place in range(len(history)) if place != prompt]
    attached = [place for place in others if attachments_of(history[place])]
    error = failed.failure
    if isinstance(error, UnsupportedContent):
        unsendable = {place for place in others if not _accepts(model, history[place])}
        yield unsendable.intersection(attached), unsendable.difference(attached)

    # What the model has replied to was taken once, so what came since is the likelier cause.
    yield [place for place in attached if place > reply], ()
    if isinstance(error, ProviderError) and error.retryable and not _names_content(error):
        return  # probably the server's own fault
    yield [p for p in attached if any(each.url for each in attachments_of(history[p]))], ()
    yield attached, ()

    # Text is suspected only where an earlier run has failed on it too.
    if unanswered := range(reply + 1, prompt):
        yield (), unanswered
        yield attached, range(max(reply, 0), prompt)
    if sum(history[place].role == "user" for place in unanswered) > 1:
        yield (), range(prompt)


def _accepts(model: Provider, message: Message) -> bool:
    try:
        getattr(model, "accept", id)(message)
    except UnsupportedContent:
        return False
    return True
