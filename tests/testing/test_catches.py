"""Each fault is caught at default settings, named, and printed as code that shows it again."""

import logging
import re
import textwrap
from types import SimpleNamespace

import pytest
from attrs import evolve

from covo_fsm import Agent, Deny, Lifecycle, UsageError
from covo_fsm._support.callbacks import awaited
from covo_fsm.hooks import chain
from covo_fsm.machine.position import Position
from covo_fsm.policies import ToolPermissions
from covo_fsm.runtime import batch, limits, recorder, requests, run, scope, tool_call
from covo_fsm.runtime.reply import Reply
from covo_fsm.runtime.stop import Region, Stop
from covo_fsm.sessions import shortening
from covo_fsm.stores import MemoryStore
from covo_fsm.testing import (
    Fault,
    Step,
    call,
    check_agent,
    check_extension,
    check_hook,
    check_provider,
    check_store,
)
from covo_fsm.testing.laws import Law
from covo_fsm.tools.execution import Execution
from tests.testing import faulty as f
from tests.testing import field
from tests.testing.faulty import check_for


def caught(check, factory):
    """The first line of the failure, once its code has been seen to give the same."""
    with pytest.raises(AssertionError) as first:
        check(factory)
    finding, code = str(first.value).split("\n\nTo see it again:\n\n")
    assert code.count("Step(") <= 2
    with pytest.raises(AssertionError) as again:
        exec(textwrap.dedent(code), {factory.__name__: factory})
    assert str(again.value).split(":")[0] == finding.split(":")[0]
    return finding


FAULTS = [
    (check_hook, f.CountWords, "exception in CountWords.after_model_call: AttributeError"),
    (
        check_hook,
        f.LockKeptOnFailure,
        "nothing left behind.* waiting in LockKeptOnFailure.before_turn",
    ),
    (
        check_hook,
        f.SwallowsCancellation,
        "nothing left behind.* swallowed CancelledError in before_model_call",
    ),
    (check_hook, f.OneSlotForAllRuns, "exception in OneSlotForAllRuns.after_any_run"),
    (
        check_hook,
        f.FireAndForget,
        "nothing left behind.* FireAndForget.upload is still running after its run",
    ),
    (check_hook, f.StateThatIsNotJson, "UsageError.*state"),
    (check_hook, f.ReturnsFalseToRefuse, "before_tool_batch: a guard returns nothing"),
    (check_hook, f.RemembersEveryPrompt, r"no ruin.* .* ordinary prompt fails"),
    (check_extension, f.PinsTheLongestResult, "no ruin.* ContextOverflow"),
    (check_extension, f.LastThree, "history.* LastThree.transform_context"),
    (check_extension, f.SharedMemory, "not kept apart.* a request"),
    (check_extension, f.SharedSnapshot, "not kept apart.* a snapshot"),
    (check_extension, f.MemoryOnTheClass, "not kept apart"),
    (check_extension, f.RedactsInPlace, "exception in RedactsInPlace.transform_context.*read-only"),
    (check_extension, f.TellsTheModelTheError, "no leaks.* reached the model"),
    (
        check_extension,
        f.CatchesEverything,
        "nothing left behind.* middleware swallowed CancelledError",
    ),
    (check_extension, f.RunsTwiceToCompare, "at most once.* started twice"),
    (
        check_extension,
        f.NeverStopsItsTask,
        "nothing left behind.*poll is still running after the agent has",
    ),
    (
        check_extension,
        f.AwaitsItsCancelledTask,
        "exception in AwaitsItsCancelledTask.dispose: Cancelled",
    ),
    (check_extension, f.TaskThatWillNotDie, "nothing left behind.* TaskThatWillNotDie.poll"),
    (check_extension, f.CallbackThatRaises, "exception in CallbackThatRaises.refresh"),
    (check_extension, f.BugInItsLastTool, "exception in BugInItsLastTool.last: KeyError"),
]


# These take a long search, or a wait for the kit's timeout.
SLOW = (
    f.CountWords,
    f.LockKeptOnFailure,
    f.SwallowsCancellation,
    f.SharedSnapshot,
    f.TaskThatWillNotDie,
)


@pytest.mark.parametrize(
    ("check", "factory", "says"),
    [pytest.param(*x, id=x[1].__name__, marks=[pytest.mark.deep] * (x[1] in SLOW)) for x in FAULTS],
)
def test_a_faulty_hook_or_extension_is_caught(check, factory, says):
    assert re.match(f"With {factory.__name__}, .*({says})", caught(check, factory))


# These are found among the first scenarios, and shrink with no wait.
QUICK = (
    field.BusyFlagInState,
    field.TimerIsNotCancelled,
    field.FileStaysOpen,
    field.ResultIsJson,
    field.CacheWithoutArguments,
    field.TurnsOnSelf,
    field.StartTimeOnSelf,
    field.SetsUpOnlyForAPrompt,
    field.Sleeps,
    field.SharesItsDefault,
    field.ForgetsToReturn,
)
IN_THE_FIELD = [
    pytest.param(each, marks=[pytest.mark.deep] * (each not in QUICK))
    for each in vars(field).values()
    if callable(each) and each.__module__ == field.__name__ and each.__doc__
    if each not in (field.pay, field.verify) and not hasattr(each, "sessions")
]


