"""A front desk and three specialists, who hand one conversation to each other.

python triage.py [MODEL]    # such as openai:gpt-6-luna; with none, a scripted model
covo-fsm diagram --agent triage.py:make_agent
"""

import sys

from covo_fsm import Agent, Flow
from covo_fsm.testing import ScriptedProvider, call


def list_charges(order: str) -> list[str]:
    """List what the customer's card was charged for an order."""
    return ["80 euros on 3 May"]


def track_parcel(order: str) -> str:
    """Tell where an order's parcel is."""
    return "Out for delivery."


def search_manual(words: str) -> str:
    """Search the manuals of our products."""
    return "A kettle whose light blinks needs descaling."


# Each specialist has its own instructions and tools, and could have its own `model=`.
flow = Flow()
flow.stage("triage", prompt="Find out what the customer needs, and transfer them.")
flow.stage("billing", prompt="You explain charges.", tools=[list_charges])
flow.stage("shipping", prompt="You find parcels.", tools=[track_parcel])
flow.stage("repairs", prompt="You help with faulty products.", tools=[search_manual])

flow.handoff("triage", "billing", "The question is about a charge.")
flow.handoff("triage", "shipping", "The question is about a delivery.")
flow.handoff("triage", "repairs", "A product does not work.")
flow.handoff(["billing", "shipping", "repairs"], "triage", "The question is outside your field.")

QUESTIONS = ["Where is order A1?", "Was I charged twice for it?", "My kettle's light blinks."]
SCRIPT = [
    call("transfer_to_shipping"),
    call("track_parcel", order="A1"),
    "It is out for delivery.",
    call("list_charges", order="A1"),  # refused: only billing has this tool
    call("transfer_to_triage"),
    call("transfer_to_billing"),
    call("list_charges", order="A1"),
    "No, only once: 80 euros on 3 May.",
    call("transfer_to_triage"),
    call("transfer_to_repairs"),
    call("search_manual", words="kettle light blinks"),
    "It needs descaling.",
]


def make_agent(model=None):
    model = model or ScriptedProvider(SCRIPT)
    return Agent(model, system_prompt="You work for a shop. Be brief.", flow=flow)


def show(event):
    if event.type == "stage_change":
        print(f"  ({event.source} -> {event.dest})")
    elif event.type == "tool_skipped":
        print(f"  (refused {event.name!r})")


def main(model=None):
    with make_agent(model) as agent:
        agent.subscribe(show)
        for question in QUESTIONS:
            print(f"customer: {question!r}")
            # The stage is kept with the session, so the next question goes to the same specialist.
            result = agent.run_sync(question, session_id="customer-1")
            print(f"{result.stage}: {result.output!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
