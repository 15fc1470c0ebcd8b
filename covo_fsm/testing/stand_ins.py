"""What the kit makes up for an agent, and the errors that are therefore none of the agent's."""

import copy
import re
import traceback
from fnmatch import fnmatchcase
from typing import Any

from covo_fsm.errors import CovoError
from covo_fsm.flows import Flow
from covo_fsm.policies import ToolPermissions
from covo_fsm.testing.insides import names_in
from covo_fsm.testing.laws import PACKAGE
from covo_fsm.testing.model import KIT_TOOLS
from covo_fsm.tools.definition import Tool

NOT_RUN = "(not run)"
TOOK_IT_FOR_DATA = re.compile(rf"string indices|'str' object|{re.escape(NOT_RUN)}")


def stand_in_tool(name: str) -> Tool:
    """A tool for a name that a component knows, and its agent lacks."""

    async def answer(**_: Any) -> str:
        return NOT_RUN

    return Tool(name, "A stand-in.", {}, answer)


def stand_in_answer(tool: Tool | None, marker: str) -> str:
    """It has the session's marker if the real answer may have the session's data."""
    code = getattr(tool.func, "__code__", None) if tool and tool._context_names else None
    is_personal = code and {"state", "session_id"} & names_in(code)
    return f"{NOT_RUN} {marker}" if is_personal else NOT_RUN


def admitting_the_kit(extension: Any) -> Any:
    """`ToolPermissions` that deny the kit's tools as they do all strangers, made to allow them."""
    if type(extension) is not ToolPermissions:
        return extension
    opened, rules = copy.copy(extension), extension._rules
    opened._rules = dict(rules)
    for name in KIT_TOOLS - {"kit_extra"}:  # no rule may name that one, which only some runs have
        matching = (rule for key, rule in rules.items() if fnmatchcase(name, key))
        if next(matching, extension._default) == "deny":
            opened._rules[name] = "allow"
    return opened


def misses_data(error: BaseException) -> bool:
    """Whether code has not found the data that it expected."""
    kinds = (LookupError, TypeError, AttributeError, ValueError)
    return isinstance(error, kinds) and not isinstance(error, CovoError)


def needs_real_results(error: BaseException, flow: Flow | None) -> bool:
    """Whether it comes of reading a stand-in's answer, or from a flow or a rule, which may have."""
    if TOOK_IT_FOR_DATA.search(f"{error} {getattr(error, 'doc', '')}"):
        return True
    functions: list[Any] = [stage.prompt for stage in flow.stages.values()] if flow else []
    for by_trigger in flow.graph.leaving.values() if flow else ():
        for edge in (edge for edges in by_trigger.values() for edge in edges):
            functions += [edge.when, *edge.guard, *edge.after]
    of_flow = [getattr(function, "__code__", None) for function in functions]
    codes = (frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(code in of_flow or code.co_filename.startswith(f"{PACKAGE}rules") for code in codes)
