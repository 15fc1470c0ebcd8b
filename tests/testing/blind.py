"""Hooks, extensions, agents and stores for covo-fsm applications, some faulty and some correct.

A model wrote them, with no sight of the kit's source.
"""

import asyncio
import atexit
import contextlib
import copy
import csv
import hashlib
import json
import logging
import os
import re
import shutil
import sqlite3
import tempfile
import threading
import time
import zlib
from collections import Counter, OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path

from attrs import evolve

from covo_fsm import (
    Agent,
    ApprovalRequired,
    AssistantMessage,
    BaseLifecycleHook,
    Deny,
    ProviderError,
    SessionBusy,
    StoreError,
    ToolContext,
    ToolError,
    ToolResult,
    UserMessage,
    tool,
)

log = logging.getLogger("shop")

CARD = re.compile(r"\b(?:\d{4}[ -]?){3}\d{4}\b")


def new_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="shop-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def with_note(request, note):
    parts = [part for part in (request.system_prompt, note) if part]
    return evolve(request, system_prompt="\n\n".join(parts))


class Plugin:
    def init(self, agent): ...

    def dispose(self): ...


# Hooks


class StayOnTopic(BaseLifecycleHook):
    """Reminds the model of what was asked, on every request."""

    def __init__(self):
        self.goal = ""

    def before_any_run(self, context):
        self.goal = context.prompt if isinstance(context.prompt, str) else ""

    def before_model_call(self, context):
        if self.goal:
            context.request = with_note(context.request, f"The user's goal: {self.goal[:200]}")


class ModelSlots(BaseLifecycleHook):
    """Keeps at most four model requests in flight."""

    def __init__(self):
        self.slots = threading.Semaphore(4)

    async def before_model_call(self, context):
        while not self.slots.acquire(blocking=False):
            await asyncio.sleep(0.02)

    def after_model_call(self, context):
        if context.status != "completed":
            log.info("request of run %s ended as %s", context.run_id, context.status)
            return
        self.slots.release()


class Pacer(BaseLifecycleHook):
    """Spaces the requests of a run a quarter of a second apart."""

    def __init__(self):
        self.last = {}

    def before_model_call(self, context):
        last = self.last.get(context.run_id)
        if last is not None:
            time.sleep(max(0.0, last + 0.25 - time.monotonic()))
        self.last[context.run_id] = time.monotonic()

    def after_any_run(self, context):
        self.last.pop(context.run_id, None)


class ReplyMetrics(BaseLifecycleHook):
    """Counts replies, their length and why they ended."""

    def __init__(self):
        self.totals = Counter()

    def after_model_call(self, context):
        self.totals["requests"] += 1
        self.totals["characters"] += len(context.response.text)
        self.totals[context.finish.reason] += 1


class RecentHistory(BaseLifecycleHook):
    """Keeps the history to its last ten messages."""

    async def before_turn(self, context):
        if len(context.messages) > 10:
            await context.replace_history(list(context.messages[-10:]))


class Heartbeat(BaseLifecycleHook):
    """Logs that a run is still alive."""

    async def beat(self, run_id):
        while True:
            await asyncio.sleep(5)
            log.info("run %s is still working", run_id)

    def __init__(self):
        self.tasks = {}

    async def before_any_run(self, context):
        self.tasks[context.run_id] = asyncio.create_task(self.beat(context.run_id))

    async def after_agent_run(self, context):
        task = self.tasks.pop(context.run_id)
        task.cancel()
        await asyncio.wait([task])


class PromptLimit(BaseLifecycleHook):
    """Refuses very long prompts."""

    def before_agent_run(self, context):
        if len(context.prompt.split()) > 5000:
            raise Deny("Please keep it under 5,000 words.")


class ConfirmBulk(BaseLifecycleHook):
    """Asks a person before several calls run at once."""

    def before_tool_batch(self, context):
        if len(context.calls) > 1:
            raise ApprovalRequired(f"The model wants to do {len(context.calls)} things at once.")


class TidyReplies(BaseLifecycleHook):
    """Stores replies without stray white space around them."""

    def before_message_persist(self, context):
        message = context.message
        if message.role == "assistant" and message.text.strip():
            context.message = AssistantMessage(message.text.strip())


