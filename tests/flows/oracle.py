"""What flows and rules mean, read one call at a time. It uses nothing of the engine.

A world is a stage and all that has happened. Each step of a story turns a world into the worlds
that agree with what was seen of that step: one as a rule, several where a fault hid something,
and none if a law was broken.
"""

from dataclasses import dataclass, field, replace

RETURNED, FALSE, ABSENT, UNKNOWN = "returned", "returned False", "did not happen", "unknown"
KEYLESS = "unknown, and no `same` function was asked"  # a crash within a sub-agent leaves that
OUTCOMES = {
    "good": RETURNED,
    "poor": RETURNED,
    "false": FALSE,
    "decline": ABSENT,
    "deny": ABSENT,
    "break": UNKNOWN,
    "lost": UNKNOWN,
}
EVERY_KEY = object()
SAME_FUNCTIONS = ("parity", "result")


@dataclass(frozen=True)
class Edge:
    source: str
    dest: str
    trigger: str
    kind: str = "tool"  # or "handoff", or "signal"
    when: str | None = None  # the `how` of the call, or the data of the signal
    guard: str | None = None  # "deny" or "ask": for order 2, a handoff, or the data "poor"
    unknown: str = "stay"


@dataclass(frozen=True)
class Rule:
    name: str
    kind: str
    tools: tuple  # pairs of a tool's name and the order that it must match, or None
    after: tuple = ()
    same: str | None = None  # "order", "parity" or "result"
    where: bool = False  # the earlier call was not "poor"
    limit: int = 1
    asks: bool = False
    of_helper: bool = False


@dataclass(frozen=True)
class Design:
    stages: tuple = ()  # pairs of a name and its tools
    edges: tuple = ()
    rules: tuple = ()
    sync: frozenset = frozenset()
    idempotent: frozenset = frozenset()
    need_approval: frozenset = frozenset()

    def edges_from(self, stage, trigger):
        return [edge for edge in self.edges if (edge.source, edge.trigger) == (stage, trigger)]

    def is_in_flow(self, name):
        on_edge = any(edge.trigger == name for edge in self.edges)
        return on_edge or any(name in tools for _, tools in self.stages)

    def offers(self, stage, name):
        if self.is_in_flow(name):
            return name in dict(self.stages)[stage] or bool(self.edges_from(stage, name))
        return name != "helpers_own"


@dataclass(frozen=True)
class Call:
    name: str
    order: int = 1
    how: str = "good"
    yields: int = 0
    approve: bool = True  # the decision, if one is asked for
    inner: tuple = ()  # for the sub-agent `helper`, the calls of its one reply


@dataclass(eq=False)
class SeenCall:
    id: str
    call: Call
    by_helper: bool = False
    inner: list = field(default_factory=list)
    runs: int = 0
    denial: str | None = None
    decided: bool = False
    pending: bool = False  # it has just been put to the approver
    open: bool = True
    told_unknown: bool = False
    shaken: bool = False  # a fault struck while it was open
    abandoned: bool = False  # it was open when the conversation went on without it


@dataclass(eq=False)
class SeenAnswer:
    id: str
    accepted: bool | None = False  # None if a fault hid that
    last_try: bool = False


@dataclass(eq=False)
class SeenSignal:
    name: str
    data: str
    id: str | None
    ending: str | None = None  # "taken", "illegal" or "denied", unless a fault hid that


@dataclass(frozen=True)
class World:
    stage: str | None
    past: tuple = ()  # pairs of a call and its outcome
    debts: frozenset = frozenset()  # pairs of a rule and a key
    signal_ids: frozenset = frozenset()


def number_in_result(order):
    return order % 3 + 1


def selects(tools, call):
    return any(call.name == name and order in (None, call.order) for name, order in tools)


def key(rule, call, outcome=None):
    if outcome == KEYLESS and rule.same in SAME_FUNCTIONS and rule.kind != "at_most":
        return EVERY_KEY
    if rule.same == "result" and call.name not in dict(rule.tools):
        by_outcome = {RETURNED: number_in_result(call.order), FALSE: 0, UNKNOWN: EVERY_KEY}
        return by_outcome[outcome]
    return {None: None, "parity": call.order % 2}.get(rule.same, call.order)


def binds(rule, seen):
    return seen.by_helper or not rule.of_helper


def is_broken(rule, world, seen):
    if rule.kind == "always" or not binds(rule, seen) or not selects(rule.tools, seen.call):
        return False
    earlier = [
        (other.call, outcome)
        for other, outcome in world.past
        if binds(rule, other)
        and selects(rule.tools if rule.kind == "at_most" else rule.after, other.call)
        and key(rule, other.call, outcome) in (key(rule, seen.call), EVERY_KEY)
    ]
    if rule.kind == "at_most":
        return len(earlier) >= rule.limit
    if rule.kind == "never":
        return bool(earlier) or not rule.after
    enough = (RETURNED, FALSE) if rule.where else (RETURNED,)
    counting = [call for call, outcome in earlier if outcome in enough]
    return not counting or (rule.where and counting[-1].how == "poor")


