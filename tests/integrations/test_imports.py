import subprocess
import sys

import pytest

OPTIONAL = {
    *("mcp", "mcp_types", "opentelemetry", "ag_ui", "starlette", "fastapi", "pydantic"),
    *("psycopg", "psycopg_pool", "temporalio", "graphviz", "hypothesis", "django", "asgiref"),
}


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_the_core_loads_no_optional_library():
    packages = "covo_fsm, covo_fsm.integrations, covo_fsm.policies, covo_fsm.stores"
    loaded = python(f"import sys, {packages}; print(*sys.modules)").stdout.split()
    assert "covo_fsm.agent" in loaded
    assert not OPTIONAL & {name.partition(".")[0] for name in loaded}


@pytest.mark.parametrize(("extra", "library"), [("mcp", "anyio"), ("otel", "opentelemetry")])
def test_a_missing_library_says_which_extra_to_install(extra, library):
    code = f"import sys; sys.modules[{library!r}] = None; import covo_fsm.integrations.{extra}"
    assert f"covo-fsm[{extra}]" in python(code).stderr


def test_a_protocol_is_loaded_only_for_a_provider_that_speaks_it():
    show = "print(*(name for name in sys.modules if name.startswith('covo_fsm.providers.')))"
    code = f"import sys, covo_fsm; {show}; covo_fsm.Agent('gemini:m'); {show}"
    before, after = python(code).stdout.replace("covo_fsm.providers.", "").splitlines()
    assert before == "names"
    assert "gemini" in after and "openai" not in after and "anthropic" not in after
