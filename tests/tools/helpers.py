"""Small ways to make a tool and to have a model call it."""

from covo_fsm import Agent, tool
from covo_fsm.model import Delta
from covo_fsm.testing import ScriptedProvider


def taking(hint):
    """A tool with one parameter, `x`, of this type."""

    def echo(x):
        return x

    echo.__annotations__ = {"x": hint}
    return tool(echo)


def received(hint, data):
    """What a function gets for a parameter of this type."""
    return taking(hint).parse({"x": data})[1]["x"]


def written(name, text):
    """A call whose arguments are exactly this text."""
    return Delta("tool_call", text, 0, "c1", name)


def calling(*calls, **options):
    """An agent whose model makes these calls in one reply, and then answers."""

    def reply(request):
        return "done" if request.messages[-1].role == "tool" else list(calls) or "done"

    return Agent(ScriptedProvider(reply), **options)


async def told(agent, **options):
    """Run, and return the tool results as the model was sent them."""
    result = await agent.run("go", **options)
    assert result.output == "done"
    return [message for message in agent.model.requests[-1].messages if message.role == "tool"]