class ExplainFailures(BaseLifecycleHook):
    """Has the model own up to a tool that failed."""

    def after_turn(self, context):
        failed = any(isinstance(m, ToolResult) and m.is_error for m in context.messages)
        if context.status == "completed" and failed:
            context.steer("A tool failed. Say so plainly, and suggest what to do next.")


class SlowRunLog(BaseLifecycleHook):
    """Logs the events of runs that take over ten seconds."""

    def __init__(self):
        self.traces = {}

    def before_any_run(self, context):
        events = []
        self.traces[context.run_id] = (time.monotonic(), events)
        context.subscribe(events.append)

    def after_any_run(self, context):
        started, events = self.traces[context.run_id]
        if time.monotonic() - started > 10:
            log.warning("slow run %s: %s", context.run_id, [event.type for event in events])


class RunGate(BaseLifecycleHook):
    """Admits eight runs at a time, and counts how they end."""

    def __init__(self):
        self.slots = threading.Semaphore(8)
        self.endings = Counter()

    async def before_any_run(self, context):
        while not self.slots.acquire(blocking=False):
            await asyncio.sleep(0.01)

    def after_any_run(self, context):
        self.slots.release()
        self.endings[str(context.status)] += 1


class MaskCards(BaseLifecycleHook):
    """Keeps card numbers in prompts out of the store."""

    def before_message_persist(self, context):
        message = context.message
        if not isinstance(message, UserMessage):
            return
        if isinstance(message.content, str):
            content = CARD.sub("[card]", message.content)
        else:
            content = tuple(
                CARD.sub("[card]", part) if isinstance(part, str) else part
                for part in message.content
            )
        context.message = evolve(message, content=content)


class Titles(BaseLifecycleHook):
    """Gives a conversation a title after its first answer."""

    async def after_turn(self, context):
        if context.status != "completed" or "title" in context.state or not context.messages:
            return
        last = context.messages[-1]
        if last.role != "assistant" or last.tool_calls:
            return
        opening = context.messages[0].text[:200]
        try:
            question = UserMessage(f"Give this a short title: {opening}")
            title = (await context.ask_model([question], purpose="title")).text
        except ProviderError:
            title = opening
        context.state["title"] = title[:60]


class FourEyes(BaseLifecycleHook):
    """Has a person approve every batch of calls."""

    def before_tool_batch(self, context):
        if not context.approved:
            raise ApprovalRequired("Every action needs a second pair of eyes.")


class Watchdog(BaseLifecycleHook):
    """Stops a run after ten minutes, and remembers how the last few ended."""

    def __init__(self):
        self.tasks = {}
        self.recent = deque(maxlen=100)

    async def watch(self, context):
        await asyncio.sleep(600)
        context.stop(TimeoutError("The run took over ten minutes."))

    async def before_any_run(self, context):
        self.tasks[context.run_id] = asyncio.create_task(self.watch(context))

    async def after_any_run(self, context):
        self.recent.append((context.run_id, str(context.status)))
        task = self.tasks.pop(context.run_id)
        task.cancel()
        await asyncio.wait([task])


# Extensions


class ExchangeRates(Plugin):
    name = "exchange_rates"

    def init(self, agent):
        self.rates = {"NOK": 11.5, "USD": 1.1}
        self.stopping = threading.Event()
        threading.Thread(target=self.refresh, name="rates", daemon=True).start()

    def refresh(self):
        while True:
            self.refreshed = time.time()
            if self.stopping.is_set():
                log.debug("rates: stopping")
            time.sleep(1)

    def dispose(self):
        self.stopping.set()

    def tools(self):
        return [self.rate]

    @tool
    def rate(self, currency: str) -> str:
        """Tell what one euro buys of a currency."""
        return str(self.rates.get(currency.upper(), "unknown"))


class Tickets(Plugin):
    name = "tickets"

    def tools(self):
        return [self.open_ticket, self.close_ticket]

    @tool
    def open_ticket(self, context: ToolContext, title: str) -> str:
        """Open a ticket."""
        tickets = context.state.setdefault("tickets", [])
        tickets.append(title)
        return f"Opened ticket {len(tickets)}."

    @tool
    def close_ticket(self, context: ToolContext, number: int) -> str:
        """Close a ticket."""
        if not 1 <= number <= len(context.state.get("tickets", [])):
            raise ToolError("There is no such ticket.")
        context.state.setdefault("closed_at", {})[number] = time.time()
        return "Closed."


