"""Mistakes that show only in a rich world. Each class's docstring is a pattern for its failure."""

import asyncio
import atexit
import json
import os
import sqlite3
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from time import sleep

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Deny,
    Flow,
    SessionBusy,
    StoreError,
    ToolContext,
    ToolError,
    UserMessage,
)
from covo_fsm.policies import ToolPermissions
from covo_fsm.rules import at_most
from covo_fsm.stores import MemoryStore
from tests.testing.faulty import Extension


class Middleware(Extension):
    def middleware(self):
        return [self.wrap]


class Hooked(Extension):
    def lifecycle_hook(self):
        return self


# What is not put back


class SemaphoreWithNoFinally(Middleware):
    """the room in SemaphoreWithNoFinally.slots is 499 and not 500"""

    def __init__(self):
        self.slots = asyncio.Semaphore(500)

    async def wrap(self, context, call_next):
        await self.slots.acquire()
        result = await call_next(context)
        self.slots.release()
        return result


class CountsRunsThatAreCancelled:
    """active is 1 and not 0(?s:.*)In run 1, the (caller|run)"""

    active = 0

    def before_any_run(self, context):
        self.active += 1

    def after_any_run(self, context):
        if context.status != "cancelled":
            self.active -= 1


class WaitsBeforeItsTry(Middleware):
    """size of WaitsBeforeItsTry.busy(?s:.*)(cancelled while the run was waiting|left the stream)"""

    def __init__(self):
        self.busy = []

    async def wrap(self, context, call_next):
        await asyncio.sleep(0.01)
        self.busy.append(context.call_id)
        await asyncio.sleep(0.01)
        try:
            return await call_next(context)
        finally:
            self.busy.remove(context.call_id)


class BusyFlagInState:
    """no ruin.*context.state\\['busy'\\]"""

    def before_agent_run(self, context):
        if context.state.get("busy"):
            raise Deny("Still busy.")
        context.state["busy"] = True

    def after_turn(self, context):
        if context.status == "completed":
            context.state["busy"] = False


class ThreadOutlivesDispose(Extension):
    """the thread of ThreadOutlivesDispose.poll"""

    def init(self, agent):
        threading.Thread(target=self.poll, daemon=True).start()

    def poll(self):
        time.sleep(1)


class PoolIsNeverShutDown(Hooked):
    """the thread of a ThreadPoolExecutor"""

    def init(self, agent):
        self.pool = ThreadPoolExecutor(1)

    async def after_turn(self, context):
        await asyncio.wrap_future(self.pool.submit(len, ""))


class TimerIsNotCancelled:
    """a timer that TimerIsNotCancelled.before_any_run has set"""

    def before_any_run(self, context):
        asyncio.get_running_loop().call_later(60, context.stop, Deny("Too slow."))


class FileStaysOpen(Extension):
    """a file or a socket is still open"""

    def init(self, agent):
        self.log = os.open(os.devnull, os.O_WRONLY)


class ScratchFileStaysOnFailure(Middleware):
    """the temporary file"""

    async def wrap(self, context, call_next):
        folder = tempfile.mkdtemp()
        result = await call_next(context)
        os.rmdir(folder)
        return result


class ToolSwallowsCancellation(Extension):
    """the tool fetch swallowed CancelledError"""

    def tools(self):
        return [self.fetch]

    async def fetch(self) -> str:
        """Fetch it."""
        with suppress(BaseException):
            await asyncio.sleep(0.1)
        return "Done."


class DeniesAfterItHasNoted:
    """DeniesAfterItHasNoted.(?s:.*)prompt='swordfish'"""

    def __init__(self):
        self.open_runs = set()

    def before_any_run(self, context):
        self.open_runs.add(context.run_id)
        if context.prompt == "swordfish":
            raise Deny("Not that.")

    def after_any_run(self, context):
        self.open_runs.remove(context.run_id)


class ForgetsToReturn(Middleware):
    """does it lack a return"""

    async def wrap(self, context, call_next):
        await call_next(context)


class AsksForEver:
    """kit_any was approved, and a guard asks again"""

    def before_tool_batch(self, context):
        amounts = [call.arguments.get("amount") for call in context.calls]
        if any(isinstance(amount, int | float) and amount > 1000 for amount in amounts):
            raise ApprovalRequired("That is a lot.")


# Long and varied input


class LastFifty(Extension):
    """history.*LastFifty.transform_context"""

    def transform_context(self, messages, context):
        return messages[-50:]


