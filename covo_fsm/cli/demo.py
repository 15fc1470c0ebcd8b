"""`covo-fsm demo`."""

import argparse
import sys

from covo_fsm.agent import Agent
from covo_fsm.cli.run import add_format, print_run
from covo_fsm.errors import UsageError
from covo_fsm.model import ModelRequest, Provider
from covo_fsm.providers import OpenAIChat
from covo_fsm.providers.vendors import VENDORS
from covo_fsm.testing.scripted import ScriptedProvider, call

PROMPT = "what is 17+25, use the add tool"


def add(a: int, b: int) -> int:
    """Add two integers"""
    return a + b


def _answer(request: ModelRequest) -> str:
    return f"The sum is {request.messages[-1].text}."


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help='a model\'s name, or a string like "openai:gpt-6-luna"')
    parser.add_argument("--base-url", help="the address of a Chat Completions server")
    add_format(parser)


def main(options: argparse.Namespace) -> int:
    model: Provider | str
    if options.model is None:
        if options.base_url:
            raise UsageError("--base-url needs --model")
        print(
            "Using a scripted model. For a real one: --model NAME --base-url URL", file=sys.stderr
        )
        model = ScriptedProvider([call("add", a=17, b=25), _answer])
    elif options.base_url or options.model.partition(":")[0] not in VENDORS:
        model = OpenAIChat(options.model.removeprefix("openai:"), base_url=options.base_url)
    else:
        model = options.model
    return print_run(Agent(model, tools=[add]), PROMPT, options.format, None)