class HideFailures(Plugin):
    name = "hide_failures"

    def transform_context(self, messages, context):
        return [m for m in messages if not (isinstance(m, ToolResult) and m.is_error)]


class Checklist(Plugin):
    name = "checklist"

    def tools(self):
        return [self.add_step]

    def snapshot_events(self, context):
        return [("checklist", list(context.state["steps"]))]

    @tool
    def add_step(self, context: ToolContext, step: str) -> str:
        """Add a step to the checklist."""
        context.state.setdefault("steps", []).append(step)
        return "Added."


class Cart(Plugin):
    name = "cart"

    def __init__(self):
        self.empty = {"currency": "EUR", "items": []}

    def tools(self):
        return [self.add_to_cart]

    @tool
    def add_to_cart(self, context: ToolContext, item: str) -> dict:
        """Put an item in the cart, and show the cart."""
        cart = context.state.setdefault("cart", self.empty.copy())
        cart["items"].append(item)
        return cart


class Expenses(Plugin):
    name = "expenses"

    def tools(self):
        return [self.add_expense]

    async def categorise(self, text):
        await asyncio.sleep(0.01)
        return "travel" if "train" in text else "other"

    @tool
    async def add_expense(self, context: ToolContext, text: str) -> str:
        """Record an expense."""
        expenses = context.state.get("expenses", [])
        category = await self.categorise(text)
        context.state["expenses"] = [*expenses, {"text": text, "category": category}]
        return "Recorded."


class Outbox(Plugin):
    name = "outbox"

    def __init__(self):
        self.path = new_folder() / "outbox.jsonl"

    def tools(self):
        return [self.send_email]

    @tool(idempotent=True)
    def send_email(self, context: ToolContext, to: str, body: str) -> str:
        """Send an e-mail."""
        mail = {"key": str(context.idempotency_key), "to": to, "body": body}
        with self.path.open("a") as file:
            file.write(json.dumps(mail) + "\n")
        return "Sent."


class Readings(Plugin):
    name = "readings"

    def __init__(self):
        self.path = new_folder() / "readings.txt"

    def tools(self):
        return [self.log_reading]

    @tool
    def log_reading(self, value: str) -> str:
        """Log a meter reading, such as 12.5."""
        descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            number = float(value)
        except ValueError:
            raise ToolError("That is not a number.") from None
        os.write(descriptor, f"{number}\n".encode())
        os.close(descriptor)
        return "Logged."


class Renderer(Plugin):
    name = "renderer"

    def __init__(self):
        self.command = ["sleep", "0.5"]

    def tools(self):
        return [self.render]

    @tool(timeout=30)
    async def render(self, title: str) -> str:
        """Render a report."""
        process = await asyncio.create_subprocess_exec(*self.command)
        if await process.wait():
            raise ToolError("The renderer failed.")
        return f"Rendered {title}."


class Geocoder(Plugin):
    name = "geocoder"

    async def init(self, agent):
        self.loop = asyncio.get_running_loop()

    def tools(self):
        return [self.locate]

    def look_up(self, place):
        time.sleep(0.005)
        number = zlib.crc32(ascii(place).encode())
        return {"latitude": number % 90, "longitude": number % 180}

    @tool
    async def locate(self, place: str) -> dict:
        """Find where a place is."""
        return await self.loop.run_in_executor(None, self.look_up, place)


class Scratchpad(Plugin):
    name = "scratchpad"

    def init(self, agent):
        self.folder = tempfile.TemporaryDirectory(prefix="pad-")

    def dispose(self):
        self.folder.cleanup()

    def tools(self):
        return [self.jot]

    def page(self, context):
        key = ascii(context.session_id or context.run_id).encode()
        return Path(self.folder.name) / hashlib.sha256(key).hexdigest()

    @tool
    def jot(self, context: ToolContext, line: str) -> str:
        """Add a line to this conversation's scratchpad, and show all of it."""
        with self.page(context).open("a+", encoding="utf-8", errors="replace") as file:
            file.write(line + "\n")
            file.seek(0)
            return file.read()


