"""`MCPTools`: which of a server's tools an agent gets, under which names and options."""

import hashlib
import re
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Unpack

from covo_fsm import Agent, OutcomeUnknown, RunContext, Tool, ToolContext, ToolOptions, UsageError
from covo_fsm._support.log import log
from covo_fsm.integrations.mcp.link import Link
from covo_fsm.integrations.mcp.listing import Listed
from covo_fsm.integrations.mcp.results import is_verdict, text_of, value_of
from covo_fsm.integrations.mcp.transports import Http, Stdio

TOOL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")  # what every provider takes


class MCPTools:
    """An extension that gives an agent the tools of one MCP server.

    Args:
        server: How to reach it.
        prefix: Goes before each tool's name.
        include: The only tools to take, by the server's own names.
        overrides: The options of single tools, by those names. The other options are for all.
        trust_hints: Whether a tool is `idempotent` if the server calls it that, or read-only.
        connect_timeout: Seconds to connect in.
        name: The extension's, which must be unique in an agent. By default, made of the prefix.
    """

    def __init__(
        self,
        server: Stdio | Http,
        *,
        prefix: str = "",
        include: Iterable[str] | None = None,
        overrides: Mapping[str, ToolOptions] | None = None,
        trust_hints: bool = False,
        connect_timeout: float = 30.0,
        name: str | None = None,
        **options: Unpack[ToolOptions],
    ) -> None:
        if not isinstance(server, Stdio | Http):
            raise UsageError("server is Stdio([program, ...]) or Http(url)")
        if not TOOL_NAME.fullmatch(prefix or "_"):
            raise UsageError(f"prefix is made of letters, digits, _ and -, not {prefix!r}")
        if isinstance(include, str):
            raise UsageError("include is a list of the server's tool names")
        if not isinstance(trust_hints, bool):  # "false" would count as true
            raise UsageError(f"trust_hints is True or False, not {trust_hints!r}")
        if not connect_timeout > 0:
            raise UsageError(f"connect_timeout is seconds above 0, not {connect_timeout!r}")
        self._overrides = dict(overrides or {})
        for given in (options, *self._overrides.values()):  # a mistake shows before any server runs
            if not isinstance(given, Mapping):
                raise UsageError('overrides is like {"delete": {"needs_approval": True}}')
            Tool("mcp", "", {}, lambda: None, **given)
        self.name = name or f"mcp {prefix}".strip()
        self._server = server
        self._prefix = prefix
        self._include = None if include is None else set(include)
        self._trust_hints = trust_hints
        self._connect_timeout = connect_timeout
        self._options = options
        self._link = Link(server, connect_timeout)
        self._tools: list[Tool] = []  # those that the agent opened with
        self._latest: tuple[dict[str, Listed], dict[str, Tool]] = {}, {}

    def __repr__(self) -> str:
        return f"MCPTools({self._server!r}, prefix={self._prefix!r})"

    async def init(self, agent: Agent[Any, Any]) -> None:
        """Connect, and list the tools. Raises `MCPConnectionError`."""
        self._link = Link(self._server, self._connect_timeout)
        weakref.finalize(agent, self._link.abandon).atexit = False
        self._latest = {}, {}
        try:
            listed = await self._link.tools()
            tools = self._chosen(listed, named={*(self._include or ()), *self._overrides})
            self._tools, self._latest = list(tools.values()), (listed, tools)
        except BaseException:
            await self.dispose()
            raise

    async def dispose(self) -> None:
        """Disconnect, and wait until a child process is gone."""
        await self._link.close()

    def tools(self) -> list[Tool]:
        """The tools that the server had as the agent opened."""
        return list(self._tools)

    async def tools_for_turn(self, context: RunContext[Any]) -> list[Tool]:
        """The tools that it has now; or while it cannot be reached, those that it had last."""
        listed = await self._link.latest_tools()
        if listed is not None and listed is not self._latest[0]:
            self._latest = listed, self._chosen(listed)
        return list(self._latest[1].values())

    def _chosen(self, listed: dict[str, Listed], named: Collection[str] = ()) -> dict[str, Tool]:
        """By the server's names. It is an error if one of those `named` is missing or invalid."""
        if missing := set(named) - listed.keys():
            raise UsageError(
                f"{self!r} has no tool {min(map(repr, missing))}. It has: {sorted(listed)!s:.2000}"
            )
        tools, (listed_before, made_before) = {}, self._latest
        for name, each in listed.items():
            if name in made_before and each == listed_before[name]:
                tools[name] = made_before[name]
            elif self._include is None or name in self._include:
                try:
                    tools[name] = self._tool(name, each)
                except UsageError as error:
                    if name in named:
                        raise UsageError(f"{self!r}: {error}") from None
                    log.warning("%r leaves out %s", self, error)
        return tools

    def _tool(self, name: str, listed: Listed) -> Tool:
        hints = listed["annotations"] if isinstance(listed.get("annotations"), dict) else {}
        read_only = hints.get("readOnlyHint") is True
        options: ToolOptions = {}
        if self._trust_hints:
            options["idempotent"] = read_only or hints.get("idempotentHint") is True
        options |= self._options | self._overrides.get(name, {})
        if options.get("parallel") is None:
            options["parallel"] = read_only

        # The context's name is one that no server's parameter will have.
        async def call(_covo_fsm_context: ToolContext[Any], /, **arguments: Any) -> Any:
            context = _covo_fsm_context
            result = await self._link.call(name, arguments, context.update, context.timeout)
            if result.is_error:  # which a server also sends for a crash halfway through
                text = self._server._masked(text_of(value_of(result)))
                raise OutcomeUnknown(text or "The tool failed.")
            return value_of(result)

        if is_verdict(listed.get("outputSchema")):
            call.__annotations__["return"] = bool | None
        description, schema = listed.get("description") or "", listed.get("inputSchema", {})
        return Tool(_fitting(self._prefix + name), description, schema, call, **options)


def _fitting(name: str) -> str:
    """A name that providers take. It depends on no other tool's, so that it never moves."""
    if TOOL_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(name.encode()).hexdigest()[:8]
    start = "" if TOOL_NAME.match(name) else "_"
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', (start + name)[:55])}_{digest}"
