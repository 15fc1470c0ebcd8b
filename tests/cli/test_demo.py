import json

import pytest

from tests.providers.mocks import delta, piece, streamed
from tests.providers.servers import Server, reply

TREE = """\
agent_start prompt stage=identify
  history_append user Verify ada@example.com with the verify tool, then refund order 7.
  turn_start #1
    message_start scripted
      message_update tool_call refund: {"order":7}
    message_end completed
    history_append assistant
    tool_skipped refund denied refund is not available in the stage identify. \
Beside your other tools, this stage has: verify.
    history_append tool
  turn_end completed
  turn_start #2
    message_start scripted
      message_update tool_call verify: {"email":"ada@example.com"}
      message_update tool_call refund: {"order":7}
    message_end completed
    history_append assistant
    tool_execution_start verify {"email":"ada@example.com"}
    tool_execution_end completed verify -> true
    history_append tool
    stage_change identify -> serve on=verify cause=tool
    tool_execution_start refund {"order":7}
    tool_execution_end completed refund -> Refunded.
    history_append tool
    stage_change serve -> done on=refund cause=tool
  turn_end completed
  turn_start #3
    message_start scripted
      message_update text: Order 7 is refunded.
    message_end completed
    history_append assistant
  turn_end completed
agent_end completed stage=done
"""


@pytest.fixture
def server():
    verify = piece("verify", '{"email":"eve@example.com"}', id="x")
    server = Server(streamed(verify), streamed(delta(content="No.")))
    yield server
    server.stop()


def test_the_demo_prints_its_tree_and_says_that_it_is_scripted(command):
    code, out, errors = command("demo")
    assert (code, out) == (0, TREE)
    assert "scripted model" in errors


@pytest.mark.parametrize(("given", "sent"), [("m", "m"), ("openai:m", "m"), ("m:8b", "m:8b")])
def test_the_demo_uses_the_model_that_it_is_given(given, sent, server, command):
    code, out, errors = command("demo", "--model", given, "--base-url", server.url)
    assert (code, errors) == (0, "")
    assert "tool_execution_end completed verify -> false\n" in out
    assert [json.loads(request.body)["model"] for request in server.requests] == [sent, sent]


def test_a_refused_key_fails_with_the_fix(server, command):
    server.answers = [reply(b'{"error": "who are you?"}', 401)]
    code, out, errors = command("demo", "--model", "m", "--base-url", server.url)
    assert code == 1
    assert out.splitlines()[-1].startswith("agent_end failed")
    assert "HTTP 401: who are you?" in errors and "OPENAI_API_KEY" in errors


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--base-url", "http://model.test"], "--base-url needs --model"),
        (["--model", "m", "--base-url", "nowhere"], "must be a URL"),
        (["--model", ""], "name is text"),
    ],
)
def test_bad_options_exit_with_2(arguments, says, command):
    code, out, errors = command("demo", *arguments)
    assert (code, out) == (2, "")
    assert says in errors
