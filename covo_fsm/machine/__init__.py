"""The state machine: events, the table and `Lifecycle`. No I/O."""

from covo_fsm.errors import describe
from covo_fsm.machine.converter import structure, unstructure
from covo_fsm.machine.dispatch import MACHINE
from covo_fsm.machine.event_json import to_data
from covo_fsm.machine.events import Closing
from covo_fsm.machine.follow import TraceViolation
from covo_fsm.machine.follow import follow as follow_trace
from covo_fsm.machine.lifecycle import Lifecycle
from covo_fsm.machine.table import SILENT, TABLE, State

__all__ = [
    "MACHINE",
    "SILENT",
    "TABLE",
    "Closing",
    "Lifecycle",
    "State",
    "TraceViolation",
    "describe",
    "follow_trace",
    "structure",
    "to_data",
    "unstructure",
]
