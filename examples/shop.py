"""The README's agent, from which its picture is drawn. To run it, set OPENAI_API_KEY."""

from covo_fsm import Agent, Flow
from covo_fsm.rules import at_most


def verify(email: str, code: str) -> bool:
    """Check the code that we mailed to a customer."""
    return (email, code) == ("ada@example.com", "4711")


def refund(order: int) -> str:
    """Pay an order back."""
    return "Refunded."


flow = Flow()
flow.stage("identify", prompt="Find out who the customer is.")
flow.stage("serve", prompt="Help with their order.")
flow.stage("done", prompt="Say goodbye.")
flow.stage("review", prompt="Say that a person will check the refund.")
flow.edge("identify", "serve", on=verify, unknown="stay")
flow.edge("serve", "done", on=refund, unknown="review")  # after a crash, it may have paid

agent = Agent("openai:gpt-6-luna", flow=flow, rules=[at_most(3, verify)])

if __name__ == "__main__":
    print(agent.run_sync("I am ada@example.com, code 4711. Refund order 7.").output)
