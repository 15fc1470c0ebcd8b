"""An application's own workflow, which Temporal imports again inside its sandbox."""

from datetime import timedelta

from temporalio import workflow

with workflow.unsafe.imports_passed_through():
    from covo_fsm.integrations.temporal import Outcome


@workflow.defn
class Report:
    @workflow.run
    async def run(self, outcome: Outcome) -> str:
        return f"{outcome.session_id} sandboxed={workflow.unsafe.in_sandbox()}"


@workflow.defn
class Payment:
    @workflow.run
    async def run(self, session_id: str) -> str:
        limit = timedelta(seconds=60)
        return await workflow.execute_activity("tell", session_id, start_to_close_timeout=limit)
