import pkgutil
from importlib import import_module

import covo_fsm


def test_every_name_in_an_all_exists():
    names = [module.name for module in pkgutil.walk_packages(covo_fsm.__path__, "covo_fsm.")]
    modules = [covo_fsm, *(import_module(name) for name in names if not name.endswith("__main__"))]
    listed = [(module, name) for module in modules for name in getattr(module, "__all__", ())]
    assert (covo_fsm, "Agent") in listed
    assert [(module.__name__, name) for module, name in listed if not hasattr(module, name)] == []
