"""A request's system prompt, tools and settings as notes: whole, or by what has changed."""

from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice
from typing import Any

from covo_fsm._support.json import dumps
from covo_fsm.tracing.notes import Request
from covo_fsm.tracing.page.notes import Note, data_note

TITLES = {
    "system_prompt": "System prompt",
    "tools": "Tools",
    "settings": "Settings",
    "output": "Output schema",
}
MOST_LINES = 2000  # that are compared; the time for that can grow with their square


def parts_of(request: Request) -> Iterator[Note]:
    """All but the messages."""
    for name, title in TITLES.items():
        if part := getattr(request, name):
            yield Note(title, part) if isinstance(part, str) else data_note(title, part)


def changes_in(last: Request | None, request: Request) -> Iterator[Note]:
    """A note for each part that differs. A first request has them all."""
    if last is None:
        yield from parts_of(request)
        return
    for name, title in TITLES.items():
        if (old := getattr(last, name)) != (new := getattr(request, name)):
            yield Note(title, _difference(_lines(old), _lines(new)), "diff")


def _lines(part: Any) -> list[str]:
    if isinstance(part, list):
        return [line for tool in part for line in _tool_lines(tool)]
    return data_note("", part).text.split("\n") if part else []


def _tool_lines(tool: Any) -> Iterator[str]:
    """Each line begins with the tool's name, since only some of them are shown."""
    facts = dict(tool) if isinstance(tool, dict) else {"": tool}
    name, description = facts.pop("name", ""), str(facts.pop("description", ""))
    yield from (f"{name}: {line}" for line in description.split("\n"))
    yield f"{name} {dumps(facts).decode()}"


def _difference(old: list[str], new: list[str]) -> str:
    if max(len(old), len(new)) > MOST_LINES:
        before, after = set(old), set(new)
        lines = [f"-{x}" for x in old if x not in after] + [f"+{x}" for x in new if x not in before]
    else:
        lines = list(islice(unified_diff(old, new, n=0, lineterm=""), 2, None))
    return "\n".join(line for line in lines if not line.startswith("@@"))
