"""What a run gives its caller: a reply's output, or the result of a tool that ends the run."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from attrs import evolve

from covo_fsm._support.callbacks import awaited
from covo_fsm._support.json import dumps
from covo_fsm.errors import Deny, InvalidOutput, UsageError
from covo_fsm.messages import ToolResult
from covo_fsm.runtime.config import Config
from covo_fsm.runtime.run import Run
from covo_fsm.sessions.history import History, last_results
from covo_fsm.tools import notes
from covo_fsm.tools.collection import Tools
from covo_fsm.tools.output import OutputShape
from covo_fsm.tools.results import is_cut, render
from covo_fsm.tools.signature import Signature

TOO_LARGE = "the result of {} is over the size limit, so the output cannot be made from its record"


async def require_valid(run: Run, config: Config, output: Any) -> None:
    """Raise `InvalidOutput` if `validate_output` refuses this."""
    if (validate := config.validate_output) is None:
        return
    try:
        with run.stop.interruptible():
            verdict = await awaited(validate(output))
        if verdict is not None and verdict is not True and verdict is not output:
            if verdict:  # a reason or a corrected value, which must not pass for consent
                raise UsageError("validate_output returns nothing; to refuse, raise Deny")
            raise Deny("the output was refused")
    except Deny as denial:
        raise InvalidOutput(denial.reason) from denial
    run.stop.check()


def as_possible_output(run: Run, result: ToolResult, value: Any) -> ToolResult:
    """Keep a value that may become the output. Its result must tell "123" from 123."""
    run.values[result.call_id] = value
    return evolve(result, is_text=True) if type(value) is str else result


def ending_result(history: History, tools: Tools) -> ToolResult | None:
    """Of the results that a history ends in, the first success of a tool that ends the run."""
    for result in reversed(list(last_results(history.for_model))):
        tool = tools.get(result.name)
        if tool and tool.options.ends_run and not (result.is_error or result.in_doubt):
            return result
    return None


def output_from(result: ToolResult, config: Config, values: Mapping[str, Any]) -> Any:
    """A stored result as the output. Raises `InvalidOutput` if it is not of the output type.

    The tool's own value is lost in a restart, and is outdated if a persist hook has changed the
    text. It is then made again, as far as the tool's return annotation tells how.
    """
    text = notes.without_edit(result.text)[0]
    if config.output is not None:
        if is_cut(text):
            raise InvalidOutput(TOO_LARGE.format(result.name))
        with suppress(InvalidOutput):  # a text is stored without its quotes
            return config.output.parse(dumps(text).decode())
        return config.output.parse(text)
    if result.call_id in values and render(values[result.call_id])[0] == text:
        return values[result.call_id]
    if is_cut(text):
        raise UsageError(TOO_LARGE.format(result.name))
    if result.is_text:
        return text
    if (hint := Signature(config.tools[result.name].func, {}).return_hint()) is not str:
        with suppress(UsageError, InvalidOutput):
            return OutputShape(hint).parse(text)
    return text
