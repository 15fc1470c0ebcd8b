"""A call as a model wrote it, read as the one thing that it can mean."""

import json
import re
from collections.abc import Sequence
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec

from covo_fsm._support.json import WrittenFloat, dumps, parse_bounded, well_formed
from covo_fsm._support.schema import Schema, map_leaves
from covo_fsm.messages import ToolCall
from covo_fsm.model import ToolSpec

DECIMAL_PATTERN = r"^-?[0-9]+(\.[0-9]+)?$"  # a schema that has this one is that of a `Decimal`
MOST_ZEROS = 400  # that an exponent is written out to

# What chat templates put around a tool's name, and servers fail to take off.
TEMPLATE_TOKENS = re.compile(
    r"""
    <\|(channel|constrain|start)\|>\w* | ^(assistant|function)(?=<)
    | <[|\uff5c][^<>]{1,40}> | </?(tool_call|function)[=>] | \[(TOOL_CALLS|ARGS)\]
    | \bto= | \b(functions?|tools?|default_api)[.:/] | :\d{1,9}\b | \(\)$ | >$
    """,
    re.VERBOSE,
)
JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*+"?')
CONTROL_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
FRACTION_OR_EXPONENT = re.compile(r"[0-9][.eE][-+0-9]")

_loads_with_digits = msgspec.json.Decoder(float_hook=WrittenFloat).decode


def read_call(id: str, name: str, text: str, offered: Sequence[ToolSpec]) -> ToolCall:
    """The call of `name` whose arguments are this JSON text. It is `malformed` if they are not."""
    spec = _named(name, offered) or _named(TEMPLATE_TOKENS.sub(" ", name).strip(), offered)
    name = spec.name if spec else name
    try:
        arguments = read_json(text) if text.strip() else {}
        while type(arguments) is str and arguments.lstrip().startswith(("{", '"')):
            arguments = read_json(arguments)  # it was encoded once too often
    except ValueError as error:
        return ToolCall(id, name, {}, f"not valid JSON ({error})")
    if not isinstance(arguments, dict | None):
        return ToolCall(id, name, {}, "expected a JSON object")
    if FRACTION_OR_EXPONENT.search(text) or "\\u" in text:
        arguments = keep_digits(arguments, spec.parameters if spec else {})
    return ToolCall(id, name, arguments or {})


def _named(name: str, offered: Sequence[ToolSpec]) -> ToolSpec | None:
    for spec in offered:
        if spec.name == name:
            return spec
    return None


def read_json(text: str) -> Any:
    """Parse JSON whose strings may hold bare newlines. Pass the data to `keep_digits` next.

    Raises `ValueError` if it is invalid, is nested too deep, or gives one key two values.
    """
    try:
        data = parse_bounded(text)
    except ValueError:
        text = JSON_STRING.sub(lambda string: string[0].translate(CONTROL_ESCAPES), text)
        data = parse_bounded(text)
    # A key that came twice leaves the data a colon short, unless an escaped one makes up for it.
    if text.count(":") != dumps(data).count(b":") or "\\u003" in text:
        json.loads(text, object_pairs_hook=_one_value_each, parse_int=str, parse_float=str)
    return _loads_with_digits(well_formed(text)) if FRACTION_OR_EXPONENT.search(text) else data


def _one_value_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    made: dict[str, Any] = {}
    for key, value in pairs:
        if made.setdefault(key, value) != value:
            raise ValueError(f"the key {key!r:.80} comes twice, with different values")
    return made


def keep_digits(data: Any, schema: Schema) -> Any:
    """Data from `read_json` as plain JSON data.

    A float keeps neither 20 digits nor a last zero. So where the schema wants a `Decimal` or a
    string, such a number becomes text, which stays the same however it is stored. Where it wants
    an integer, a whole number becomes one.
    """
    return map_leaves(data, schema, WrittenFloat, read_number)


def read_number(written: WrittenFloat, rules: list[Schema]) -> int | float | str:
    """One number for `keep_digits`, in a place where these schemas may apply."""
    number, digits = float(written), written.text
    if any(rule.get("pattern") == DECIMAL_PATTERN for rule in rules):
        if repr(number) == digits and not digits.endswith("0"):
            return number
        exponent = digits.lower().partition("e")[2] or "0"
        return format(Decimal(digits), "f") if abs(float(exponent)) <= MOST_ZEROS else digits
    named = [rule["type"] for rule in rules if "type" in rule]
    types = {str(name) for names in named for name in ([names] if type(names) is str else names)}
    if "number" in types:
        return number
    if "integer" in types:
        return _whole(digits) if number.is_integer() else number
    return digits if "string" in types else number


def _whole(digits: str) -> int | str:
    """As a float, 1e23 is another whole number, and 1.00000000000000001 becomes one."""
    try:
        exact = Decimal(digits)
    except InvalidOperation:  # its exponent is beyond all use
        return digits
    return int(exact) if exact == int(exact) else digits
