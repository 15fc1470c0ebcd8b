"""A call's arguments as the functions of a rule see them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from covo_fsm._support.json import json_copy
from covo_fsm.rules.decimals import Place, places_of_decimals, put_amounts
from covo_fsm.rules.selection import Call
from covo_fsm.tools.argument_forms import normal_form, value_in
from covo_fsm.tools.definition import Tool


class Reading(NamedTuple):
    """A call as JSON data, which is also how a rule remembers one."""

    name: str
    arguments: dict[str, Any]
    result: str | None = None
    decimals: Sequence[Place] = ()

    def call(self) -> Call:
        """A copy for a rule's functions."""
        arguments = json_copy(self.arguments)
        put_amounts(arguments, self.decimals)
        return Call(self.name, arguments, self.result)


def as_remembered(data: dict[str, Any]) -> Reading | None:
    """The call that a rule has stored, or `None` if the data lacks that form."""
    match {"result": None, "decimals": ()} | data:
        case {
            "name": str(name),
            "arguments": dict(arguments),
            "result": str() | None as result,
            "decimals": [*places],
        } if all(isinstance(place, list | tuple) and place for place in places):
            return Reading(name, arguments, result, places)
    return None


def as_read(tool: Tool, data: dict[str, Any], values: dict[str, Any]) -> Reading:
    """A call with these valid arguments."""
    normal = normal_form(tool, data, values)
    decimals: list[Place] = []
    for name, written in normal.items():
        if (value := value_in(values, tool, name, written)) is not written:
            decimals += places_of_decimals(value, written, (name,))
    return Reading(tool.name, normal, None, decimals)
