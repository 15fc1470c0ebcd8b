"""A terminal chat that goes on after a restart. The store is chat.db.

python chat.py [MODEL]    # such as openai:gpt-6-luna; with none, a scripted model counts your lines
"""

import sys

from covo_fsm import Agent, MessageEnd, MessageUpdate, ProviderError, printable
from covo_fsm.policies import CompactionHook
from covo_fsm.stores import SQLiteStore
from covo_fsm.testing import ScriptedProvider

SESSION = "terminal"


def count_lines(request):
    return f"That was line {sum(message.role == 'user' for message in request.messages)}."


def show(text):
    print(printable(text, keep="\n\t"), end="", flush=True)


def answer(agent, prompt):
    with agent.stream_sync(prompt, session_id=SESSION) as run:
        for event in run:
            if isinstance(event, MessageUpdate) and event.kind == "text":
                show(event.delta)
            elif isinstance(event, MessageEnd):
                show("\n" if event.status == "completed" else f" [{event.status}]\n")


def main(model=None):
    model = model or ScriptedProvider(count_lines)
    with Agent(model, store=SQLiteStore("chat.db"), hooks=[CompactionHook()]) as agent:
        for message in agent.history_sync(SESSION):
            show(f"{message.role}: {message.text}\n")
        for line in sys.stdin:
            try:
                if line.strip():
                    answer(agent, line.strip())
            except ProviderError as error:
                show(f"{error}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
