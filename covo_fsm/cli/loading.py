"""Finding the agent or the rules that a command names."""

import os
import sys
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from inspect import iscoroutinefunction, signature
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from covo_fsm.agent import Agent
from covo_fsm.errors import UsageError
from covo_fsm.rules import Rule
from covo_fsm.rules.rulebook import listed_rules
from covo_fsm.tools.definition import Tool


def load_agent(target: str) -> Agent[Any, Any]:
    """The agent at "module:name" or "file.py:name". The name may be a function that makes one."""
    agent = _load(target, "agent")
    if not isinstance(agent, Agent):
        raise UsageError(
            f"{target} must be an Agent, or a plain function of no arguments that returns one; "
            f"got {type(agent).__name__}"
        )
    return agent


def load_rules(target: str) -> tuple[tuple[Rule, ...], list[Tool]]:
    """The same for a list of rules, or for an agent's. An agent's tools come with them."""
    found = _load(target, "rules")
    tools: list[Tool] = []
    if isinstance(found, Agent):
        with found:
            tools = found.reachable_tools_sync()
        found = found.config.rules
    if not (rules := listed_rules([found] if isinstance(found, Rule) else found)):
        raise UsageError(f"{target} has no rules")
    return rules, list({tool.name: tool for tool in tools}.values())


def _load(target: str, what: str) -> Any:
    module_name, _, name = target.rpartition(":")
    if (
        not module_name
        or not name
        or (module_name.startswith(".") and not module_name.endswith(".py"))
    ):
        raise UsageError(f"write the {what} as MODULE:NAME, like app:{what}, not {target!r}")
    module = _from_file(Path(module_name)) if module_name.endswith(".py") else _by_name(module_name)
    try:
        found = attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{module_name} has no {name!r}") from None
    return found() if _is_factory(found) else found


def _by_name(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {name} from {os.getcwd()}: {error}") from None


def _from_file(file: Path) -> ModuleType:
    """By its path, since its name may have a dot in it, or be that of another module."""
    if not file.is_file():
        raise UsageError(f"there is no file {file}")
    file = file.resolve()
    name = f"{file.stem}_agent" if file.stem in sys.modules else file.stem
    loader = SourceFileLoader(name, str(file))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    sys.path.insert(0, str(file.parent))
    loader.exec_module(module)
    return module


def _is_factory(found: Any) -> bool:
    try:
        signature(found).bind()
    except (TypeError, ValueError):
        return False
    return not iscoroutinefunction(found)
