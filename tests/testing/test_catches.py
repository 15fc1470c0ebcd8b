"""Each fault is caught at default settings, named, and printed as code that shows it again."""

import re
import textwrap

import pytest

from covo_fsm import Lifecycle
from covo_fsm.hooks import chain
from covo_fsm.machine.position import Position
from covo_fsm.runtime import recorder, scope, tool_call
from covo_fsm.runtime.reply import Reply
from covo_fsm.testing import check_agent, check_extension, check_hook, check_provider, check_store
from tests.testing import faulty as f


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
    (check_hook, f.LockKeptOnFailure, "law 9 .* waiting in LockKeptOnFailure.before_turn"),
    (check_hook, f.SwallowsCancellation, "law 9 .* swallowed CancelledError in before_model_call"),
    (check_hook, f.OneSlotForAllRuns, "exception in OneSlotForAllRuns.after_any_run"),
    (check_hook, f.FireAndForget, "law 9 .* FireAndForget.upload is still running after its run"),
    (check_hook, f.StateThatIsNotJson, "UsageError.*state"),
    (check_hook, f.ReturnsFalseToRefuse, "before_tool_batch: a guard returns nothing"),
    (check_extension, f.LastThree, "law 5 .* LastThree.transform_context"),
    (check_extension, f.SharedMemory, "not kept apart.* a request"),
    (check_extension, f.SharedSnapshot, "not kept apart.* a snapshot"),
    (check_extension, f.MemoryOnTheClass, "not kept apart"),
    (check_extension, f.RedactsInPlace, "exception in RedactsInPlace.transform_context.*read-only"),
    (check_extension, f.TellsTheModelTheError, "law 10 .* reached the model"),
    (check_extension, f.CatchesEverything, "law 9 .* middleware swallowed CancelledError"),
    (check_extension, f.RunsTwiceToCompare, "law 8 .* started twice"),
    (check_extension, f.NeverStopsItsTask, "law 9 .*poll is still running after the agent has"),
    (
        check_extension,
        f.AwaitsItsCancelledTask,
        "exception in AwaitsItsCancelledTask.dispose: Cancelled",
    ),
    (check_extension, f.TaskThatWillNotDie, "law 9 .* TaskThatWillNotDie.poll"),
    (check_extension, f.CallbackThatRaises, "exception in CallbackThatRaises.refresh"),
    (check_extension, f.BugInItsLastTool, "exception in BugInItsLastTool.last: KeyError"),
]


@pytest.mark.parametrize(("check", "factory", "says"), FAULTS, ids=[x[1].__name__ for x in FAULTS])
def test_a_faulty_hook_or_extension_is_caught(check, factory, says):
    assert re.match(f"With {factory.__name__}, .*({says})", caught(check, factory))


def test_the_one_faulty_part_of_an_agent_is_named():
    assert caught(check_agent, f.agent_with_one_bad_part).startswith("With LastThree, law 5")


async def owed_in_order(owed, context, *_):
    while owed:
        await chain.awaited(owed.pop(0)(context))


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


VARIANTS = {
    "turn_end is not emitted": (Lifecycle, "arrive", turn_end_unheard, 1),
    "a subscriber's error is lost": (Lifecycle, "_report", lambda *_: None, 4),
    "a new history is not stored": (recorder._Replace, "write", replacement_not_stored, 6),
    "a refused call runs": (scope, "run_guards", guards_that_ignore_refusals, 2),
    "after-hooks run forwards": (scope, "pay_back", owed_in_order, 3),
    "a cut reply passes": (Reply, "require_whole", lambda *_: None, 7),
    "a call in doubt runs again": (tool_call.Call, "_must_not_repeat", lambda _: False, 8),
}


@pytest.mark.parametrize(("owner", "name", "variant", "law"), VARIANTS.values(), ids=VARIANTS)
def test_a_faulty_engine_is_blamed_and_the_component_is_not(monkeypatch, owner, name, variant, law):
    monkeypatch.setattr(owner, name, variant)
    with pytest.raises(AssertionError, match=f"^With covo-fsm itself.* law {law} ") as failure:
        check_hook(f.Harmless)
    code = textwrap.dedent(str(failure.value).split("again:\n\n")[1])
    assert code.count("Step(") <= 3
    with pytest.raises(AssertionError, match=f"law {law} "):
        exec(code, {"Harmless": f.Harmless})
    monkeypatch.undo()
    exec(code, {"Harmless": f.Harmless})


@pytest.mark.parametrize(
    ("store", "says"),
    [
        (f.NoHolding, "three get SessionBusy"),
        (f.WaitsForTheHolder, "still waiting in WaitsForTheHolder.open"),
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
        (f.AlwaysFinishes, "law 7 .* a part of a reply"),
        (f.QuotesTheKey, "law 10 .*\n.* a 401"),
        (f.LeavesItOpen, "law 9 .* left open"),
        (f.ChunksAreLines, "the reply depends on how its bytes are split"),
        (f.EndsQuietlyWhenCancelled, "law 9 .* swallowed CancelledError"),
    ],
)
def test_a_faulty_provider_is_caught(provider, says):
    with pytest.raises(AssertionError, match=f"^With {provider.__name__}, {says}"):
        check_provider(provider, server=f.lines_server)
