"""Ready-made hooks, written on the public API alone."""

from covo_fsm._support.redaction import Redactor
from covo_fsm.policies.audit import AuditHook, AuditRecord, AuditSink
from covo_fsm.policies.budget import BudgetExceeded, BudgetHook, UnknownPrice
from covo_fsm.policies.compaction import CompactionHook, Summarise, Trim
from covo_fsm.policies.guardrail import GuardrailHook
from covo_fsm.policies.permissions import ToolPermissions
from covo_fsm.policies.rate_limit import RateLimitHook
from covo_fsm.policies.retry import RetryMiddleware
from covo_fsm.policies.sinks import JsonlSink, LoggingSink
from covo_fsm.policies.tool_search import ToolSearch

__all__ = [
    "AuditHook",
    "AuditRecord",
    "AuditSink",
    "BudgetExceeded",
    "BudgetHook",
    "CompactionHook",
    "GuardrailHook",
    "JsonlSink",
    "LoggingSink",
    "RateLimitHook",
    "Redactor",
    "RetryMiddleware",
    "Summarise",
    "ToolPermissions",
    "ToolSearch",
    "Trim",
    "UnknownPrice",
]
