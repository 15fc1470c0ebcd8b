"""A Griffe extension, which shapes each entry of the reference as a user meets the object."""

import inspect
import re
import sys
from enum import Enum
from importlib import import_module

import attrs
import griffe

from tests.manual.public import ENTRIES, is_constructed, is_shown

OPTIONS = re.compile(r"Unpack\[(\w+)")
FIELDS = re.compile(r"^(?:Args|Attributes):\n((?: .*\n?)+)", re.MULTILINE)


class Entries(griffe.Extension):
    def on_package(self, *, pkg, **_):
        objects = list(_within(pkg)) if pkg.name == "covo_fsm" else []
        classes = {each: _loaded(each) for each in objects if each.is_class}
        classes = {entry: cls for entry, cls in classes.items() if inspect.isclass(cls)}
        by_name = {entry.name: entry for entry in classes}
        for each in objects:
            if each.is_function:
                _name_the_options(each, by_name)
        inherited = {entry: _from_bases(entry) for entry in classes}
        for entry, members in inherited.items():
            for name, member in members.items():
                entry.members.setdefault(name, member)
        for entry, cls in classes.items():
            _complete(entry, cls)
        for entry in filter(_has_entry, classes):
            if entry.docstring:  # now, while the fields that give it their types are there
                entry.docstring.parsed = entry.docstring.parse()
        for entry, cls in classes.items():
            _trim(entry, cls)
        hidden = {entry.name for entry in classes if not _has_entry(entry)}
        for entry in classes:
            entry.bases = [each for each in entry.bases if str(each).split("[")[0] not in hidden]


def _within(parent):
    for each in parent.members.values():
        if not each.is_alias and each.name != "__main__":
            yield each
            yield from _within(each)


def _loaded(entry):
    return getattr(import_module(entry.module.path), entry.name, None)


def _has_entry(entry):
    """Whether a page names it, or a package above it exports it."""
    parts = entry.module.path.split(".")
    above = [sys.modules[".".join(parts[:end])] for end in range(1, len(parts) + 1)]
    is_exported = any(entry.name in getattr(module, "__all__", ()) for module in above)
    return is_exported or entry.path in ENTRIES


def _from_bases(entry):
    """The constructor from any base, and all else from those that have no entry."""
    members = {}
    for name, member in entry.inherited_members.items():
        owner = member.final_target.parent
        if name == "__init__" or not _has_entry(owner):
            members[name] = member
    return members


def _name_the_options(function, classes):
    """Spell out `**options: Unpack[...]`, with a link to where each is explained."""
    last = str(function.parameters[-1].annotation) if len(function.parameters) else ""
    if not (match := OPTIONS.match(last)):
        return
    options = classes[match[1]]
    names = ", ".join(f"`{name}`" for name in _loaded(options).__annotations__)
    owner = function.parent if function.name == "__init__" else function
    if owner.docstring:
        summary, _, rest = owner.docstring.value.partition("\n\n")
        line = f"Keyword options ([`{options.name}`][{options.path}]): {names}."
        owner.docstring.value = "\n\n".join([summary, line, rest]).rstrip()


def _complete(entry, cls):
    """Add the constructor, and the fields that a base with no entry explains."""
    if attrs.has(cls) and is_constructed(cls):
        entry.set_member("__init__", _constructor(entry, cls))
    for base in entry.mro():
        section = base.docstring and not _has_entry(base) and FIELDS.search(base.docstring.value)
        if section and entry.docstring and not FIELDS.search(entry.docstring.value):
            entry.docstring.value += f"\n\n{section[0]}"


def _trim(entry, cls):
    """Leave out what is for the engine, and what the signature or the docstring has already."""
    lists_fields = issubclass(cls, Enum) or (attrs.has(cls) and not is_constructed(cls))
    for name, member in list(entry.members.items()):
        says_more = member.docstring or lists_fields
        if not (is_constructed(cls) if name == "__init__" else is_shown(cls, name) and says_more):
            del entry.members[name]


def _constructor(entry, cls):
    """Griffe does not see the `__init__` that attrs writes."""
    parameters = [griffe.Parameter("self", kind=griffe.ParameterKind.positional_or_keyword)]
    fields = {field.alias: field for field in attrs.fields(cls)}
    for name, each in inspect.signature(cls).parameters.items():
        default = fields[name].default
        if isinstance(default, attrs.Factory):
            default = default.factory()
        shown = f"{type(default).__name__}()" if attrs.has(type(default)) else repr(default)
        parameters.append(
            griffe.Parameter(
                name,
                annotation=entry.all_members[fields[name].name].annotation,
                kind=griffe.ParameterKind[each.kind.name.lower()],
                default=None if default is attrs.NOTHING else shown,
            )
        )
    return griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
