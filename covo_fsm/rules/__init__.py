"""Rules that relate tool calls to each other: pass them as `Agent(rules=[...])`."""

from covo_fsm.rules.declaring import Rule, always, at_most, never, only
from covo_fsm.rules.selection import Call, Matching, matching

__all__ = ["Call", "Matching", "Rule", "always", "at_most", "matching", "never", "only"]
