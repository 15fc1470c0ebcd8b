"""A server made with the MCP SDK, which gains tools: `python growing_server.py FIRST [PORT]`."""

import sys

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("growing", log_level="ERROR")


def add(name):
    server.add_tool(lambda: f"This is {name}.", name=name)


@server.tool()
async def learn(name: str, context: Context) -> str:
    add(name)
    await context.notify_tools_changed()
    return "Learnt."


if __name__ == "__main__":
    add(sys.argv[1])
    if sys.argv[2:]:
        server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
    else:
        server.run()
