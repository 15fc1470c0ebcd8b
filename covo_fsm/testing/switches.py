"""Keeping tests away from real models."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from covo_fsm.agent import Agent
from covo_fsm.model import Provider

P = TypeVar("P", bound=Provider)

_lock = threading.Lock()
_blocks: list[None] = []  # one for each that is open; on threads, they end in any order


@contextmanager
def use_model(agent: Agent[Any, Any], model: P) -> Iterator[P]:
    """Within the block, every run of this agent asks this model, on any thread."""
    previous, agent.forced_model = agent.forced_model, model
    try:
        yield model
    finally:
        agent.forced_model = previous


@contextmanager
def forbid_model_requests() -> Iterator[None]:
    """Within the block, a request by any built-in provider raises `UsageError`, on any thread."""
    from covo_fsm.providers.http import HttpProvider  # which a scripted run need not load

    with _lock:
        _blocks.append(None)
        HttpProvider.requests_forbidden = True
    try:
        yield
    finally:
        with _lock:
            _blocks.pop()
            HttpProvider.requests_forbidden = bool(_blocks)