def judge(design, world, seen):
    """What denies the call, if anything does, and whether it needs approval."""
    call = seen.call
    if not seen.by_helper and not design.offers(world.stage, call.name):
        return "stage", False
    broken = [rule for rule in design.rules if is_broken(rule, world, seen)]
    if denying := [rule.name for rule in broken if not rule.asks]:
        return denying[0], False
    edges = design.edges_from(world.stage, call.name)
    guards = {edge.guard for edge in edges if call.order == 2 or edge.kind == "handoff"}
    asks = bool(broken) or "ask" in guards or call.name in design.need_approval
    return "guard" if "deny" in guards else None, asks


def possible_outcomes(design, world, seen):
    call = seen.call
    denier, asks = judge(design, world, seen)
    may_start = not denier and (not asks or (seen.decided and call.approve))
    may_repeat = seen.shaken and call.name in design.idempotent
    if (seen.runs and not may_start) or (seen.runs > 1 and not may_repeat):
        return set()
    if seen.denial is not None:
        is_right = denier in ("stage", "guard") or (denier and denier in seen.denial)
        return {ABSENT} if is_right and not seen.runs else set()
    if seen.shaken and seen.told_unknown:
        return {UNKNOWN} if may_start else set()
    if seen.runs:
        outcomes = {OUTCOMES[call.how]}
        if may_repeat and outcomes == {ABSENT}:  # a crash may hide an attempt, but not two
            outcomes = {UNKNOWN} if seen.runs > 1 else {UNKNOWN, ABSENT}
    elif seen.shaken or seen.abandoned or (seen.decided and not call.approve):
        outcomes = {ABSENT}
    else:
        return set()
    if seen.by_helper and seen.shaken and may_start:  # its result is in no history
        outcomes |= doubts(design, call)
    return outcomes


def doubts(design, call):
    has_late_key = any(
        rule.same in SAME_FUNCTIONS and selects(rule.after, call) for rule in design.rules
    )
    return {UNKNOWN, KEYLESS} if has_late_key else {UNKNOWN}


def next_stage(design, stage, call, outcome):
    for edge in design.edges_from(stage, call.name):
        if outcome == UNKNOWN:
            return stage if edge.unknown == "stay" else edge.unknown
        if call.how == edge.when or (edge.when is None and outcome == RETURNED):
            return edge.dest
    return stage


def ended(design, world, seen, outcome):
    if outcome == ABSENT:
        return world
    call, debts = seen.call, set(world.debts)
    for rule in design.rules:
        if rule.kind == "always" and selects(rule.tools, call) and outcome == RETURNED:
            debts -= {(rule, key(rule, call)), (rule, EVERY_KEY)}
        if rule.kind == "always" and selects(rule.after, call):
            debts.add((rule, key(rule, call, outcome)))
    stage = next_stage(design, world.stage, call, outcome)
    # Worlds that differ only in what no rule looks back at are one, or they would multiply.
    looking_back = (rule for rule in design.rules if rule.kind != "always")
    matters = any(selects(rule.after or rule.tools, call) for rule in looking_back)
    past = (*world.past, (seen, outcome)) if matters else world.past
    return World(stage, past, frozenset(debts), world.signal_ids)


def after_call(design, world, seen):
    if seen.call.name == "helper":
        return follow(design, seen.inner, {world})
    if seen.open and not (seen.by_helper and seen.runs):
        return {world} if not seen.pending or judge(design, world, seen)[1] else set()
    starts = {world}
    if seen.by_helper and seen.shaken and seen.decided:  # its caller may have counted a false start
        starts |= {ended(design, world, seen, each) for each in doubts(design, seen.call)}
    return {
        ended(design, start, seen, outcome)
        for start in starts
        for outcome in possible_outcomes(design, start, seen)
    }


def after_answer(design, world, seen):
    owed = {
        (rule, owed_key)
        for rule, owed_key in world.debts
        if any(design.offers(world.stage, name) for name, _ in rule.tools)
    }
    forgiven = replace(world, debts=world.debts - owed)
    if seen.accepted is None:
        return {world, forgiven}
    if seen.accepted == bool(owed):
        return set()
    return {forgiven if seen.last_try else world}


def after_signal(design, world, seen):
    edges = design.edges_from(world.stage, seen.name)
    if seen.id in world.signal_ids:
        ending, moved = "taken", world
    elif not edges:
        ending, moved = "illegal", world
    elif seen.data == "poor" and any(edge.guard for edge in edges):
        ending, moved = "denied", world
    else:
        dest = next((edge.dest for edge in edges if edge.when in (None, seen.data)), world.stage)
        ids = (world.signal_ids | {seen.id}) - {None}
        ending, moved = "taken", replace(world, stage=dest, signal_ids=ids)
    if seen.ending is None:
        return {world, moved}
    return {moved} if seen.ending == ending else set()


def after_look(design, world, stage):
    return {world} if world.stage == stage else set()


AFTER = {SeenCall: after_call, SeenAnswer: after_answer, SeenSignal: after_signal, str: after_look}


def follow(design, story, worlds):
    """The worlds that the story may end in. Text in a story is a stage that was seen then."""
    for seen in story:
        worlds = {new for world in worlds for new in AFTER[type(seen)](design, world, seen)}
    return worlds


def require_lawful(design, story):
    worlds = {World(design.stages[0][0] if design.stages else None)}
    for seen in story:
        before, worlds = worlds, follow(design, [seen], worlds)
        known = [(w.stage, [(each.id, outcome) for each, outcome in w.past]) for w in before]
        assert worlds, f"the oracle disagrees with {seen!r}, after {known}"