class CutsBytes(Middleware):
    """UnicodeDecodeError"""

    async def wrap(self, context, call_next):
        result = await call_next(context)
        return result.encode()[:20_000].decode() if isinstance(result, str) else result


class PromptIsText:
    """AttributeError(?s:.*)prompt='picture'"""

    def before_agent_run(self, context):
        context.prompt.lower()


class ReadsTheFence:
    """JSONDecodeError(?s:.*)text:fenced"""

    def check_response(self, context):
        if "```" in context.response.text:
            json.loads(context.response.text.split("```")[1])


class AmountIsANumber:
    """TypeError(?s:.*)any:"""

    def before_tool_batch(self, context):
        if any(call.arguments.get("amount", 0) > 100 for call in context.calls):
            raise Deny("Too much.")


class ResultIsJson(Extension):
    """not JSON serializable"""

    def after_hooks(self):
        return [lambda context: json.dumps(context.result)]


class Average(Extension):
    """ZeroDivisionError"""

    def tools(self):
        return [self.average]

    async def average(self, numbers: list[float]) -> float:
        """The mean."""
        return sum(numbers) / len(numbers)


class EveryRunHasASession:
    """AttributeError(?s:.*)session=None"""

    def before_any_run(self, context):
        context.session_id.encode()


# Races, restarts and other sessions


class ChecksBeforeMarksAfter(Extension):
    """a race: of 2 calls of kit_once, 2 get through side by side, and 1 one"""

    def before_hooks(self):
        return [self.check]

    def after_hooks(self):
        return [self.mark]

    def check(self, context):
        if repr(context.arguments) in context.state.get("done", ()):
            raise Deny("Once is enough.")

    def mark(self, context):
        context.state.setdefault("done", []).append(repr(context.arguments))


class LosesAnUpdate(Extension):
    """a race: 2 calls of add change context.state\\['total'\\] by 1"""

    def tools(self):
        return [self.add]

    async def add(self, context: ToolContext) -> str:
        """Add one."""
        total = context.state.get("total", 0)
        await asyncio.sleep(0.01)
        context.state["total"] = total + 1
        return "Added."


class SetsUpOnlyForAPrompt:
    """KeyError(?s:.*)restart=True"""

    def __init__(self):
        self.turns = {}

    def before_agent_run(self, context):
        self.turns[context.session_id] = 0

    def before_turn(self, context):
        self.turns[context.session_id] += 1


class CacheForAll(Middleware):
    """not kept apart"""

    def __init__(self):
        self.cache = {}

    def key(self, context):
        return context.name, repr(context.arguments)

    async def wrap(self, context, call_next):
        if not context.idempotent or self.key(context) not in self.cache:
            self.cache[self.key(context)] = await call_next(context)
        return self.cache[self.key(context)]


class CacheWithoutArguments(CacheForAll):
    """faithful results.* got the result of"""

    def key(self, context):
        return context.session_id, context.name


class TurnsOnSelf:
    """runs that overlap .* TurnsOnSelf.turns"""

    def before_any_run(self, context):
        self.turns = 0

    def before_turn(self, context):
        self.turns += 1
        if self.turns > 30:
            raise Deny("Too many turns.")


class StartTimeOnSelf(Middleware):
    """that overlap .* StartTimeOnSelf.start"""

    async def wrap(self, context, call_next):
        self.start = time.perf_counter()
        result = await call_next(context)
        context.emit("took", time.perf_counter() - self.start)
        return result


class SharesItsDefault:
    """two have one dict in their state, at turns"""

    def __init__(self):
        self.default = {"count": 0}

    def before_turn(self, context):
        context.state.setdefault("turns", self.default)["count"] += 1


class SummaryForAll(Extension):
    """not kept apart"""

    summary = None

    def transform_context(self, messages, context):
        if len(messages) < 30:
            return messages
        self.summary = self.summary or UserMessage(messages[0].text)
        return [self.summary, *messages]


# Blocking


class Sleeps:
    """Sleeps.after_turn blocks the event loop with time.sleep"""

    def after_turn(self, context):
        time.sleep(0.005)


class WaitsInALibrary:
    """WaitsInALibrary.before_turn blocks the event loop"""

    def before_turn(self, context):
        sleep(0.08)


