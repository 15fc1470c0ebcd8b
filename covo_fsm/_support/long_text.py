"""Searching text in steps. During one call of `re` or `str`, no other thread can run."""

import re
from collections.abc import Collection, Iterator

STEP = 16 * 1024
REACH = 4 * 1024  # how much text it may take to tell that a match has begun


def lowered(text: str) -> str:
    """The text in lower case."""
    if len(text) <= STEP:
        return text.lower()
    return "".join(text[at : at + STEP].lower() for at in range(0, len(text), STEP))


def has_any(text: str, words: Collection[str]) -> bool:
    """Whether one of the words is in the text."""
    if len(text) <= STEP:
        return any(map(text.__contains__, words))
    steps = range(0, len(text), STEP)
    return any(text.find(word, at, at + STEP + len(word)) >= 0 for at in steps for word in words)


def replaced(pattern: re.Pattern[str], template: str, text: str) -> str:
    """`pattern.sub(template, text)`, for a pattern that matches no empty text."""
    if len(text) <= STEP:
        return pattern.sub(template, text)
    pieces: list[str] = []
    done = 0
    for match in _matches(pattern, text):
        pieces += text[done : match.start()], match.expand(template)
        done = match.end()
    return "".join((*pieces, text[done:])) if pieces else text


def _matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    at = 0
    while at < len(text):
        begun = pattern.search(text, at, at + STEP + REACH)
        if not begun or begun.start() >= at + STEP:
            at += STEP
        elif match := pattern.match(text, begun.start()):  # now with all that follows in view
            yield match
            at = match.end()
        else:
            at = begun.start() + 1
