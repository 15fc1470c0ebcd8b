"""`invoke_tool`: one call, outside any run."""

from typing import Any

from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.messages import ToolResult
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.governor import governor_of
from covo_fsm.runtime.passage import Passage
from covo_fsm.tools.results import render


async def invoke(config: Config, context: ToolContext[Any]) -> Any:
    """Return the tool's value. A flow and rules judge it as the first call of a new session."""
    host = context._host
    config = config.bound_by(host.passed_down)
    if config.choosers:
        config = config.with_chosen(await config.chosen_tools(context))
    governor = governor_of(host, config)
    if governor is None or not governor.concerns(context.name):
        return await (await config.admit(context)).invoke()

    passage = Passage(governor, context, has_run_before=False)
    passage.require_in_stage()
    execution = await config.admit(context)
    passage.guard(execution)
    try:
        return await execution.invoke(before_start=passage.count)
    finally:
        if host.caller:  # then it is part of a run, whose session goes on
            outcome = passage.outcome()
            text = render(context.result)[0] if outcome in ("returned", "false") else ""
            await passage.conclude(text, outcome)
            await passage.tell_callers(ToolResult(context.call_id, context.name, text))
