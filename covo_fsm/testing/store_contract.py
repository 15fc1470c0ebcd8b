"""The `Store` protocol, sentence by sentence."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

from covo_fsm.errors import SessionBusy, StoreError
from covo_fsm.sessions.store import Store
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.runner import within

# Ids that a careless store confuses or chokes on.
ODD_IDS = (
    "x",
    "X",
    "x ",
    "x\x00y",
    "%",
    "../x",
    "'; --",
    "\u00e9",
    "e\u0301",
    "\ud800",
    "y" * 1000,
)
ONE, TWO, THREE = b'{"n": 1,  "a":"\\u0000"}', '{"n":"\u00e9\U0001f600"}'.encode(), b'{"n":3}'


def _expect(got: Any, wanted: Any, rule: str) -> None:
    if got != wanted:
        raise Violation(f"the store's contract is broken: {rule}; got {got!r:.200}")


async def _expect_error(work: Awaitable[Any], kind: type[Exception], rule: str) -> None:
    try:
        await work
    except kind:
        return
    raise Violation(f"the store's contract is broken: {rule} must raise {kind.__name__}")


async def check_contract(factory: Callable[[], Store], timeout: float) -> None:
    """Raise `Violation` at the first rule that the store breaks."""
    store, prefix = factory(), f"kit-{os.urandom(6).hex()}-"
    try:
        for rules in (_records, _holding, _odd_ids):
            await within(timeout, rules(store, f"{prefix}{rules.__name__}"), "the store")
    finally:
        if aclose := getattr(store, "aclose", None):
            await aclose()


async def _records(store: Store, id: str) -> None:
    async def read(**options: bool) -> list[bytes]:
        return list(await store.read(id, **options))

    journal = await store.open(id)
    _expect((list(journal.records), await read()), ([], []), "a new session has no records")
    _expect(id in await store.sessions(), False, "a session without records is not listed")
    await journal.append([ONE, TWO])
    await journal.append([TWO])
    _expect(await read(), [ONE, TWO, TWO], "records read back at once, unchanged and in order")
    await journal.append([THREE, ONE], checkpoint=True)
    await journal.append([large := b'"%b"' % (b"x" * 2**21)])
    await journal.close()
    _expect(await read(), [THREE, ONE, large], "reading begins at the last checkpoint")
    whole = [ONE, TWO, TWO, THREE, ONE, large]
    _expect(await read(superseded=True), whole, "what a checkpoint supersedes is kept")
    if aclose := getattr(store, "aclose", None):
        await aclose()
    journal = await store.open(id)
    _expect(list(journal.records), [THREE, ONE, large], "a journal opens at the last checkpoint")
    await journal.append([TWO])
    await journal.close()
    _expect(await read(superseded=True), [*whole, TWO], "a new journal appends to the old")
    await store.delete(id)
    await store.delete(id)
    _expect(await read(superseded=True), [], "deleting erases all records")
    _expect(id in await store.sessions(), False, "a deleted session is not listed")


async def _holding(store: Store, id: str) -> None:
    tries = await asyncio.gather(*(store.open(id) for _ in range(4)), return_exceptions=True)
    journals = [journal for journal in tries if not isinstance(journal, BaseException)]
    refused = sum(isinstance(outcome, SessionBusy) for outcome in tries)
    _expect((len(journals), refused), (1, 3), "of four that open at once, three get SessionBusy")
    first = journals[0]
    await first.append([ONE])
    await _expect_error(store.delete(id), SessionBusy, "deleting a held session")
    await first.close()
    second = await store.open(id)
    await _expect_error(first.append([TWO]), StoreError, "writing to a session no longer held")
    await first.close()
    await _expect_error(store.open(id), SessionBusy, "after a former holder closes again, opening")
    await second.close()
    _expect(list(await store.read(id)), [ONE], "a former holder changes nothing")
    for turns in range(4):
        opening = asyncio.ensure_future(store.open(id))
        for _ in range(turns):
            await asyncio.sleep(0)
        opening.cancel()
        await asyncio.wait([opening])
        if not opening.cancelled():
            await opening.result().close()
    await store.delete(id)  # SessionBusy here means that a cancelled `open` kept its hold


async def _odd_ids(store: Store, prefix: str) -> None:
    ids = [prefix + odd for odd in ODD_IDS]
    journals = [await store.open(id) for id in ids]
    await asyncio.gather(*(journal.append([b"%d" % n]) for n, journal in enumerate(journals)))
    for journal in journals:
        await journal.close()
    listed = [id for id in await store.sessions() if id.startswith(prefix)]
    _expect(listed, sorted(ids), "ids are opaque text, and are listed sorted")
    for number, id in enumerate(ids):
        _expect(list(await store.read(id)), [b"%d" % number], "sessions are kept apart")
        await store.delete(id)