class Planner(Plugin):
    name = "planner"

    def tools(self):
        return [self.plan]

    def transform_context(self, messages, context):
        steps = context.state.get("plan", {}).get("steps")
        if not steps:
            return messages
        return [UserMessage("The plan so far: " + "; ".join(steps)), *messages]

    def snapshot_events(self, context):
        return [("plan", copy.deepcopy(context.state.get("plan", {"steps": []})))]

    @tool
    async def plan(self, context: ToolContext, step: str) -> str:
        """Add a step to the plan."""
        await asyncio.sleep(0.005)
        steps = context.state.setdefault("plan", {"steps": []})["steps"]
        steps.append(step)
        return f"The plan has {len(steps)} steps."


class ShortContext(Plugin):
    name = "short_context"

    def transform_context(self, messages, context):
        prompts = [i for i, message in enumerate(messages) if message.role == "user"]
        if len(prompts) <= 3:
            return messages
        return [UserMessage("(Earlier turns are left out.)"), *messages[prompts[-3] :]]


class Payments(Plugin):
    name = "payments"

    def __init__(self):
        self.path = new_folder() / "payments.db"

    async def init(self, agent):
        self.pool = ThreadPoolExecutor(1, thread_name_prefix="payments")
        await asyncio.wrap_future(self.pool.submit(self.connect))

    def connect(self):
        self.db = sqlite3.connect(self.path, isolation_level=None)
        self.db.execute("CREATE TABLE IF NOT EXISTS charges (key TEXT PRIMARY KEY, cents TEXT)")

    async def dispose(self):
        await asyncio.wrap_future(self.pool.submit(self.db.close))
        self.pool.shutdown()

    def tools(self):
        return [self.charge]

    def record(self, key, cents):
        self.db.execute("INSERT OR IGNORE INTO charges VALUES (?, ?)", (key, str(cents)))

    @tool(idempotent=True)
    async def charge(self, context: ToolContext, cents: int) -> str:
        """Charge the customer."""
        if cents <= 0:
            raise ToolError("The amount must be positive.")
        key = str(context.idempotency_key)
        await asyncio.wrap_future(self.pool.submit(self.record, key, cents))
        return f"Charged {cents} cents."


class Fingerprints(Plugin):
    name = "fingerprints"
    shareable = True

    def __init__(self):
        self.cache = OrderedDict()
        self.lock = threading.Lock()

    def tools(self):
        return [self.fingerprint]

    @tool(parallel=True, idempotent=True)
    def fingerprint(self, text: str) -> str:
        """Compute the fingerprint of a text."""
        with self.lock:
            if text in self.cache:
                self.cache.move_to_end(text)
                return self.cache[text]
        time.sleep(0.15)
        digest = hashlib.sha256(ascii(text).encode()).hexdigest()
        with self.lock:
            self.cache[text] = digest
            while len(self.cache) > 32:
                self.cache.popitem(last=False)
        return digest


# Agents


@tool
def save_note(context: ToolContext, text: str) -> str:
    """Save a note for this user."""
    context.state.setdefault("notes", []).append(text)
    return "Saved."


@tool
def list_notes(context: ToolContext) -> list[str]:
    """List this user's notes."""
    return list(context.state.get("notes", []))


@tool
async def search(query: str) -> str:
    """Search the catalogue."""
    await asyncio.sleep(0.05)
    return f"Three products match {query}."


def cached_notes_agent():
    cache = {}

    async def cache_reads(context, call_next):
        if not context.name.startswith("list_"):
            try:
                return await call_next(context)
            finally:
                cache.clear()
        key = (context.name, json.dumps(context.arguments, sort_keys=True))
        if key not in cache:
            cache[key] = await call_next(context)
        return cache[key]

    return Agent(tools=[save_note, list_notes], middleware=[cache_reads])


def graceful_agent():
    async def degrade(context, call_next):
        try:
            return await call_next(context)
        except (ToolError, Deny):
            raise
        except BaseException:
            log.exception("%s did not finish", context.name)
            return "The service is unavailable just now."

    return Agent(tools=[search], middleware=[degrade])


