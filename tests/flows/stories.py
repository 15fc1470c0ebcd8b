"""Random designs, and hostile stories that are played on a real agent and put to the oracle."""

import asyncio
import itertools
import os
import time
from collections import Counter
from dataclasses import dataclass, replace

from hypothesis import strategies as st

from covo_fsm import (
    Agent,
    ApprovalRequired,
    Approve,
    Deny,
    Flow,
    IllegalTransition,
    OutcomeUnknown,
    Reject,
    ReplyRejected,
    RunDenied,
    SessionNotFound,
    StoreError,
    ToolCall,
    ToolError,
    UserMessage,
    tool,
)
from covo_fsm.rules import always, at_most, matching, never, only
from covo_fsm.testing import ScriptedProvider, check_trace
from tests.durable.support import WatchedStore
from tests.flows.oracle import (
    OUTCOMES,
    Call,
    Design,
    Edge,
    Rule,
    SeenAnswer,
    SeenCall,
    SeenSignal,
    number_in_result,
    require_lawful,
)

FOR_FLOWS, HELPERS = ["a", "b", "c"], ["shared", "helpers_own"]
TOOLS, SIGNALS = FOR_FLOWS + HELPERS, ["ping", "pong"]
ERRORS = {"decline": ToolError, "deny": Deny, "break": RuntimeError, "lost": OutcomeUnknown}
REJECTION = "The approver says no."
FAULTS = ["cancel", "failed write", "lost receipt", "crash before", "crash after"]


@dataclass(frozen=True)
class Step:
    kind: str  # "prompt", "resume", "signal" or "replace"
    replies: tuple = ()  # batches of calls; an empty one is an answer
    decisions: slice | None = None  # which of the pending calls are decided
    signal: tuple = ()
    fault: str | None = None
    moment: int = 0  # the event that cancels, or the write that fails


def some(rng, items, least, most):
    return rng.sample(items, rng.randint(least, min(most, len(items))))


def random_flow(rng):
    names = [f"s{number}" for number in range(rng.choice([0, 2, 3, 4]))]
    ways = [(rng.choice(names[:place]), name) for place, name in enumerate(names) if place]
    ways += [(rng.choice(names), rng.choice(names)) for _ in names * 2]
    edges, unknown = {}, {}
    for source, dest in ways:
        trigger = rng.choice([*FOR_FLOWS * 2, *SIGNALS, None])
        when, guard = rng.choice([None, None, "good", "false"]), rng.choice([None] * 4 + ["deny"])
        if trigger not in SIGNALS:
            guard = guard or rng.choice([None] * 4 + ["ask"])
        if trigger is None or (source, trigger, when) in edges:
            edge = Edge(source, dest, f"transfer_to_{dest}", "handoff", None, guard)
        elif trigger in SIGNALS:
            edge = Edge(source, dest, trigger, "signal", when, guard)
        else:
            lost = unknown.setdefault((source, trigger), rng.choice(["stay", *names]))
            edge = Edge(source, dest, trigger, "tool", when, guard, lost)
        edges[source, edge.trigger, edge.when] = edge
    stages = tuple((name, tuple(some(rng, FOR_FLOWS, 0, 2))) for name in names)
    return stages, tuple(sorted(edges.values(), key=lambda edge: edge.when is None))


def random_rule(rng, name):
    def selection(names):
        return tuple((each, rng.choice([None] * 4 + [1, 2])) for each in some(rng, names, 1, 2))

    kind = rng.choice(["only", "never", "at_most", "always"])
    of_helper = kind != "always" and rng.random() < 0.15
    names = HELPERS if of_helper else TOOLS
    rule = Rule(name, kind, selection(names), same=rng.choice([None, None, "order", "parity"]))
    if kind == "always":
        return replace(rule, after=selection([n for n in names if n not in dict(rule.tools)]))
    rule = replace(rule, asks=rng.random() < 0.25, of_helper=of_helper)
    if kind == "at_most":
        return replace(rule, limit=rng.choice([1, 1, 2, 3]))
    if kind == "never" and rng.random() < 0.15:
        return replace(rule, same=None)
    same = rng.choice([rule.same] * 3 + ["result"])
    where = kind == "only" and rng.random() < 0.5
    return replace(rule, after=selection(names), same=same, where=where)


