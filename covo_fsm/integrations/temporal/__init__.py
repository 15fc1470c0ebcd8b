"""Background runs on Temporal, which holds ids alone: the conversation stays in the store."""

from covo_fsm._support.extras import needs

with needs("temporal"):
    from covo_fsm.integrations.temporal.activity import agent_activity
    from covo_fsm.integrations.temporal.client import attach, give_result, submit
    from covo_fsm.integrations.temporal.workflow import AgentWorkflow, Outcome, Verdict, Waiting

__all__ = [
    "AgentWorkflow",
    "Outcome",
    "Verdict",
    "Waiting",
    "agent_activity",
    "attach",
    "give_result",
    "submit",
]
