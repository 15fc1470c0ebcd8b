"""Tools whose results come from the browser."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from attrs import frozen
from starlette.exceptions import HTTPException

from covo_fsm import Agent, Deferred, PendingCall, RunContext, Tool, UsageError
from covo_fsm._support.callbacks import awaited
from covo_fsm.integrations.agui.inbound import Declaration, parsed

MAX_DECLARATION = 16_384  # the characters of a description and the bytes of a schema, together
IN_THE_BROWSER = {"ag_ui": "front-end tool"}


async def _defer() -> None:
    raise Deferred(IN_THE_BROWSER)


class _FrontendTool(Tool):
    def parse(self, arguments: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """A client's schema is never run, since one `pattern` could hold the event loop."""
        return dict(arguments), {}


@lru_cache(maxsize=256)
def _tool(name: str, description: str = "", schema: bytes = b"null", enabled: bool = True) -> Tool:
    parameters = parsed(f"the parameters of {name}", schema, dict[str, Any] | None)
    return _FrontendTool(name, description, parameters or {}, _defer, enabled=enabled)


@frozen
class BrowserTools:
    """The names of the tools that a client may declare, and of the server's that it may answer."""

    frontend: frozenset[str]
    answerable: frozenset[str]

    def __contains__(self, name: str) -> bool:
        return name in self.frontend or name in self.answerable

    def check(self, agent: Agent[Any, Any]) -> None:
        """Raise `UsageError` for a name that a client could not have to itself."""
        for name in self.frontend:
            _tool(name, enabled=False)
            if name in agent.tools or name in self.answerable:
                raise UsageError(f"frontend_tools has {name!r}, which is a tool of the server")

    def awaited(self, pending: Iterable[PendingCall]) -> dict[str, PendingCall]:
        """The calls that a browser is to answer, by id."""
        return {call.id: call for call in pending if self._is_awaited(call)}

    def _is_awaited(self, call: PendingCall) -> bool:
        names = self.frontend if call.data == IN_THE_BROWSER else self.answerable
        return call.kind == "result" and call.name in names

    def for_run(self, agent: Agent[Any, Any], declarations: Iterable[Declaration]) -> Any:
        """A run's `tools=`. It has every front-end name, so the engine notices any namesake."""
        declared = self._declared(declarations)
        if not self.frontend:
            return None
        more = [declared.get(name) or _tool(name, enabled=False) for name in sorted(self.frontend)]
        if (choose := agent.config.choose_tools) is None:
            return [*agent.config.tools, *more]

        async def choose_more(context: RunContext[Any]) -> list[Any]:
            return [*await awaited(choose(context)), *more]

        return choose_more

    def _declared(self, declarations: Iterable[Declaration]) -> Mapping[str, Tool]:
        tools = {}
        for each in declarations:
            if each.name in self.answerable:  # CopilotKit declares whatever it has a handler for
                continue
            if each.name not in self.frontend:
                raise HTTPException(422, f"the tool {each.name!r:.80} is not in frontend_tools")
            if each.name in tools:
                raise HTTPException(422, f"there are two tools named {each.name!r}")
            if len(each.description) + len(each.parameters) > MAX_DECLARATION:
                raise HTTPException(413, f"tool {each.name!r} is over {MAX_DECLARATION} characters")
            try:
                tools[each.name] = _tool(each.name, each.description, bytes(each.parameters))
            except (UsageError, RecursionError) as error:
                raise HTTPException(422, f"{error!s:.400}") from None
        return tools
