"""A call's arguments as the functions of a rule see them."""

from contextlib import suppress
from decimal import Decimal
from typing import Any

from covo_fsm.errors import InvalidArguments
from covo_fsm.tools.definition import Tool
from covo_fsm.tools.results import UnfaithfulResult, as_data


def as_read(tool: Tool, data: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """What the function will get, as JSON data: after its types' validators, with inner defaults.

    A rule that saw the model's own spelling could be passed by another.
    """
    read = dict(data)
    for name, sent in data.items():
        value = values.get(tool.keyword_of(name), sent)
        if type(value) in (str, int, float, bool):
            read[name] = value
        elif isinstance(value, Decimal) and Decimal(repr(float(value))) == value:
            read[name] = float(value)
        elif value is not sent:
            # Data that does not give the value again has lost something, as a masked secret has.
            with suppress(UnfaithfulResult, InvalidArguments, ValueError):
                written = as_data(value)
                if written == sent or tool.value_of(name, data | {name: written}) == value:
                    read[name] = written
    return read
