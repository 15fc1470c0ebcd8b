"""What tests of several parts share."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared"
ADD_PROMPT = "what is 17+25, use the add tool"  # one that the small local model follows


def shared(path):
    """A file or folder beside the checkout. Skips the test if it is not there."""
    if not (SHARED / path).exists():
        pytest.skip(f"needs ../shared/{path}, which is not part of this repository")
    return SHARED / path


def add(a: int, b: int) -> int:
    """Add two integers"""
    return a + b


def record(agent):
    """A list that receives every event of the agent."""
    events = []
    agent.subscribe(events.append)
    return events


def outline(events):
    """The opening, closing and skipping events, each as "type" or "type:outcome"."""
    return [
        ":".join(filter(None, [e.type, getattr(e, "status", ""), getattr(e, "reason", "")]))
        for e in events
        if e.type.endswith(("_start", "_end", "_skipped"))
    ]
