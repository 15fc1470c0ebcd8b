"""Pictures of a flow and its rules, of the engine's loop, and of traces through either."""

from covo_fsm.diagrams.diagram import Diagram, flow_diagram, sequence_diagram, state_diagram
from covo_fsm.diagrams.graph import ASIDES, Arrow, Box, Graph, Move, build_graph

__all__ = [
    "ASIDES",
    "Arrow",
    "Box",
    "Diagram",
    "Graph",
    "Move",
    "build_graph",
    "flow_diagram",
    "sequence_diagram",
    "state_diagram",
]
