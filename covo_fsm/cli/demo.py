"""`covo-fsm demo`: a model tries a call that its flow does not allow, and recovers."""

import argparse
import sys

from covo_fsm.agent import Agent
from covo_fsm.cli.run import add_format, print_run
from covo_fsm.errors import UsageError
from covo_fsm.flows import Flow
from covo_fsm.model import Provider
from covo_fsm.providers import OpenAIChat
from covo_fsm.providers.vendors import VENDORS
from covo_fsm.testing.scripted import ScriptedProvider, ScriptedReply, call

PROMPT = "Verify ada@example.com with the verify tool, then refund order 7."
SCRIPT: list[ScriptedReply] = [
    call("refund", order=7),  # refused: the customer is not verified yet
    [call("verify", email="ada@example.com"), call("refund", order=7)],
    "Order 7 is refunded.",
]


def verify(email: str) -> bool:
    """Check that an email address is a customer's."""
    return email == "ada@example.com"


def refund(order: int) -> str:
    """Pay an order back."""
    return "Refunded."


flow = Flow()
flow.stage("identify")
flow.stage("serve")
flow.stage("done")
flow.edge("identify", "serve", on=verify, unknown="stay")
flow.edge("serve", "done", on=refund, unknown="done")  # when in doubt, do not pay again


def make_agent(model: Provider | str | None = None) -> Agent[None, str]:
    return Agent(ScriptedProvider(SCRIPT) if model is None else model, flow=flow)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help='a model\'s name, or a string like "openai:gpt-6-luna"')
    parser.add_argument("--base-url", help="the address of a Chat Completions server")
    add_format(parser)


def main(options: argparse.Namespace) -> int:
    model = options.model
    if model is None:
        if options.base_url:
            raise UsageError("--base-url needs --model")
        print(
            "Using a scripted model. For a real one: --model NAME --base-url URL", file=sys.stderr
        )
    elif options.base_url or model.partition(":")[0] not in VENDORS:
        model = OpenAIChat(model.removeprefix("openai:"), base_url=options.base_url)
    return print_run(make_agent(model), PROMPT, options.format, None)
