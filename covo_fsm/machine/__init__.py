"""The state machine: events, the table and `Lifecycle`. No I/O."""

from covo_fsm.machine.dispatch import MACHINE
from covo_fsm.machine.lifecycle import Lifecycle
from covo_fsm.machine.table import TABLE, State

__all__ = ["MACHINE", "TABLE", "Lifecycle", "State"]
