"""Which of the four outcomes a call had. Doubt counts against the model."""

from collections.abc import Sequence
from types import NoneType
from typing import Any

from attrs import evolve

from covo_fsm.errors import Deny, OutcomeUnknown, ToolError
from covo_fsm.hooks.contexts import ToolContext
from covo_fsm.messages import ToolResult
from covo_fsm.rules.case import FALSE_TEXTS, Outcome
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.execution import Execution, FunctionCall
from covo_fsm.tools.notes import without_edit

MAY_BE_EMPTY = (NoneType, int, float, str, list, tuple, set, dict)


def outcome_of(
    context: ToolContext[Any],
    execution: Execution | None,
    has_run_before: bool,
    is_refused: bool = False,
    tool: Tool | None = None,
) -> Outcome:
    """The outcome of a call that has ended. What the function did counts, whatever middleware says.

    Args:
        has_run_before: Whether an earlier run may have begun this call.
        is_refused: Whether a rule refused the arguments that middleware left.
        tool: Its tool, which says how to read its value.
    """
    attempts = execution.attempts if execution else []
    is_answered = context.status == "completed" and not is_refused
    if is_answered and (not attempts or attempts[-1].is_complete):  # middleware may stand in
        return "false" if _has_returned_false(context.result, attempts, tool) else "returned"
    if has_run_before or len(attempts) > 1 or context.call_id in context._host.with_effects:
        return "unknown"
    if not attempts:
        return "unknown" if isinstance(context.error, OutcomeUnknown) else "nothing"
    error = None if attempts[0].has_returned else attempts[0].error
    declined = isinstance(error, ToolError | Deny) and not isinstance(error, OutcomeUnknown)
    return "nothing" if declined else "unknown"


def marked_if_misleading(
    result: ToolResult, value: object, tool: Tool | None, attempts: Sequence[FunctionCall] = ()
) -> ToolResult:
    """An audit has only the stored result, so that says if it was `False` where its text fails."""
    is_false = _has_returned_false(value, attempts, tool)
    text = without_edit(result.text)[0]
    return result if is_false == (text == "false") else evolve(result, is_false=is_false)


def _has_returned_false(value: object, attempts: Sequence[FunctionCall], tool: Tool | None) -> bool:
    """Whether the function gave `False`, or middleware did in its place."""
    return _is_false(value, tool) or bool(attempts and _is_false(attempts[-1].value, tool))


def _is_false(value: object, tool: Tool | None) -> bool:
    if type(value).__name__ in ("bool", "bool_"):  # NumPy has one of its own
        return not value
    # `user and user.code == code` gives `None` for a stranger, and a browser can only send text.
    is_empty = (
        value in FALSE_TEXTS
        if type(value) is str
        else isinstance(value, MAY_BE_EMPTY) and not value
    )
    return is_empty and tool is not None and tool.is_check
