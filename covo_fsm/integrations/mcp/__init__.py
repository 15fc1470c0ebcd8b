"""The tools of an MCP server, as an extension."""

from covo_fsm._support.extras import needs

with needs("mcp"):
    from covo_fsm.integrations.mcp.extension import MCPTools
    from covo_fsm.integrations.mcp.transports import Http, MCPConnectionError, Stdio

__all__ = ["Http", "MCPConnectionError", "MCPTools", "Stdio"]
