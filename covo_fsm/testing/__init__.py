"""For your own tests. The checks, `strategies` and `AgentMachine` need the `testing` extra."""

from typing import TYPE_CHECKING

from covo_fsm._support.lazy import lazy_names
from covo_fsm.machine.follow import TraceViolation, check_trace, read_trace
from covo_fsm.testing.event_schema import event_schema
from covo_fsm.testing.report import Report
from covo_fsm.testing.scenario import Fault, Step
from covo_fsm.testing.scripted import ScriptedProvider, call
from covo_fsm.testing.switches import forbid_model_requests, use_model

if TYPE_CHECKING:
    from covo_fsm.testing.checks import check_agent, check_extension, check_hook, check_store
    from covo_fsm.testing.proof import prove
    from covo_fsm.testing.provider_check import check_provider
    from covo_fsm.testing.stateful import AgentMachine

__all__ = [
    "AgentMachine",
    "Fault",
    "Report",
    "ScriptedProvider",
    "Step",
    "TraceViolation",
    "call",
    "check_agent",
    "check_extension",
    "check_hook",
    "check_provider",
    "check_store",
    "check_trace",
    "event_schema",
    "forbid_model_requests",
    "prove",
    "read_trace",
    "use_model",
]

# These are imported when asked for, so that a scripted model stays light.
__getattr__ = lazy_names(
    __name__,
    AgentMachine=".stateful",
    check_agent=".checks",
    check_extension=".checks",
    check_hook=".checks",
    check_provider=".provider_check",
    check_store=".checks",
    prove=".proof",
)
