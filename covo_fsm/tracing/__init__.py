"""Recording runs, reading them back, and replaying them."""

from covo_fsm.tracing.compare import Difference
from covo_fsm.tracing.external_calls import TracingSession
from covo_fsm.tracing.notes import Notes, Request
from covo_fsm.tracing.playback import ReplayProvider
from covo_fsm.tracing.reader import Traces
from covo_fsm.tracing.recorded_run import RecordedRun
from covo_fsm.tracing.replaying import Replay, replay
from covo_fsm.tracing.tracer import Tracer, get_tracer

__all__ = [
    "Difference",
    "Notes",
    "RecordedRun",
    "Replay",
    "ReplayProvider",
    "Request",
    "Tracer",
    "Traces",
    "TracingSession",
    "get_tracer",
    "replay",
]
