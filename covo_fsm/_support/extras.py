"""Imports that only an extra provides."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    """Around imports: if one is missing, the error says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'{error.msg}: install covo-fsm with its "{extra}" extra, covo-fsm[{extra}]'
        raise ModuleNotFoundError(message, name=error.name) from None