class HoldsAThreadLockAcrossAnAwait(Middleware):
    """HoldsAThreadLockAcrossAnAwait.wrap blocks the event loop"""

    def __init__(self):
        self.lock = threading.Lock()

    async def wrap(self, context, call_next):
        with self.lock:
            return await call_next(context)


# Agents


async def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


async def verify(customer: str) -> dict:
    """Check who it is."""
    return {"known": True}


def behind_permissions():
    """With SemaphoreWithNoFinally, .*the room in"""
    extensions = [ToolPermissions({"pay": "allow"}), SemaphoreWithNoFinally()]
    return Agent(tools=[pay], extensions=extensions)


def bug_in_a_later_stage():
    """With share, .*ZeroDivisionError"""

    async def share(context, call_next):
        if context.name == "pay" and 100 / context.arguments["amount"] > 200:
            raise ToolError("Too little.")
        return await call_next(context)

    flow = Flow()
    flow.stage("identify")
    flow.stage("serve", tools=[pay])
    flow.edge("identify", "serve", on=verify, unknown="stay")
    return Agent(flow=flow, middleware=[share], rules=[at_most(9, pay)])


# Stores


class SqlStore:
    """A correct store, but for what each subclass changes. Those on one `file` share their data."""

    def __init__(self, file=":memory:"):
        self.db = sqlite3.connect(file, check_same_thread=False)
        atexit.register(self.db.close)
        self.db.executescript(
            "pragma synchronous=off; pragma journal_mode=memory;"
            "create table if not exists log(n integer primary key, id blob, record blob, start);"
            "create table if not exists held(id blob primary key);"
        )

    def key(self, session_id):
        return session_id.encode(errors="surrogatepass")

    def hold(self, key):
        try:
            with self.db:
                self.db.execute("insert into held values(?)", [key])
        except sqlite3.IntegrityError:
            raise SessionBusy("held") from None

    def free(self, key):
        with self.db:
            self.db.execute("delete from held where id = ?", [key])

    async def write(self, rows):
        with self.db:
            self.db.executemany("insert into log values(null, ?, ?, ?)", rows)

    def rows(self, key):
        return list(self.db.execute("select record, start from log where id = ? order by n", [key]))

    async def open(self, session_id):
        self.hold(self.key(session_id))
        return SqlJournal(self, self.key(session_id), await self.read(session_id))

    async def read(self, session_id, *, superseded=False):
        rows = self.rows(self.key(session_id))
        starts = [n for n, (_, start) in enumerate(rows) if start and not superseded]
        return [record for record, _ in rows[max(starts, default=0) :]]

    async def delete(self, session_id):
        self.hold(key := self.key(session_id))
        self.db.execute("delete from log where id = ?", [key])
        self.free(key)

    async def sessions(self):
        keys = self.db.execute("select distinct id from log")
        return sorted(key.decode(errors="surrogatepass") for (key,) in keys)


class SqlJournal:
    def __init__(self, store, key, records):
        self.store, self.key, self.records, self.is_open = store, key, records, True

    async def append(self, records, *, checkpoint=False):
        if not self.is_open:
            raise StoreError("closed")
        await self.store.write([(self.key, r, checkpoint and not n) for n, r in enumerate(records)])

    async def close(self):
        if self.is_open:
            self.is_open = False
            self.store.free(self.key)


class CommitsEachRecord(SqlStore):
    """an append that fails changes nothing"""

    async def write(self, rows):
        for row in rows:
            await super().write([row])


class WaitsBetweenRecords(SqlStore):
    """a reader sees all of an append, or none"""

    async def write(self, rows):
        for row in rows:
            await super().write([row])
            await asyncio.sleep(0)


class ReadsOnePage(SqlStore):
    """all records of a long session .* got 1000 of 1100"""

    def rows(self, key):
        return super().rows(key)[:1000]


class ListsOnePage(SqlStore):
    """all of many sessions"""

    async def sessions(self):
        return (await super().sessions())[:100]


class HoldsInTheInstance(SqlStore):
    """opening a session that another store on the same data holds"""

    def __init__(self, file):
        super().__init__(file)
        self.held = set()

    def hold(self, key):
        if key in self.held:
            raise SessionBusy("held")
        self.held.add(key)

    def free(self, key):
        self.held.remove(key)


class SplitsAtNewlines(MemoryStore):
    """a record is any text"""

    async def read(self, session_id, *, superseded=False):
        return b"\n".join(await super().read(session_id, superseded=superseded)).splitlines()
