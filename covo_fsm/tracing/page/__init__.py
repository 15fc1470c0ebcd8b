"""One run as a web page: a single file that loads nothing."""

from base64 import b64encode
from collections.abc import Sequence
from hashlib import sha256
from importlib.resources import files
from string import Template

from attrs import evolve

from covo_fsm import AgentEvent, UsageError
from covo_fsm._support.json import dumps
from covo_fsm.diagrams import Move, build_graph
from covo_fsm.machine import follow_trace
from covo_fsm.tracing.page.graph import draw
from covo_fsm.tracing.page.timeline import Timeline

__all__ = ["render_page"]

SCRIPTS = ("common.js", "waterfall.js", "details.js", "stepping.js")


def render_page(events: Sequence[AgentEvent]) -> str:
    """The HTML page of one run, which may be unfinished and may have its updates merged.

    Raises `UsageError` unless the events are of one run, and `TraceViolation` if they are illegal.
    """
    moves = _moves(events)
    style, script = _asset("page.css"), "\n".join(map(_asset, SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        graph=draw(build_graph(full=True, hooks={}, moves=moves)),
        # With no "<" in it, nothing can end the element or open a comment.
        data=dumps(Timeline(moves).data()).decode().replace("<", "\\u003c"),
    )


def _moves(events: Sequence[AgentEvent]) -> list[Move]:
    events = [e for e in events if e.type != "custom" or e.seq is not None]  # no snapshots
    if (runs := len({event.run_id for event in events})) != 1:
        raise UsageError(f"a trace page shows the events of one run, not of {runs}")
    # Merged updates leave gaps in `seq`, which `follow_trace` would refuse.
    gapless = (e if e.seq == seq else evolve(e, seq=seq) for seq, e in enumerate(events))
    path = follow_trace(enumerate(gapless, 1), must_end=False)
    return [(event, source, dest) for event, (_, source, dest) in zip(events, path, strict=True)]


def _asset(name: str) -> str:
    return files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return b64encode(sha256(source.encode()).digest()).decode()
