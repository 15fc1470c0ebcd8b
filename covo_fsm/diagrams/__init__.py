"""Pictures of the machine that executes, of an agent's hooks on it, and of traces through it."""

from covo_fsm.diagrams.diagram import Diagram, sequence_diagram, state_diagram
from covo_fsm.diagrams.graph import ASIDES, Arrow, Box, Graph, Move, build_graph

__all__ = [
    "ASIDES",
    "Arrow",
    "Box",
    "Diagram",
    "Graph",
    "Move",
    "build_graph",
    "sequence_diagram",
    "state_diagram",
]
