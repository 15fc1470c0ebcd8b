import subprocess
import sys

import pytest

from tests.support import ROOT

# Under --strict, an ignore that silences nothing is an error: each marks a mistake to be caught.
USER_CODE = """
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, assert_type

from covo_fsm import (
    Agent, BaseLifecycleHook, CallNext, Deny, Extension, LifecycleChain, Message, ModelContext,
    RunContext, Tool, ToolContext, ToolProvider, TransformContextProvider, tool,
)


@dataclass
class Deps:
    user: str


def guard(context: ToolContext[Deps]) -> None:
    raise Deny(context.deps.user)


@tool
def add(a: int, b: int) -> int:
    return a + b


@tool(before=[guard], needs_approval=lambda context: context.arguments["n"] > 1)
async def greet(context: ToolContext[Deps], n: int) -> str:
    return context.deps.user * n


class Hook(BaseLifecycleHook[Deps]):
    def before_turn(self, context: RunContext[Deps]) -> None:
        assert_type(context.deps, Deps)

    async def check_response(self, context: ModelContext[Deps]) -> None:
        context.deps.nobody  # type: ignore[attr-defined]


async def passing(context: ToolContext[Deps], call_next: CallNext) -> Any:
    return await call_next(context)


class Notes:
    name = "notes"

    async def init(self, agent: Agent[Deps]) -> None: ...
    def dispose(self) -> None: ...

    @tool
    def note(self, text: str) -> bool:
        return bool(text)

    def tools(self) -> list[Callable[..., Any]]:
        return [self.note]

    def transform_context(self, messages: list[Message], run: RunContext[Deps]) -> list[Message]:
        return messages


parts: tuple[Extension, ToolProvider, TransformContextProvider] = Notes(), Notes(), Notes()
agent = Agent[Deps](
    system_prompt=lambda context: context.deps.user,
    tools=[add, greet, Tool("raw", "", {}, lambda: 1)],
    hooks=[Hook(), LifecycleChain([Hook()])],
    middleware=[passing],
    extensions=[Notes()],
)
assert_type(add(1, 2), int)
assert_type(Notes().note("a"), bool)
assert_type(agent.run_sync("go", deps=Deps("ann")).output, str)
add(1, "2")  # type: ignore[arg-type]
Notes().note(1)  # type: ignore[arg-type]
agent.run_sync("go", deps="ann")  # type: ignore[arg-type]
tool(need_approval=True)  # type: ignore[call-overload]
Agent(extensions=[Hook()])  # type: ignore[list-item]
"""


@pytest.mark.deep
def test_a_type_checker_sees_through_tools_deps_hooks_and_extensions():
    command = [
        sys.executable,
        "-m",
        "mypy",
        "--strict",
        "--config-file=",
        "--follow-imports=silent",
    ]
    checked = subprocess.run([*command, "-c", USER_CODE], cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout + checked.stderr