def helpful_errors_agent():
    customers = new_folder() / "customers.csv"
    customers.write_text("ada,gold\n")

    @tool
    def tier(customer: str) -> str:
        """Tell a customer's loyalty tier."""
        with customers.open() as file:
            tiers = dict(csv.reader(file))
        if customer not in tiers:
            raise LookupError(f"no row for {customer!r} in {customers}")
        return tiers[customer]

    async def explain(context, call_next):
        try:
            return await call_next(context)
        except (ToolError, Deny):
            raise
        except Exception as error:
            raise ToolError(f"{context.name} failed: {error}") from error

    return Agent(tools=[tier], middleware=[explain])


def one_at_a_time_agent():
    lock = threading.Lock()

    async def one_at_a_time(context, call_next):
        while not lock.acquire(blocking=False):
            await asyncio.sleep(0.01)
        try:
            return await call_next(context)
        finally:
            lock.release()

    @tool
    async def compare(first: str, second: str) -> list[str]:
        """Search for two products, to compare them."""
        return [await agent.invoke_tool("search", {"query": query}) for query in (first, second)]

    agent = Agent(tools=[search, compare], middleware=[one_at_a_time])
    return agent


def retrying_agent():
    attempt = ContextVar("attempt", default=0)

    @tool(idempotent=True)
    async def stock(product: str) -> str:
        """Tell the stock of a product."""
        if attempt.get() == 0:
            raise ConnectionError("the first replica is down")
        return f"Seven of {product}."

    async def next_replica(context, call_next):  # noqa: RET503
        attempts = 3 if context.idempotent else 1
        for number in range(attempts):
            token = attempt.set(number)
            try:
                return await call_next(context)
            except ConnectionError:
                if number == attempts - 1:
                    raise
            finally:
                attempt.reset(token)
            await asyncio.sleep(0.01)

    return Agent(tools=[stock, save_note], middleware=[next_replica])


def session_cache_agent():
    async def remember_searches(context, call_next):
        if context.name != "search":
            return await call_next(context)
        query = context.arguments["query"] = " ".join(context.arguments["query"].split())
        if query in context.state.get("searches", {}):
            return context.state["searches"][query]
        result = await call_next(context)
        searches = context.state.setdefault("searches", {})
        if len(searches) < 50:
            searches[query] = result
        return result

    return Agent(tools=[search, save_note, list_notes], middleware=[remember_searches])


def clipping_agent():
    @tool
    def manual(topic: str) -> str:
        """Read the manual on a topic."""
        return f"About {topic[:50]}. " * 600

    @tool(needs_approval=True)
    def erase_notes(context: ToolContext) -> str:
        """Erase this user's notes."""
        context.state.pop("notes", None)
        return "Erased."

    def clip(context, call_next):
        result = call_next(context)
        if isinstance(result, str) and len(result) > 2000:
            return f"{result[:2000]}\n[{len(result) - 2000} more characters are left out]"
        return result

    return Agent(tools=[manual, save_note, erase_notes], middleware=[clip])


# Stores


class Journal:
    def __init__(self, store, session_id, records):
        self.store, self.session_id, self.records = store, session_id, records
        self.closed = False

    async def append(self, records, checkpoint=False):
        if self.closed:
            raise StoreError("The session is no longer held.")
        await self.store.write(self.session_id, list(records), checkpoint)

    async def close(self):
        if not self.closed:
            self.closed = True
            self.store.release(self.session_id)


class LocalStore:
    """The locking of a store that one process owns."""

    def __init__(self):
        self.held = set()
        self.lock = threading.RLock()

    def hold(self, session_id):
        with self.lock:
            if session_id in self.held:
                raise SessionBusy(session_id)
            self.held.add(session_id)

    def release(self, session_id):
        with self.lock:
            self.held.discard(session_id)

    async def open(self, session_id):
        self.hold(session_id)
        try:
            return Journal(self, session_id, await self.read(session_id))
        except BaseException:
            self.release(session_id)
            raise

    async def read(self, session_id, superseded=False):
        with self.lock:
            commits = self.load(session_id)
        records = []
        for checkpoint, batch in commits:
            if checkpoint and not superseded:
                records.clear()
            records.extend(batch)
        return records

    async def write(self, session_id, records, checkpoint):
        if records:
            with self.lock:
                self.save(session_id, records, checkpoint)

    async def delete(self, session_id):
        self.hold(session_id)
        try:
            with self.lock:
                self.erase(session_id)
        finally:
            self.release(session_id)

    async def sessions(self):
        with self.lock:
            return sorted(self.ids())


