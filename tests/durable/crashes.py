"""Kill a real process in the middle of a conversation, recover it, and check what ran.

`Crashes(make_store, folder)` suits any store. `make_store()` is called in several processes, and
must give a new store over the same sessions each time.
"""

import asyncio
import itertools
import json
import os
import random
import signal
import time
from collections import Counter

from covo_fsm import Approve, Reject, SessionBusy, SessionNotFound, to_json
from tests.durable.processes import FORK, PATIENCE, Child, die, in_child
from tests.durable.support import Ledger, WatchedStore, results, shop

RECOVERIES = ("resume", "continue_run", "new prompt")
BATCHES = ("send:a send:b charge:c refund:yes refund:edit refund:no", "send:d charge:e")
IDEMPOTENT = {"c", "e"}
DECISIONS = {
    "yes": Approve(by="desk"),
    "edit": Approve({"label": "edited"}, by="desk"),
    "edited": Approve(by="desk"),  # an edit that is on record is what `pending` shows
    "no": Reject("too late", by="desk"),
}


async def decide(agent, result):
    """Answer what is pending in parts: one call, and then the rest."""
    count = 1
    while result.pending:
        chosen = {call.id: DECISIONS[call.arguments["label"]] for call in result.pending[:count]}
        result, count = await agent.resume(result.session_id, chosen), None
    return result


class Crashes:
    """A moment is an event, or either side of a store's write or of a tool's effect."""

    def __init__(self, make_store, folder):
        self.make_store, self.folder = make_store, folder
        self.seen = Counter()  # what the crashes left behind, to show that they were not all alike
        session, ledger = self._new_case()
        self.moments = in_child(self._converse, session, ledger, None, None)
        asyncio.run(self._recover(session, ledger, "resume"))
        assert sorted(ledger.ran) == ["a", "b", "c", "d", "e", "edited", "yes"]
        self.seen.clear()

    def at_every_moment(self, recovery):
        for moment in range(self.moments):
            session, ledger = self._new_case()
            with Child(self._converse, session, ledger, moment, die) as child:
                child.wait_until_killed()
            self._check(session, ledger, recovery, f"killed at moment {moment}")

    def at_random(self, count, seed):
        """The parent kills, a random delay after a random moment: so also inside a commit."""
        rng = random.Random(seed)
        for _ in range(count):
            moment, delay = rng.randrange(self.moments), rng.uniform(0, 0.002)
            (session, ledger), reached = self._new_case(), FORK.Semaphore(0)
            with Child(self._converse, session, ledger, moment, reached.release) as child:
                assert reached.acquire(timeout=PATIENCE), child.result()
                time.sleep(delay)
                child.send_signal(signal.SIGKILL)
                child.wait_until_killed()
            self._check(session, ledger, rng.choice(RECOVERIES), f"{delay} s after {moment}")

    def _new_case(self):
        session = os.urandom(8).hex()
        return session, Ledger(self.folder / session)

    async def _converse(self, session, ledger, fatal, strike):
        numbers = itertools.count()

        def moment(_=None):
            if next(numbers) == fatal:
                strike()

        def written(records):
            for record in records:
                ledger.add("committed", record.decode())
            moment()

        def told(event):
            if event.type == "history_append":
                ledger.add("told", to_json(event.message))
            moment()

        store = WatchedStore(self.make_store(), moment, written)
        async with shop(store, ledger, *BATCHES, moment=moment) as agent:
            agent.subscribe(told)
            await decide(agent, await agent.run("Go.", session_id=session))
        count = next(numbers)
        if fatal is not None:
            if count <= fatal:  # else a run with fewer moments than the first would wait for ever
                strike()
            signal.pause()
        return count

    def _check(self, session, ledger, recovery, when):
        try:
            asyncio.run(self._recover(session, ledger, recovery))
        except Exception as error:
            error.add_note(f"{when}, and recovered by {recovery}")
            raise

    async def _recover(self, session, ledger, recovery):
        async with shop(self.make_store(), ledger, *BATCHES) as agent:
            await _wait_until_free(agent.store, session)
            before = await agent.history(session)
            _require_nothing_lost(ledger, before, records := await agent.store.read(session))
            waiting = _labels(call.arguments["label"] for call in await agent.pending(session))
            waiting |= _not_started(before, records) - results(before).keys()
            ran_before = ledger.ran
            assert not waiting & _labels(ran_before), "a call that ran is on record as waiting"

            try:
                if recovery == "new prompt":
                    result = await agent.run("Go on.", session_id=session)
                else:
                    result = await getattr(agent, recovery)(session)
            except SessionNotFound:
                assert not before and not ran_before
                self.seen["nothing stored"] += 1
                return
            result = await decide(agent, result)
            assert result.output == "done"
            assert list(result.messages) == await agent.history(session)
            assert list(result.messages[: len(before)]) == before

        asked = {c.arguments["label"] for m in before for c in getattr(m, "tool_calls", ())}
        left_open = asked - results(before).keys()
        ran_since = _labels(ledger.ran[len(ran_before) :])
        taken_up = set() if recovery == "new prompt" else left_open & (IDEMPOTENT | waiting)
        assert ran_since & asked == taken_up - {"no"}, "the wrong calls ran after the crash"
        _require_true_results(ledger, results(result.messages), left_open - taken_up - waiting)
        self.seen.update(
            {
                "pending": bool(waiting),
                "ran with no result": bool(left_open & _labels(ran_before)),
                "ran again": bool(ran_since & _labels(ran_before)),
            }
        )


def _calls(records):
    return [record["data"] for record in map(json.loads, records) if record["kind"] == "call"]


def _not_started(history, records):
    """The labels of the calls whose last record says that they wait for their turn."""
    states = {call["id"]: call["state"] for call in _calls(records)}
    calls = [call for message in history for call in getattr(message, "tool_calls", ())]
    return {c.arguments["label"] for c in calls if states.get(c.id) in ("waiting", "held")}


def _labels(ran):
    return {"edit" if label == "edited" else label for label in ran}


async def _wait_until_free(store, session):
    async with asyncio.timeout(PATIENCE):
        while True:
            try:
                return await (await store.open(session)).close()
            except SessionBusy:
                await asyncio.sleep(0.01)


def _require_nothing_lost(ledger, history, records):
    for kind, kept in ("told", map(to_json, history)), ("committed", map(bytes.decode, records)):
        promised = [text for (text,) in ledger.of(kind)]
        assert list(kept)[: len(promised)] == promised, f"something {kind} was lost"
    approved = {
        c["id"] for c in _calls(records) if c.get("decision", {}).get("decision") == "approve"
    }
    for message in history:
        for call in getattr(message, "tool_calls", ()):
            if call.name == "refund" and call.arguments["label"] in _labels(ledger.ran):
                assert call.id in approved, "a call ran before its approval was on record"


def _require_true_results(ledger, told, in_doubt):
    counts = Counter(ledger.ran)
    assert {label for label, count in counts.items() if count > 1} <= IDEMPOTENT
    assert not counts.keys() & {"no", "edit"}
    keys = {tuple(entry) for entry in ledger.of("ran")}
    assert len(keys) == len({key for _, key in keys}) == len(counts), "one key for each call"
    assert len(told) == len(" ".join(BATCHES).split())
    for label, result in told.items():
        assert ("outcome unknown" in result.text) == (label in in_doubt), result
        if label not in in_doubt:
            assert (not result.is_error) == (label in _labels(counts)), result