def random_call(rng, names):
    name = rng.choice(names)
    call = Call(name, approve=rng.random() < 0.75)
    if name == "helper":
        return replace(
            call, inner=tuple(random_call(rng, HELPERS) for _ in range(rng.randint(1, 3)))
        )
    if name not in TOOLS:
        return call
    how = rng.choice(["good"] * 6 + list(OUTCOMES))
    return replace(call, order=rng.choice([1, 1, 2, 2, 3]), how=how, yields=rng.choice([0, 1, 30]))


def random_step(rng, design):
    handoffs = sorted({edge.trigger for edge in design.edges if edge.kind == "handoff"})
    names = [*FOR_FLOWS, "shared"] * 3 + ["helper"] * 2 + handoffs
    sizes = [rng.choice([0, 1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 3))]
    replies = tuple(tuple(random_call(rng, names) for _ in range(size)) for size in sizes)
    signals = [edge.trigger for edge in design.edges if edge.kind == "signal"]
    kind = rng.choice(
        ["prompt"] * 3 + ["resume"] * 5 + ["replace"] + ["signal"] * 3 * bool(signals)
    )
    step = Step(kind, replies if kind in ("prompt", "resume") else ())
    if kind == "resume":
        step = replace(
            step, decisions=rng.choice([slice(None), slice(None), slice(1), slice(-1, None)])
        )
    if kind == "signal":
        data, signal_id = rng.choice(["good", "good", "poor"]), rng.choice([None, "one", "two"])
        step = replace(step, signal=(rng.choice(signals), data, signal_id))
    if rng.random() < 0.35:
        fault = rng.choice(FAULTS)
        span = (8 if step.replies else 2) * (5 if fault == "cancel" else 1)
        step = replace(step, fault=fault, moment=rng.randrange(span))
    return step


def random_case(rng):
    stages, edges = random_flow(rng)
    rules = [random_rule(rng, f"rule{number}") for number in range(rng.randint(not stages, 4))]
    rules.sort(key=lambda rule: rule.of_helper)
    traits = [frozenset(some(rng, TOOLS, 0, most)) for most in (2, 5, 1)]
    design = Design(stages, edges, tuple(rules), *traits)
    return design, [random_step(rng, design) for _ in range(rng.randint(3, 9))]


# Hypothesis's own draws favour short stories, in which few calls meet.
cases = st.randoms(use_true_random=True).map(random_case)


def real_rule(rule):
    def selection(tools):
        return [
            matching(name, lambda call, order=order: call.arguments["order"] == order)
            if order
            else name
            for name, order in tools
        ]

    def from_result(call):
        if call.name in dict(rule.tools):
            return call.arguments["order"]
        return 0 if call.result == "false" else int(call.result[-1])

    functions = {"parity": lambda call: call.arguments["order"] % 2, "result": from_result}
    options = {"name": rule.name, "same": functions.get(rule.same, rule.same)}
    if rule.after:
        options["after"] = selection(rule.after)
    if rule.where:
        options["where"] = lambda call, earlier: not earlier.result.startswith("poor")
    if rule.asks:
        options["otherwise"] = "ask"
    if rule.kind == "at_most":
        return at_most(rule.limit, selection(rule.tools), **options)
    return {"only": only, "never": never, "always": always}[rule.kind](
        selection(rule.tools), **options
    )


def add_edge(flow, edge, tools):
    def guard(context):
        if edge.kind == "signal":
            if context.data == "poor":
                raise Deny("The guard says no.")
        elif edge.kind == "handoff" or context.arguments["order"] == 2:
            if edge.guard == "deny":
                raise Deny("The guard says no.")
            if not context.approved:
                raise ApprovalRequired("The guard asks.")

    def when(context):
        seen = context.data if edge.kind == "signal" else context.result
        return str(seen).lower().startswith(edge.when)

    options = {"guard": edge.guard and guard}
    if edge.kind == "handoff":
        return flow.handoff(edge.source, edge.dest, "Hand over.", **options)
    if edge.kind == "signal":
        options["signal"] = edge.trigger
    else:
        options |= {"on": tools[edge.trigger], "unknown": edge.unknown}
    return flow.edge(edge.source, edge.dest, when=edge.when and when, **options)