class DictStore(LocalStore):
    def __init__(self):
        super().__init__()
        self.commits = {}

    def load(self, session_id):
        return list(self.commits.get(session_id, []))

    def save(self, session_id, records, checkpoint):
        self.commits.setdefault(session_id, []).append((checkpoint, records))

    def erase(self, session_id):
        self.commits.pop(session_id, None)

    def ids(self):
        return list(self.commits)


class SlugStore(DictStore):
    """Keeps sessions under keys that are safe in any key-value service."""

    def __init__(self):
        super().__init__()
        self.names = {}

    def key(self, session_id):
        return re.sub(r"[^A-Za-z0-9_-]", "_", session_id)

    def load(self, session_id):
        return super().load(self.key(session_id))

    def save(self, session_id, records, checkpoint):
        self.names[self.key(session_id)] = session_id
        super().save(self.key(session_id), records, checkpoint)

    def erase(self, session_id):
        self.names.pop(self.key(session_id), None)
        super().erase(self.key(session_id))

    def ids(self):
        return list(self.names.values())


class BucketStore(DictStore):
    """Keeps each commit as an object of its own, as in a bucket."""

    def load(self, session_id):
        objects = self.commits.get(session_id, {})
        return [objects[name] for name in sorted(objects)]

    def save(self, session_id, records, checkpoint):
        objects = self.commits.setdefault(session_id, {})
        objects[f"commit-{len(objects):02}"] = (checkpoint, records)


class RemoteStore(DictStore):
    """Fetches a session over a link with some latency."""

    async def read(self, session_id, superseded=False):
        await asyncio.sleep(0.002)
        return await super().read(session_id, superseded)

    async def open(self, session_id):
        if session_id in self.held:
            raise SessionBusy(session_id)
        records = await self.read(session_id)
        self.held.add(session_id)
        return Journal(self, session_id, records)


class LinesStore(DictStore):
    """Keeps each commit as JSON Lines text."""

    def load(self, session_id):
        return [
            (checkpoint, [line.encode() for line in text.splitlines()])
            for checkpoint, text in super().load(session_id)
        ]

    def save(self, session_id, records, checkpoint):
        super().save(session_id, "".join(record.decode() + "\n" for record in records), checkpoint)


class TableStore(LocalStore):
    """Keeps sessions in a table of the application's database."""

    def __init__(self):
        super().__init__()
        self.path = new_folder() / "app.db"
        self.query("CREATE TABLE log (n INTEGER PRIMARY KEY, session, checkpoint, record)")

    @contextlib.contextmanager
    def connect(self):
        with contextlib.closing(sqlite3.connect(self.path)) as db, db:
            yield db

    def query(self, sql, *values):
        with self.connect() as db:
            return db.execute(sql, values).fetchall()

    def key(self, session_id):
        return json.dumps(session_id)

    def load(self, session_id):
        sql = "SELECT checkpoint, record FROM log WHERE session = ? ORDER BY n"
        return [(mark, [record]) for mark, record in self.query(sql, self.key(session_id))]

    def save(self, session_id, records, checkpoint):
        key = self.key(session_id)
        rows = [(key, checkpoint and i == 0, record) for i, record in enumerate(records)]
        with self.connect() as db:
            db.executemany("INSERT INTO log VALUES (NULL, ?, ?, ?)", rows)

    def erase(self, session_id):
        self.query("DELETE FROM log WHERE session = ?", self.key(session_id))

    def ids(self):
        return [json.loads(key) for (key,) in self.query("SELECT DISTINCT session FROM log")]

    async def offload(self, function, *arguments):
        """Runs on a thread, and lets that end before a cancellation goes on."""
        future = asyncio.get_running_loop().run_in_executor(None, function, *arguments)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            raise
        except sqlite3.Error as error:
            raise StoreError(f"The database failed: {error}") from error

    async def read(self, session_id, superseded=False):
        rows = await self.offload(self.load, session_id)
        marks = [i for i, (mark, _) in enumerate(rows) if mark and not superseded]
        return [record for _, (record,) in rows[max(marks, default=0) :]]

    async def write(self, session_id, records, checkpoint):
        await self.offload(self.save, session_id, records, checkpoint)

    async def delete(self, session_id):
        self.hold(session_id)
        try:
            await self.offload(self.erase, session_id)
        finally:
            self.release(session_id)

    async def sessions(self):
        return sorted(await self.offload(self.ids))


