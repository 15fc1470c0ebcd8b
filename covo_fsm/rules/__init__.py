"""Rules that relate tool calls to each other: pass them as `Agent(rules=[...])`."""

from typing import TYPE_CHECKING

from covo_fsm._support.lazy import lazy_names
from covo_fsm.rules.declaring import Rule, always, at_most, never, only
from covo_fsm.rules.selection import Call, Matching, matching

if TYPE_CHECKING:
    from covo_fsm.rules.auditing import audit
    from covo_fsm.rules.observer import Violation

__all__ = [
    "Call",
    "Matching",
    "Rule",
    "Violation",
    "always",
    "at_most",
    "audit",
    "matching",
    "never",
    "only",
]

__getattr__ = lazy_names(__name__, audit=".auditing", Violation=".observer")