@pytest.mark.parametrize("factory", IN_THE_FIELD)
def test_a_mistake_from_the_field_is_caught_and_shown_again(factory):
    check = check_for(factory)
    with pytest.raises(AssertionError, match=factory.__doc__) as first:
        check(factory)
    code = textwrap.dedent(str(first.value).split("again:\n\n")[1])
    with pytest.raises(AssertionError, match=factory.__doc__):
        exec(code, {factory.__name__: factory})


@pytest.mark.parametrize("store", field.SqlStore.__subclasses__())
def test_a_faulty_database_store_is_caught(store, tmp_path):
    with pytest.raises(AssertionError, match=f"^With {store.__name__}, .*{store.__doc__}"):
        check_store(lambda: store(tmp_path / "kit.db"))


def test_the_log_level_hides_nothing():
    logging.disable()
    try:
        assert "KeyError" in caught(check_extension, f.BugInItsLastTool)
    finally:
        logging.disable(logging.NOTSET)


def test_a_fault_is_told_in_words():
    with pytest.raises(AssertionError, match="In run 1, another guard denied in before_model_call"):
        check_hook(f.CountWords, scenario=[Step(fault=Fault("deny", 11))])


def test_a_scenario_names_the_users_tools():
    steps = [Step(replies=["average", call("average", numbers=[])])]
    with pytest.raises(AssertionError, match="ZeroDivisionError") as failure:
        check_extension(field.Average, scenario=steps)
    code = textwrap.dedent(str(failure.value).split("again:\n\n")[1])
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        exec(code, {"Average": field.Average})
    with pytest.raises(UsageError, match="'avrage' is no word of a reply, and no tool"):
        check_extension(field.Average, scenario=[Step(replies=["avrage"])])


@pytest.mark.parametrize(
    ("phase", "says"),
    [("before_any_run", "no run asked the model"), ("before_tool_batch", "no tool ran")],
)
def test_a_guard_that_denies_everything_does_not_pass(phase, says, sampled_checks):
    def refuse(context):
        raise Deny("Never.")

    with pytest.raises(AssertionError, match=f"never got into the component: {says}. .*Never"):
        check_hook(lambda: SimpleNamespace(**{phase: refuse}))


def test_tools_that_permissions_keep_from_running_do_not_pass(sampled_checks):
    with pytest.raises(AssertionError, match=r"none of your tools ran.*pay is not permitted"):
        check_agent(
            lambda: Agent(tools=[field.pay], extensions=[ToolPermissions()]), run_tools=True
        )


def test_the_one_faulty_part_of_an_agent_is_named():
    assert caught(check_agent, f.agent_with_one_bad_part).startswith(
        'With LastThree, the law "history"'
    )


async def owed_in_order(owed, context, *_):
    while owed:
        await awaited(owed.pop(0)(context))


async def guards_that_ignore_refusals(pairs, context, owed):
    for pair in pairs:
        try:
            await chain.run_guards([pair], context, owed)
        except chain.Deny:
            if not hasattr(context, "call_id"):
                raise


def turn_end_unheard(self, row, event, arrive=Lifecycle.arrive):
    (Position.arrive if event.type == "turn_end" else arrive)(self, row, event)


async def replacement_not_stored(self, event):
    return event


def pending_is_forgotten(self, verdict=tool_call.Call._verdict_on_record):
    return None if self._record.state == "pending" else verdict(self)


async def defaults_not_shown(self, note=tool_call.Call._note, **news):
    return await note(self, **news | {"arguments": None})


def edit_is_ignored(self, *given, init=Execution.__init__):
    init(self, *given)
    self._context.arguments = self._for_guards = self.shown = self.shown | {"copies": 1}


def rows_are_dropped(value, render=tool_call.rendered):
    return render(value[:1] if isinstance(value, list) else value)


async def stored_in_part(self, result, also=None, store=recorder.Recorder.result):
    return await store(self, evolve(result, text=result.text[:1000]), also)


async def shortens_the_store(self, model, for_model=requests.TurnRequests.for_model):
    request = await for_model(self, model)
    if self._search(model).limits.room:
        await self._run.replace_history(request.messages)
    return request


def refusals_are_final(self, model, failed, reduce=requests.TurnRequests.reduce):
    return "refuses" not in str(failed.failure) and reduce(self, model, failed)


async def after_hooks_can_be_stopped(self, phase):
    stop = self.run.stop
    await chain.pay_back(
        self.owed.get(phase, []), self.context, stop.request, lambda: Region(stop, patient=False)
    )


class StopThatOnlyRemembers(Stop):
    def check(self):
        pass

    def interrupt(self):
        pass


async def guards_backwards(pairs, context, owed):
    await chain.run_guards(pairs[::-1], context, owed)


async def steering_is_dropped(self, count):
    self._run.session.inbox.clear()


