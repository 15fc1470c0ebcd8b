"""The `Store` protocol, sentence by sentence."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any

from covo_fsm.errors import SessionBusy, StoreError
from covo_fsm.sessions.store import Store
from covo_fsm.testing.laws import Violation
from covo_fsm.testing.runner import running_loop, within

# Ids that a careless store confuses or chokes on.
ODD_IDS = (
    "x",
    "X",
    "x ",
    "x\x00y",
    "%",
    "_",
    "x:1",
    "x/y",
    "x_y",
    "x.y",
    "x*",
    "../x",
    "'; --",
    "\u00e9",
    "e\u0301",
    "\ud800",
    "y" * 1000,
)
ONE, TWO, THREE = b'{"n": 1,  "a":"\\u0000"}', '{"n":"\u00e9\U0001f600"}'.encode(), b'{"n":3}'
ODD_RECORDS = [" a\nb\r\n\u2028\\n\t,'\" ".encode(), b"007"]
MANY = 1100  # more than a page of most databases


def _expect(got: Any, wanted: Any, rule: str) -> None:
    if got != wanted:
        count = (
            f"{len(got)} of {len(wanted)}: " if isinstance(got, list) and len(wanted) > 9 else ""
        )
        raise Violation(f"the store's contract is broken: {rule}; got {count}{got!r:.200}")


async def _expect_error(work: Awaitable[Any], kind: type[Exception], rule: str) -> None:
    try:
        await work
    except kind:
        return
    raise Violation(f"the store's contract is broken: {rule} must raise {kind.__name__}")


async def check_contract(factory: Callable[[], Store], timeout: float) -> None:
    """Raise `Violation` at the first rule that the store breaks."""
    running_loop().watchdog.patience = 10 * timeout
    store, other, prefix = factory(), factory(), f"kit-{os.urandom(6).hex()}-"
    quick = (_records, _holding, _snapshots, _checkpoints, _all_or_none, _odd_ids)
    try:
        for rules in (*quick, _many_records, _many_sessions):
            seconds = timeout if rules in quick else 10 * timeout
            await within(seconds, rules(store, f"{prefix}{rules.__name__}"), "the store")
        await within(timeout, _two_stores(store, other, f"{prefix}two"), "the store")
    finally:
        for each in (store, other):
            if aclose := getattr(each, "aclose", None):
                await aclose()


async def _write(store: Store, id: str, records: list[bytes], checkpoint: bool = False) -> None:
    journal = await store.open(id)
    await journal.append(records, checkpoint=checkpoint)
    await journal.close()


async def _expect_records(store: Store, id: str, wanted: list[bytes], rule: str) -> None:
    """Both ways to read a session that is free."""
    _expect(list(await store.read(id)), wanted, rule)
    journal = await store.open(id)
    await journal.close()
    _expect(list(journal.records), wanted, f"{rule}, in journal.records too")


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
    await _expect_error(store.open(id), SessionBusy, "after a refusal, opening a held session")
    _expect(list(await store.read(id)), [ONE], "a refused deletion erases nothing")
    await first.close()
    await _expect_error(first.append([TWO]), StoreError, "writing to a closed journal")
    second = await store.open(id)
    await _expect_error(first.append([TWO]), StoreError, "writing to a session no longer held")
    await first.close()
    await _expect_error(store.open(id), SessionBusy, "after a former holder closes again, opening")
    await second.close()
    _expect(list(await store.read(id)), [ONE], "a former holder changes nothing")
    for turns in range(8):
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
    for number, id in enumerate(ids):  # also by the deletion of one whose id begins another's
        _expect(list(await store.read(id)), [b"%d" % number], "sessions are kept apart")
        await store.delete(id)


async def _snapshots(store: Store, id: str) -> None:
    await _write(store, id, given := list(ODD_RECORDS))
    given.clear()
    await _expect_records(store, id, ODD_RECORDS, "a record is any text, and is kept as it came")
    journal, read = await store.open(id), await store.read(id)
    await journal.append([TWO])
    _expect(list(journal.records), ODD_RECORDS, "journal.records stays as the session was opened")
    _expect(list(read), ODD_RECORDS, "what was read does not change with a later write")
    await journal.close()
    await store.delete(id)
    await _expect_records(store, id, [], "a deleted session is like a new one")
    _expect(id in await store.sessions(), False, "reading or opening a session does not list it")


async def _checkpoints(store: Store, id: str) -> None:
    for _ in range(2):  # the second time, after a deletion
        await _write(store, id, whole := [ONE])
        await _expect_records(store, id, [ONE], "a deletion erases the checkpoints too")
        for number in range(12):
            await _write(store, id, latest := [b"%d" % number, TWO], checkpoint=True)
            await _write(store, id, [THREE])
            await _expect_records(store, id, [*latest, THREE], "the latest checkpoint counts")
            whole = [*whole, *latest, THREE]
        kept = list(await store.read(id, superseded=True))
        _expect(kept, whole, "what each checkpoint supersedes is kept")
        await store.delete(id)
    await _write(store, id, [ONE], checkpoint=True)
    await _expect_records(store, id, [ONE], "a session may begin with a checkpoint")
    _expect(id in await store.sessions(), True, "a session with only a checkpoint is listed")
    await store.delete(id)


async def _all_or_none(store: Store, id: str) -> None:
    journal = await store.open(id)
    await journal.append(records := [ONE])
    for checkpoint in (False, True):
        before, batch = records, [b"%d" % (number + checkpoint) for number in range(30)]
        records = batch if checkpoint else before + batch
        writing = asyncio.ensure_future(journal.append(batch, checkpoint=checkpoint))
        while not writing.done():
            if (read := list(await store.read(id))) != before:
                _expect(read, records, "a reader sees all of an append, or none")
            await asyncio.sleep(0)
        await writing
    unwritable: Any = [49]  # a list can hold it, and no file or database can
    for checkpoint in (False, True):
        try:
            await journal.append([TWO, unwritable, THREE], checkpoint=checkpoint)
        except Exception:
            _expect(list(await store.read(id)), records, "an append that fails changes nothing")
        else:
            break
    await journal.close()
    await store.delete(id)


async def _many_records(store: Store, id: str) -> None:
    records = [b"%d" % number for number in range(MANY)]
    journal = await store.open(id)
    for record in records[:110]:
        await journal.append([record])
    await journal.append(records[110:])
    await journal.close()
    rule = "all records of a long session read back, in order"
    await _expect_records(store, id, records, rule)
    await _write(store, id, [ONE], checkpoint=True)
    _expect(list(await store.read(id, superseded=True)), [*records, ONE], rule)
    await store.delete(id)
    _expect(list(await store.read(id, superseded=True)), [], "deleting erases all records")


async def _many_sessions(store: Store, prefix: str) -> None:
    ids = [f"{prefix}{number}" for number in range(MANY // 4)]
    for id in ids:
        await _write(store, id, [ONE])
    listed = [id for id in await store.sessions() if id.startswith(prefix)]
    for id in ids:
        await store.delete(id)
    _expect(listed, sorted(ids), "all of many sessions are kept and listed")


async def _two_stores(store: Store, other: Store, id: str) -> None:
    """Two stores on the same data stand for two processes."""
    await _write(store, id, [ONE])
    if await other.read(id):
        journal = await store.open(id)
        held = "a session that another store on the same data holds"
        await _expect_error(other.open(id), SessionBusy, f"opening {held}")
        await _expect_error(other.delete(id), SessionBusy, f"deleting {held}")
        await journal.append([TWO])
        _expect(list(await other.read(id)), [ONE, TWO], "another store sees a write at once")
        await journal.close()
        await _write(other, id, [THREE])
        await _write(store, id, [ONE])
        await _expect_records(store, id, [ONE, TWO, THREE, ONE], "two stores take turns to write")
    await store.delete(id)
