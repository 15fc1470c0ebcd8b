"""A call's arguments as the functions of a rule see them."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from covo_fsm._support.json import json_copy
from covo_fsm.errors import InvalidArguments
from covo_fsm.rules.decimals import Place, places_of_decimals, put_amounts
from covo_fsm.rules.selection import Call
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.results import UnfaithfulResult, as_data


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


def as_read(tool: Tool, data: dict[str, Any], values: dict[str, Any]) -> Reading:
    """What the function will get: after its types' validators, and with inner defaults.

    A rule that saw the model's own spelling could be passed by another.
    """
    read = dict(data)
    decimals: list[Place] = []
    for name, sent in data.items():
        value = values.get(tool.keyword_of(name), tool.default_values.get(name, sent))
        if type(value) in (str, int, float, bool):
            read[name] = value
        elif value is not sent:
            # Data that does not give the value again has lost something, as a masked secret has.
            with suppress(UnfaithfulResult, InvalidArguments, ValueError):
                written = as_data(value)
                if written == sent or tool.value_of(name, data | {name: written}) == value:
                    read[name] = written
            decimals += places_of_decimals(value, read[name], (name,))
    return Reading(tool.name, read, None, decimals)