class Play:
    """Plays steps on one session. `story` is what was seen of them, in the oracle's order."""

    def __init__(self, design, store):
        self.design, self.session = design, os.urandom(8).hex()
        self.store = WatchedStore(store, self._before_write, self._after_write)
        self.store.aclose = None  # it outlives each agent
        self.story, self.calls, self.events, self.replies = [], {}, [], []
        self.ids = (f"id{number}" for number in itertools.count())
        self.tally, self.step, self.struck = Counter(), Step("prompt"), False
        self.last_reply, self.were_pending = [], []
        self.agent = self._new_agent()

    def _new_tool(self, name):
        def act(id: str, order: int):
            seen = self.calls[id]
            seen.runs += 1
            return seen.call

        def finish(call):
            if call.how in ERRORS:
                raise ERRORS[call.how]("It went wrong.")
            return call.how != "false" and f"{call.how} {number_in_result(call.order)}"

        def on_thread(id: str, order: int):
            call = act(id, order)
            time.sleep(call.yields / 100_000)
            return finish(call)

        async def on_loop(id: str, order: int):
            call = act(id, order)
            for _ in range(call.yields):
                await asyncio.sleep(0)
            return finish(call)

        return tool(
            on_thread if name in self.design.sync else on_loop,
            name=name,
            idempotent=name in self.design.idempotent,
            needs_approval=name in self.design.need_approval,
        )

    def _new_agent(self):
        design, tools = self.design, {name: self._new_tool(name) for name in TOOLS}
        flow = Flow() if design.stages else None
        for name, offered in design.stages:
            flow.stage(name, tools=[tools[each] for each in offered])
        for edge in design.edges:
            add_edge(flow, edge, tools)
        helper = Agent(
            ScriptedProvider(self._reply_as_helper),
            tools=[tools[name] for name in HELPERS],
            rules=[real_rule(rule) for rule in design.rules if rule.of_helper],
        )
        own = [tools[name] for name in [*FOR_FLOWS, "shared"] if not design.is_in_flow(name)]
        agent = Agent(
            ScriptedProvider(self._reply),
            tools=[*own, helper.as_tool("helper", "Helps.")],
            flow=flow,
            rules=[real_rule(rule) for rule in design.rules if not rule.of_helper],
            store=self.store,
        )
        agent.subscribe(self._hear)
        helper.subscribe(self._hear)
        return agent

    def _note(self, call, by_helper=False):
        seen = SeenCall(next(self.ids), call, by_helper)
        seen.inner = [self._note(each, by_helper=True) for each in call.inner]
        self.calls[seen.id] = seen
        return seen

    def _spell(self, seen):
        name, order = seen.call.name, seen.call.order
        arguments = {"id": seen.id, "order": str(order) if seen.call.yields == 1 else order}
        if name not in TOOLS:
            arguments = {"prompt": seen.id} if name == "helper" else {}
        return ToolCall(seen.id, name, arguments)

    def _reply(self, request):
        if batch := [self._note(call) for call in (self.replies.pop(0) if self.replies else ())]:
            reply = [self._spell(seen) for seen in batch]
        else:
            batch = [SeenAnswer(reply := next(self.ids))]
        self.story += batch
        self.last_reply = batch
        return reply

    def _reply_as_helper(self, request):
        if len(request.messages) > 1:
            return "done"
        return [self._spell(seen) for seen in self.calls[request.messages[0].text].inner]

    def _hear(self, event):
        self.events.append(event)
        if (
            event.type == "tool_skipped"
            and event.reason == "denied"
            and REJECTION not in event.detail
        ):
            self.calls[event.call_id].denial = event.detail
        if self.step.fault == "cancel" and next(self.moments) == self.step.moment:
            self.struck = True
            self.task.cancel()

    def _strike(self, records, once, for_good):
        if not records or self.step.fault not in (once, for_good):
            return
        if next(self.moments) == self.step.moment:
            self.struck = True
            raise StoreError("the disk is full")

    def _before_write(self, records):
        if records and self.struck and self.step.fault.startswith("crash"):
            raise StoreError("the process is dead")
        self._strike(records, "failed write", "crash before")

    def _after_write(self, records):
        self._strike(records, "lost receipt", "crash after")

    async def _act(self, step, signal):
        agent, session = self.agent, self.session
        if step.kind == "signal":
            await agent.signal(session, signal.name, data=signal.data, signal_id=signal.id)
        elif step.kind == "replace":
            await agent.replace_history(session, self._summarise)
        elif step.kind == "resume" and self._open_calls():
            decisions = {}
            for pending in (await agent.pending(session))[step.decisions]:
                seen = self._seen(pending)
                seen.decided = True
                decisions[pending.id] = Approve() if seen.call.approve else Reject(REJECTION)
            await agent.resume(session, decisions)
        else:
            await agent.run("Go.", session_id=session)

    def _summarise(self, context):
        """Only a reply with open calls must stay."""
        replies = [n for n, message in enumerate(context.messages) if message.role == "assistant"]
        return [
            UserMessage("A summary."),
            *(context.messages[replies[-1] :] if self._open_calls() else ()),
        ]

    def _seen(self, pending):
        return self.calls[pending.arguments.get("id", pending.id)]

    def _open_calls(self):
        return [seen for seen in self.calls.values() if seen.open]

    def _read(self, messages):
        for message in messages:
            if message.role == "tool" and (seen := self.calls[message.call_id]).open:
                seen.told_unknown = "outcome unknown" in message.text.lower()
                if seen.call.name.startswith("transfer"):
                    seen.runs = int(not message.is_error)
                for each in seen, *seen.inner:
                    each.open = False

    async def take(self, step):
        self.step, self.replies, self.struck = step, list(step.replies), False
        self.moments, start, left_open = itertools.count(), len(self.story), self._open_calls()
        signal, ending = step.signal and SeenSignal(*step.signal), "taken"
        self.task = asyncio.ensure_future(self._act(step, signal))
        await asyncio.wait([self.task])
        try:
            self.task.result()
        except (StoreError, asyncio.CancelledError):
            if not self.struck:
                raise
        except IllegalTransition:
            ending = "illegal"
        except ReplyRejected:
            self.story[-1].last_try = True
            self.tally["debt dropped"] += 1
        except RunDenied:
            ending = "denied"
        except SessionNotFound:
            assert not await self.store.read(self.session)
            return
        self.step = Step("prompt")
        if self.struck:
            self.tally[step.fault] += 1
            if step.fault.startswith("crash"):
                await self.agent.aclose()
                self.agent = self._new_agent()
        for seen in left_open:
            seen.abandoned |= step.kind == "prompt"
        view = await self.agent.session(self.session)
        self._learn(view, self.story[start:], left_open)
        if step.replies and not self.struck:
            assert bool(view.pending) == bool(self._open_calls()), "calls wait for nothing"
        if signal:
            signal.ending = None if self.struck else ending
            self.tally[f"signal {ending}"] += 1
            waiting = [seen for seen in self.story if isinstance(seen, SeenCall) and seen.open]
            self.story = [seen for seen in self.story if seen not in waiting] + [signal, *waiting]
        stage = [view.stage] if self.design.stages and view.messages else []
        require_lawful(self.design, self.story + stage)
        if not self._open_calls():
            self.story += stage

    def _learn(self, view, new, left_open):
        """Fill in what the stored session shows of the calls and answers of one step."""
        stored = {call.id for m in view.messages for call in getattr(m, "tool_calls", ())}
        stored |= {message.text for message in view.messages if message.role == "assistant"}
        new_calls = [seen for seen in new if isinstance(seen, SeenCall)]
        self._read(view.messages)
        # A fault can touch only the last reply: all before it had ended when that was asked for.
        last = self.last_reply if new else left_open
        for seen in last if self.struck else ():
            if isinstance(seen, SeenCall):
                for each in seen, *seen.inner:
                    each.shaken = True
        for seen in new:
            if isinstance(seen, SeenAnswer):
                seen.accepted = seen.id in stored or (
                    None if self.struck and seen in last else False
                )
        for seen in new_calls:
            if seen.id not in stored:
                for each in seen, *seen.inner:
                    assert self.struck and not each.runs, f"{each} is in no history"
                    each.open = False
        pending = [self._seen(each) for each in view.pending]
        for seen in self.calls.values():
            seen.pending = seen in pending and seen not in self.were_pending
            if seen.open:
                seen.denial = None if seen.shaken else seen.denial
        self.were_pending = pending
        self.tally["pending"] += len(pending)


async def play(design, steps, store):
    """Raises `AssertionError` if the engine and the oracle disagree. Returns what happened."""
    game = Play(design, store)
    # The last steps end all that is open, and then ask what the rules remember of every tool.
    probes = tuple(Call(name, order) for order in (1, 2) for name in [*FOR_FLOWS, "shared"])
    ending = [Step("resume", decisions=slice(None)), Step("prompt", (probes,)), Step("prompt")]
    try:
        for step in [*steps, *ending]:
            await game.take(step)
    finally:
        await game.agent.aclose()
    check_trace(game.events)
    for seen in game.calls.values():
        game.tally["ran" if seen.runs else "denied" if seen.denial else "not run"] += 1
        game.tally["ran again"] += seen.runs > 1
        game.tally["in doubt"] += seen.shaken and seen.told_unknown
        game.tally["denied in a sub-agent"] += seen.by_helper and bool(seen.denial)
    game.tally["moves"] += sum(event.type == "stage_change" for event in game.events)
    return game.tally
