"""What the tests of durable sessions share."""

import json

from covo_fsm import Agent, ToolContext, tool
from covo_fsm.testing import ScriptedProvider, call


class Ledger:
    """The outside world: lines in a file, which any process adds to and no crash takes back."""

    def __init__(self, path):
        self.path = path
        path.touch()

    def add(self, *entry):
        with self.path.open("ab", buffering=0) as file:
            file.write(b"\n%b\t" % json.dumps(entry).encode())

    def of(self, kind):
        # A kill may cut a line short, and then it lacks its closing tab.
        lines = [line for line in self.path.read_bytes().split(b"\n") if line.endswith(b"\t")]
        return [rest for first, *rest in map(json.loads, lines) if first == kind]

    @property
    def ran(self):
        """The label of each execution of a tool."""
        return [label for label, _ in self.of("ran")]


class WatchedStore:
    """Calls `before(records)` and `after(records)` around each write of another store."""

    def __init__(self, store, before=len, after=len):
        self.store, self.before, self.after = store, before, after
        self.read, self.delete, self.sessions = store.read, store.delete, store.sessions

    async def write(self, records, action):
        self.before(records)
        result = await action()
        self.after(records)
        return result

    async def open(self, session_id):
        return _WatchedJournal(self, await self.write((), lambda: self.store.open(session_id)))

    async def aclose(self):
        if aclose := getattr(self.store, "aclose", None):
            await aclose()


class _WatchedJournal:
    def __init__(self, watcher, journal):
        self.write, self.journal, self.records = watcher.write, journal, journal.records

    async def append(self, records, *, checkpoint=False):
        await self.write(records, lambda: self.journal.append(records, checkpoint=checkpoint))

    async def close(self):
        await self.write((), self.journal.close)


def shop(store, ledger, *batches, moment=lambda: None, **options):
    """An agent whose model asks for each batch of calls in turn, and then says "done".

    Its tools are `send` (on a thread), `charge` (idempotent) and `refund` (needs approval). Each
    takes a label and notes it in the ledger, with `moment()` before and after.
    """

    def act(context, label):
        moment()
        ledger.add("ran", label, context.idempotency_key)
        moment()
        return f"did {label}"

    def send(context: ToolContext, label: str) -> str:
        """Send a letter."""
        return act(context, label)

    @tool(idempotent=True)
    async def charge(context: ToolContext, label: str) -> str:
        """Charge a card."""
        return act(context, label)

    @tool(needs_approval=True)
    async def refund(context: ToolContext, label: str) -> str:
        """Refund an order."""
        return act(context, label)

    def respond(request):
        require_valid(request.messages)
        asked = sum(bool(getattr(message, "tool_calls", ())) for message in request.messages)
        return calls(batches[asked]) if asked < len(batches) else "done"

    return Agent(ScriptedProvider(respond), tools=[send, charge, refund], store=store, **options)


def calls(batch):
    """The calls that text such as "send:a refund:b" stands for."""
    return [call(name, label=label) for name, label in (w.split(":") for w in batch.split())]


def require_valid(messages):
    """The history law, checked without the engine's own `History`."""
    owed, seen = [], set()
    for message in messages:
        if message.role == "tool":
            assert owed and owed.pop(0) == message.call_id, f"{message} is out of place"
        else:
            assert not owed, f"{owed} have no result"
            owed = [each.id for each in getattr(message, "tool_calls", ())]
            assert len(seen | set(owed)) == len(seen) + len(owed), f"{owed} clash"
            seen.update(owed)
    assert not owed, f"{owed} have no result"


def results(messages):
    """Each call's result, by the label that the model gave it."""
    labels = {c.id: c.arguments["label"] for m in messages for c in getattr(m, "tool_calls", ())}
    return {labels[m.call_id]: m for m in messages if m.role == "tool"}