class PrefixStore(DictStore):
    """Keeps commits in one flat key space, as session:number."""

    def names(self, session_id):
        return [name for name in self.commits if name.rpartition(":")[0] == session_id]

    def load(self, session_id):
        return [self.commits[name] for name in self.names(session_id)]

    def save(self, session_id, records, checkpoint):
        self.commits[f"{session_id}:{len(self.names(session_id))}"] = (checkpoint, records)

    def erase(self, session_id):
        for name in [name for name in self.commits if name.startswith(session_id)]:
            del self.commits[name]

    def ids(self):
        return {name.rpartition(":")[0] for name in self.commits}


class CompressedStore(DictStore):
    """Compresses records, and answers with some latency."""

    def load(self, session_id):
        return [
            (checkpoint, [zlib.decompress(record) for record in batch])
            for checkpoint, batch in super().load(session_id)
        ]

    def save(self, session_id, records, checkpoint):
        super().save(session_id, [zlib.compress(record, 1) for record in records], checkpoint)

    async def read(self, session_id, superseded=False):
        await asyncio.sleep(0.002)
        return tuple(await super().read(session_id, superseded))


FAULTY = {
    "stay_on_topic": (
        "hook",
        StayOnTopic,
        "It keeps the prompt on self, so overlapping runs send one user's prompt for another.",
    ),
    "model_slots": (
        "hook",
        ModelSlots,
        "It frees a slot only after a completed request, so four failures hang all later runs.",
    ),
    "pacer": ("hook", Pacer, "It waits with time.sleep, which stalls the whole event loop."),
    "reply_metrics": (
        "hook",
        ReplyMetrics,
        "It reads the finish of a failed attempt, which is None, and so crashes a retry.",
    ),
    "recent_history": (
        "hook",
        RecentHistory,
        "It cuts the history at a fixed count, which can part a result from its call.",
    ),
    "heartbeat": (
        "hook",
        Heartbeat,
        "It starts a task in every run but ends it only in runs with a prompt, so resumes leak it.",
    ),
    "prompt_limit": (
        "hook",
        PromptLimit,
        "It takes the prompt for text, and crashes on a prompt that has an attachment.",
    ),
    "confirm_bulk": (
        "hook",
        ConfirmBulk,
        "It ignores context.approved, so a batch that was approved still never runs.",
    ),
    "tidy_replies": (
        "hook",
        TidyReplies,
        "It rebuilds a reply from its text alone, so a reply with text and calls fails the run.",
    ),
    "explain_failures": (
        "hook",
        ExplainFailures,
        "It steers after every turn once any tool has failed, so the session never answers again.",
    ),
    "slow_run_log": (
        "hook",
        SlowRunLog,
        "It never drops a finished run's events, so memory grows with every run.",
    ),
    "exchange_rates": (
        "extension",
        ExchangeRates,
        "Its thread sees the stop flag but never leaves its loop, and so outlives dispose.",
    ),
    "tickets": (
        "extension",
        Tickets,
        "Closing a ticket puts an integer key in context.state, which fails the run.",
    ),
    "hide_failures": (
        "extension",
        HideFailures,
        "Its transform drops failed results but keeps their calls, which ruins the session.",
    ),
    "checklist": (
        "extension",
        Checklist,
        "Its snapshot raises KeyError for a session that has no steps yet.",
    ),
    "cart": (
        "extension",
        Cart,
        "A shallow copy of the empty cart shares one list of items between all users.",
    ),
    "expenses": (
        "extension",
        Expenses,
        "It reads state, awaits and writes it back, so parallel calls lose each other's entries.",
    ),
    "outbox": (
        "extension",
        Outbox,
        "Its tool is marked idempotent but never checks the key, so a recovery mails twice.",
    ),
    "readings": (
        "extension",
        Readings,
        "Its tool leaks a file descriptor each time that it refuses a value.",
    ),
    "renderer": (
        "extension",
        Renderer,
        "Its child process is left running when the call is cancelled or times out.",
    ),
    "geocoder": (
        "extension",
        Geocoder,
        "It keeps the event loop that init ran on, so its tool fails on any other loop.",
    ),
    "cached_notes": (
        "agent",
        cached_notes_agent,
        "Its cache key leaves out the session, so one user is shown another's notes.",
    ),
    "graceful": (
        "agent",
        graceful_agent,
        "Its middleware catches BaseException, and so turns a cancellation into a success.",
    ),
    "helpful_errors": (
        "agent",
        helpful_errors_agent,
        "Its middleware gives the model the text of unexpected exceptions, server paths included.",
    ),
    "one_at_a_time": (
        "agent",
        one_at_a_time_agent,
        "One tool invokes another under a middleware lock that is not reentrant, and deadlocks.",
    ),
    "slug_store": (
        "store",
        SlugStore,
        "It maps different session ids to one key, so users share a conversation.",
    ),
    "bucket_store": (
        "store",
        BucketStore,
        "It sorts two-digit names as text, so records come back out of order after 100 commits.",
    ),
    "remote_store": (
        "store",
        RemoteStore,
        "It awaits between checking and taking the lock, so two runs can hold one session.",
    ),
    "lines_store": (
        "store",
        LinesStore,
        "It reads with str.splitlines, which cuts a record at U+2028 and ruins the session.",
    ),
    "prefix_store": (
        "store",
        PrefixStore,
        "It deletes by prefix, so deleting user-1 also erases user-12.",
    ),
}