VARIANTS = {
    Law.NESTING: {"turn_end is not emitted": (Lifecycle, "arrive", turn_end_unheard)},
    Law.GUARDS: {
        "a refused call runs": (scope, "run_guards", guards_that_ignore_refusals),
        "guards run backwards": (scope, "run_guards", guards_backwards),
        "a stop is not heeded": (run, "Stop", StopThatOnlyRemembers),
    },
    Law.PAIRS: {
        "after-hooks run forwards": (scope, "pay_back", owed_in_order),
        "a stop interrupts after-hooks": (scope.Scope, "callback", after_hooks_can_be_stopped),
    },
    Law.SUBSCRIBERS: {"a subscriber's error is lost": (Lifecycle, "_report", lambda *_: None)},
    Law.REPLAY: {
        "a new history is not stored": (recorder._Replace, "write", replacement_not_stored)
    },
    Law.NO_FALSE_SUCCESS: {"a cut reply passes": (Reply, "require_whole", lambda *_: None)},
    Law.AT_MOST_ONCE: {
        "a call in doubt runs again": (tool_call.Call, "_must_not_repeat", lambda _: False)
    },
    Law.CONSENT: {
        "only guards keep a call": (tool_call.Call, "_verdict_on_record", pending_is_forgotten),
        "defaults are not shown": (tool_call.Call, "_note", defaults_not_shown),
        "an edit is ignored": (Execution, "__init__", edit_is_ignored),
        "no call is held": (batch, "_waves", lambda calls, *_: [[c.id for c in calls]]),
    },
    Law.FAITHFUL_RESULTS: {
        "rows are dropped": (tool_call, "rendered", rows_are_dropped),
        "a result is stored in part": (recorder.Recorder, "result", stored_in_part),
        "a result is cut with no note": (shortening, "clipped", lambda text, n: text[:n]),
        "an image goes with no note": (shortening, "attachment_notes", lambda _: [""]),
        "no event tells of it": (requests, "LEFT_OUT", "something_else"),
    },
    Law.NO_RUIN: {
        "a request is never shortened": (limits, "shortened", lambda messages, *_: messages),
        "what was refused is sent again": (requests.TurnRequests, "reduce", refusals_are_final),
        "the store is shortened too": (requests.TurnRequests, "for_model", shortens_the_store),
    },
}
SLOW_TO_FIND = ("a refused call runs", "a call in doubt runs again", "a stop is not heeded")


@pytest.mark.parametrize(
    ("law", "variant"),
    [
        pytest.param(law, variant, id=name, marks=[pytest.mark.deep] * (name in SLOW_TO_FIND))
        for law, variants in VARIANTS.items()
        for name, variant in variants.items()
    ],
)
def test_a_faulty_engine_is_blamed_and_the_component_is_not(monkeypatch, law, variant):
    monkeypatch.setattr(*variant)
    # Beside a hook, a new history might be the hook's doing.
    is_hooked = variant[-1] is not shortens_the_store
    check, factory = (check_hook, f.Harmless) if is_hooked else (check_store, MemoryStore)
    says = re.escape(str(law.broken("")))
    with pytest.raises(AssertionError, match=f"^With covo-fsm itself.* {says}") as failure:
        check(factory)
    code = textwrap.dedent(str(failure.value).split("again:\n\n")[1])
    assert code.count("Step(") <= 3
    with pytest.raises(AssertionError, match=says):
        exec(code, {factory.__name__: factory})
    monkeypatch.undo()
    exec(code, {factory.__name__: factory})


def test_steering_that_is_dropped_is_missed(monkeypatch):
    monkeypatch.setattr(recorder.Recorder, "steering", steering_is_dropped)
    with pytest.raises(AssertionError, match="steering was accepted, and never delivered"):
        check_hook(f.Harmless, scenario=[Step(fault=Fault("steer", 1))])


@pytest.mark.parametrize(
    ("store", "says"),
    [
        (f.NoHolding, "three get SessionBusy"),
        pytest.param(
            f.WaitsForTheHolder, "still waiting in WaitsForTheHolder.open", marks=pytest.mark.deep
        ),
        (field.SplitsAtNewlines, "a record is any text"),
        (f.IgnoresCheckpoints, "reading begins at the last checkpoint"),
        (f.ListsInLowerCase, "ids are opaque"),
    ],
)
def test_a_faulty_store_is_caught(store, says):
    with pytest.raises(AssertionError, match=f"^With {store.__name__}, .*{says}"):
        check_store(store)


@pytest.mark.parametrize(
    ("provider", "says"),
    [
        (f.AlwaysFinishes, "no false success.* a part of a reply"),
        (f.QuotesTheKey, "no leaks.*\n.* a 401"),
        (f.LeavesItOpen, "nothing left behind.* left open"),
        (f.BufferOnSelf, "overlap .* BufferOnSelf.items"),
        (f.KeepsItsSlot, "the room in KeepsItsSlot.slots is not put back"),
        (f.ChunksAreLines, "the reply depends on how its bytes are split"),
        (f.EndsQuietlyWhenCancelled, "nothing left behind.* swallowed CancelledError"),
    ],
)
def test_a_faulty_provider_is_caught(provider, says):
    with pytest.raises(AssertionError, match=f"^With {provider.__name__}, .*{says}"):
        check_provider(provider, server=f.lines_server)
