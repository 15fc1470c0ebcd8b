"""What the README, the tutorial and the recipes show is what a reader who pastes them gets."""

import re
import runpy
import subprocess
import sys

import httpx
import pytest

from covo_fsm import ProviderError
from covo_fsm.testing import ScriptedProvider, use_model
from tests.support import ROOT

TUTORIAL = ROOT / "docs/tutorial.md"


def blocks(page, language):
    text = page.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)


def paste(page, folder):
    program = folder / "pasted.py"
    program.write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    return program


def output(program):
    command = [sys.executable, "-X", "utf8", program]
    done = subprocess.run(command, cwd=program.parent, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def shown(page):
    """The output that a page shows, without its notes."""
    return re.sub(r" +# .*", "", "".join(blocks(page, "text")))


def test_the_readmes_picture_is_drawn_from_its_code():
    code = blocks(ROOT / "README.md", "python")[0].removeprefix("# shop.py\n")
    assert (ROOT / "examples/shop.py").read_text(encoding="utf-8").split("\n\n", 1)[1] == code


def test_the_tutorial_shows_its_output_however_often_it_is_run(tmp_path):
    program = paste(TUTORIAL, tmp_path)
    assert output(program) == output(program) == shown(TUTORIAL)
    assert [(tmp_path / "flow.mmd").read_text(encoding="utf-8")] == blocks(TUTORIAL, "mermaid")


@pytest.mark.parametrize(
    "recipe",
    [page for page in sorted(ROOT.glob("docs/recipes/*.md")) if shown(page)],
    ids=lambda page: page.name,
)
def test_a_recipe_shows_its_output(recipe, tmp_path):
    assert output(paste(recipe, tmp_path)) == shown(recipe)


async def test_the_web_chat_keeps_visitors_apart_and_hides_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat = runpy.run_path(str(paste(ROOT / "docs/recipes/web-chat.md", tmp_path)))

    def count(request):
        if request.messages[-1].text == "Fail":
            return ["Well", ProviderError("private")]
        return f"Message {len(request.messages)}"

    async def visit(*prompts):
        transport = httpx.ASGITransport(chat["app"])
        async with httpx.AsyncClient(transport=transport, base_url="http://chat.test") as browser:
            await browser.get("/")
            return [(await browser.post("/ask", json={"text": text})).text for text in prompts]

    async with chat["agent"] as agent:
        with use_model(agent, ScriptedProvider(count)):
            assert await visit("Hi", "Hi") == ["Message 1", "Message 3"]
            failed = "Well [interrupted]\n[no answer: ProviderError]"
            assert await visit("Hi", "Fail") == ["Message 1", failed]