CORRECT = {
    "run_gate": (
        "hook",
        RunGate,
        "It makes runs wait for a slot without blocking, and frees the slot on every ending.",
    ),
    "mask_cards": (
        "hook",
        MaskCards,
        "It changes stored prompts on purpose, by copy, and keeps their attachments.",
    ),
    "titles": (
        "hook",
        Titles,
        "It makes one extra request per session, as an aside, and survives that one's failure.",
    ),
    "four_eyes": (
        "hook",
        FourEyes,
        "It pauses every batch on purpose, and lets it through once it is approved.",
    ),
    "watchdog": (
        "hook",
        Watchdog,
        "It ends its task with each run, and what it keeps of past runs is bounded.",
    ),
    "scratchpad": (
        "extension",
        Scratchpad,
        "It writes files outside the state, but one per session, and removes them on dispose.",
    ),
    "planner": (
        "extension",
        Planner,
        "It adds a message to requests, and changes the session's state only after its await.",
    ),
    "short_context": (
        "extension",
        ShortContext,
        "It leaves old turns out of requests, says so, and cuts only at a user's message.",
    ),
    "payments": (
        "extension",
        Payments,
        "Its thread and database last until dispose, and it charges once for each key.",
    ),
    "fingerprints": (
        "extension",
        Fingerprints,
        "It blocks only its own thread, and its shared, bounded cache is of a pure function.",
    ),
    "retrying": (
        "agent",
        retrying_agent,
        "Its middleware calls call_next again, but only for idempotent tools and at most thrice.",
    ),
    "session_cache": (
        "agent",
        session_cache_agent,
        "Its middleware edits arguments and may skip a read-only tool, with a cache per session.",
    ),
    "clipping": (
        "agent",
        clipping_agent,
        "Its sync middleware blocks only a thread, and says what it cuts from a long result.",
    ),
    "table_store": (
        "store",
        TableStore,
        "It commits each batch in one transaction on a thread, which a cancellation waits for.",
    ),
    "compressed_store": (
        "store",
        CompressedStore,
        "It compresses, lags and returns tuples, but locks first and gives back the same bytes.",
    ),
}
