"""The tools of real MCP servers pass each vendor's rules for schemas. They are only listed."""

import pytest

from covo_fsm import Agent
from covo_fsm.integrations.mcp import MCPTools, Stdio
from tests.providers.standins.hosted import Hosted
from tests.support import ROOT

pytestmark = pytest.mark.live

PACKAGES = ROOT / "tests/live/node_modules"
SERVERS = {
    "reference": ["@modelcontextprotocol/server-everything/dist/index.js", "stdio"],
    "filesystem": ["@modelcontextprotocol/server-filesystem/dist/index.js", "."],
    "playwright": ["@playwright/mcp/cli.js", "--headless", "--caps=vision,pdf"],
}
MODELS = [
    "openai:gpt-6.3-astra",
    "openai-chat:gpt-4.1",
    "anthropic:claude-opus-5-6",
    "gemini:gemini-4-neon",
]


@pytest.mark.parametrize("server", SERVERS)
async def test_every_vendor_takes_a_servers_tools(server, tmp_path, monkeypatch, caplog):
    hosted, (script, *arguments) = Hosted(monkeypatch), SERVERS[server]
    tools = MCPTools(Stdio(["node", PACKAGES / script, *arguments], cwd=tmp_path))
    async with Agent(MODELS[0], extensions=[tools]) as agent:
        for model in MODELS:
            assert (await agent.run("Hello", model=model)).output == "ok"
    assert len(hosted.asked[0].body["tools"]) > 10
    assert [record for record in caplog.records if record.name.startswith("covo_fsm")] == []
