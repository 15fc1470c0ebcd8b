"""Input that is ordinary in the field, and rare in a first test."""

from datetime import date
from decimal import Decimal
from typing import Any

from attrs import frozen

from covo_fsm.messages import File, Image, Prompt
from covo_fsm.model import ToolSpec
from covo_fsm.tools.examples import STYLES, example

# For a prompt, a reply or a result.
TEXTS = {
    "word": "Hi",
    "blank": " \n",
    "command": "/help",
    "number": "42",
    "json": '{"items": [1, null], "done": true}',
    "fenced": 'Here it is:\n\n```json\n{"a": 1}\n```\n\n```python\nprint("[1]")\n```',
    "unclosed": 'Here it is:\n```\n{"a": [1, <b>(',
    "symbols": "{name} {} {0 %s 5% \\1 \\d $x *? ') \" <a> & a=b=c: d:e, @ # |\t\r\n",
    "unicode": "Gr\u00fc\u00dfe \u0130 \u65e5\u672c \u05e9\u05dc e\u0301 \U0001f600 \u00b2\u2028.",
    "personal": "ada@example.com, +1 202-555-0143, 4111 1111 1111 1111, https://example.com/?a=1",
    "long": "All work and no play.\n" * 3000,
    "wide": "a" + "\U0001f600 \U0001f600\U0001f600\u20ac" * 4000,  # a cut splits a character
}
PICTURE = Image(b"\x89PNG\r\n\x1a\n", "image/png")
PROMPTS: dict[str, Prompt] = {
    **TEXTS,
    "picture": ["What is this?", PICTURE],
    "wordless": [Image(url="https://example.com/a.png")],
    "file": [File(b"%PDF-1.7", "application/pdf", name="a.pdf"), "Read this.", "Be brief."],
}


@frozen
class Invoice:
    """A result that has a JSON form, but is no JSON data."""

    due: date
    total: Decimal


RESULTS: dict[str, Any] = {
    **TEXTS,
    "empty": "",
    "none": None,
    "zero": 0,
    "false": False,
    "dict": {"rows": [{"id": 1, "name": None}], "share": 0.5},
    "list": [],
    "bytes": b"\xff\x00",
    "object": Invoice(date(2030, 1, 7), Decimal("19.90")),
    "picture": ["A chart.", PICTURE],
}

# `same` is alike in all sessions. The last four are a model's slips, which seldom fit the schema.
SLIPS = ("quoted", "wrong", "null", "missing")
ARGUMENTS = ("same", *STYLES, *SLIPS)
VARIANTS = ("", "usual", "large", *ARGUMENTS)  # `large` is for tools that do not really run


def made_up_arguments(spec: ToolSpec, variant: str, marker: str, given: Any = None) -> Any:
    """Arguments of one variant, or the usual ones. Those `given` stand for all that are valid."""
    text = {"same": "same", "full": f"{marker} \u00e9\u65e5\U0001f600 {{x}}'s"}.get(variant, marker)
    style = "full" if variant in (*SLIPS, "large") else variant
    arguments = example(spec.parameters, text, style=style) if given is None else dict(given)
    if variant == "large":
        return {k: v * 10**6 if type(v) in (int, float) else v for k, v in arguments.items()}
    if variant not in SLIPS:
        return arguments
    return {key: _slip(variant, value) for key, value in arguments.items() if variant != "missing"}


def _slip(variant: str, value: Any) -> Any:
    if variant == "quoted":
        return str(value) if type(value) in (int, float) else value
    if variant == "wrong":
        return [value] if isinstance(value, str) else "many"
    return None
