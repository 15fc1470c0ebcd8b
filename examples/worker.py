"""A synchronous worker, as under Celery, RQ or cron. The store is worker.db.

python worker.py [MODEL]    # such as openai:gpt-6-luna; with none, a scripted model
"""

import sys

from covo_fsm import Agent, SessionNotFound, tool
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider, call


@tool
def route(team: str) -> str:
    """Hand the ticket to a team: billing or shipping."""
    print(f"(paging {team})")
    return f"Sent to {team}."


def respond(request):
    last = request.messages[-1]
    team = "billing" if "charged" in last.text else "shipping"
    return call("route", team=team) if last.role == "user" else last.text


def handle(agent, ticket_id, text):
    """A queue may deliver a job again: then this goes on from the journal, or gives the answer."""
    session_id = f"ticket-{ticket_id}"
    try:
        return agent.resume_sync(session_id).output
    except SessionNotFound:
        return agent.run_sync(text, session_id=session_id).output


def main(model=None):
    jobs = [(1, "I was charged twice."), (2, "My parcel is late."), (1, "I was charged twice.")]
    model = model or ScriptedProvider(respond)
    with Agent(model, tools=[route], store=SQLiteStore("worker.db")) as agent:
        for ticket_id, text in jobs:
            print(f"ticket {ticket_id}: {handle(agent, ticket_id, text)!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
