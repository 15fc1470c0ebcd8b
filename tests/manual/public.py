"""What the API reference covers. Both the site and the test of the docstrings go by this."""

import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import covo_fsm
from covo_fsm import RunContext

REFERENCE = Path(__file__).parents[2] / "docs/reference"
ENTRIES = {
    entry
    for page in REFERENCE.glob("*.md")
    for entry in re.findall(r"(?m)^::: (\S+)", page.read_text(encoding="utf-8"))
}
# Applications are given these and never make one, so their constructors are not shown.
NOT_CONSTRUCTED = {"AgentTool", "Config", "DetachedRun", "StreamedRun", "Tools", "TraceViolation"}
NOT_CONSTRUCTED |= {"Edge", "Stage", "SyncDetachedRun", "SyncStreamedRun", "TracingSession"}
# Classes whose other methods are for the engine's own use.
ONLY_METHODS = {
    "AgentMachine": {"options", "play"},
    "AgentTool": set(),
    "AgentWorkflow": {"decide", "pending"},
    "Config": set(),
    "Lifecycle": {"emit", "fire", "flush", "subscribe"},
    "Spend": set(),
    "Tool": {"parse"},
    "Tools": {"get"},
    "WebSearch": set(),
}


def public_modules():
    """Those with an `__all__`."""
    found = pkgutil.walk_packages(covo_fsm.__path__, "covo_fsm.")
    modules = [covo_fsm, *(import_module(each.name) for each in found if "._" not in each.name)]
    return [each for each in modules if hasattr(each, "__all__")]


def is_constructed(cls):
    is_protocol = getattr(cls.__init__, "__module__", "").startswith("typing")
    return not (is_protocol or issubclass(cls, RunContext) or cls.__name__ in NOT_CONSTRUCTED)


def is_shown(cls, name):
    """Whether a member has an entry of its own. The `_sync` twins are explained once for all."""
    if name.startswith("_") or name.endswith("_sync"):
        return False
    is_method = inspect.isroutine(getattr(cls, name, None))
    return not is_method or name in ONLY_METHODS.get(cls.__name__, {name})
