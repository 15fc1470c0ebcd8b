"""For your own tests. The checks, `strategies` and `AgentMachine` need the `testing` extra."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from covo_fsm.machine.follow import TraceViolation, check_trace, read_trace
from covo_fsm.testing.event_schema import event_schema
from covo_fsm.testing.scenario import Fault, Step
from covo_fsm.testing.scripted import ScriptedProvider, call
from covo_fsm.testing.switches import forbid_model_requests, use_model

if TYPE_CHECKING:
    from covo_fsm.testing.checks import check_agent, check_extension, check_hook, check_store
    from covo_fsm.testing.provider_check import check_provider
    from covo_fsm.testing.stateful import AgentMachine

__all__ = [
    "AgentMachine",
    "Fault",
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
    "read_trace",
    "use_model",
]


def __getattr__(name: str) -> Any:
    """The rest is imported when asked for, so that a scripted model stays light."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"AgentMachine": "stateful", "check_provider": "provider_check"}.get(name, "checks")
    return getattr(import_module(f"{__name__}.{module}"), name)
