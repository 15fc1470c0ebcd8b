"""The application's own state machine."""

from covo_fsm.flows.flow import Flow
from covo_fsm.flows.parts import Edge, Stage

__all__ = ["Edge", "Flow", "Stage"]
