"""Hooks in order: guards stop at the first refusal, and after-halves are paid back in reverse."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from inspect import isawaitable, signature
from typing import Any, NamedTuple

from covo_fsm._support.log import log as log
from covo_fsm.errors import ApprovalRequired, Deny, ReplyRejected, RunCancelled, UsageError
from covo_fsm.hooks.contexts import BrokenContract, Deps, RunContext
from covo_fsm.hooks.lifecycle import PHASES, BaseLifecycleHook, LifecycleHook
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest
from covo_fsm.result import Status

Hook = Callable[[Any], Any]


class Pair(NamedTuple):
    """One owner's hooks on one phase. Its `after` are owed once all its `before` have returned."""

    owner: str
    before: tuple[Hook, ...]
    after: tuple[Hook, ...]


# Pairs by the name of a guard in the table, and again by that of the matching callback.
Phases = dict[str, tuple[Pair, ...]]

CALLBACK_OF = {
    name: name.replace("before_", "after_")
    for name in (*PHASES, "before_tool")
    if not name.startswith("after_")
}


def name_of(thing: object) -> str:
    """What errors and diagrams call a hook, an extension or a function."""
    for attribute in ("name", "__name__"):
        if isinstance(name := getattr(thing, attribute, None), str):
            return name
    return type(thing).__name__


def require_takes(func: object, arguments: int, what: str) -> None:
    """Raise `UsageError` now, and not in mid-run, unless the engine can call this."""
    if isinstance(func, type):
        raise UsageError(f"{what} is the class {func.__name__}; pass an instance of it")
    try:
        signature(func).bind(*range(arguments))  # type: ignore[arg-type]
    except TypeError as error:
        raise UsageError(f"{what} must take {arguments} argument(s): {error}") from None
    except ValueError:  # a built-in, whose signature is not known
        pass


def status_of(error: BaseException) -> Status:
    """The status of a phase that this exception ended."""
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt | RunCancelled):
        return "cancelled"
    if isinstance(error, Deny):
        return "rejected" if isinstance(error, ReplyRejected) else "denied"
    return "failed"


def status_of_call(refusal: BaseException) -> Status:
    """The same for a refused tool call or batch, which can also pause."""
    return "paused" if isinstance(refusal, ApprovalRequired) else status_of(refusal)


async def awaited(value: Any) -> Any:
    """The result of calling user code that may be sync or async."""
    return await value if isawaitable(value) else value


async def run_guards(pairs: Iterable[Pair], context: RunContext[Any], owed: list[Hook]) -> None:
    """Run before-halves in order until one raises, and add to `owed` as each pair passes."""
    for owner, guards, after in pairs:
        for guard in guards:
            try:
                answer = guard(context)
                if answer is not None and isawaitable(answer):
                    answer = await answer
                if answer is not None and _is_meant_as_verdict(answer):
                    raise BrokenContract("a guard returns nothing: raise Deny, or set the context")
            except BrokenContract as error:
                raise UsageError(f"{owner}.{name_of(guard)}: {error}") from error
        owed += after


def _is_meant_as_verdict(answer: object) -> bool:
    """Ignoring one of these would let through what the guard's author meant to stop or change."""
    if answer is False or (isinstance(answer, type) and issubclass(answer, BaseException)):
        return True
    return isinstance(
        answer, str | Message | ModelRequest | BaseException | Generator | AsyncGenerator
    )


async def run_owed(owed: list[Hook], context: RunContext[Any]) -> None:
    """Run after-halves in reverse until one raises. The rest stay owed."""
    while owed:
        answer = owed.pop()(context)
        if answer is not None and isawaitable(answer):
            await answer


async def pay_back(owed: list[Hook], context: RunContext[Any]) -> None:
    """Run all after-halves, outside a run. Raises the context's own error, or else the first."""
    first = None
    while owed:
        try:
            await run_owed(owed, context)
        except BaseException as error:
            if first is None and (context.error is None or not isinstance(error, Exception)):
                first = error
            else:
                log.error("an after-hook failed after an earlier error", exc_info=error)
    if first is not None:
        raise first


def _methods(hook: object, owner: str, also: Sequence[str]) -> dict[str, Hook]:
    """The phases that a hook overrides."""
    if isinstance(hook, type):
        raise UsageError(f"hook {owner} is a class; pass an instance, {owner}()")
    methods = {}
    hint = f"The phases: {', '.join(PHASES)}. An extension, or a tool hook, goes in extensions="
    for name in dir(hook):
        if name in also or not name.startswith(("before_", "after_", "check_resp")):
            continue
        method = getattr(hook, name)
        if name not in PHASES:
            if callable(method):
                raise UsageError(f"{owner}.{name} is no phase. {hint}")
        elif not callable(method):
            raise UsageError(f"{owner}.{name} must be a method")
        elif getattr(method, "__func__", None) is not getattr(BaseLifecycleHook, name):
            require_takes(method, 1, f"{owner}.{name}")
            methods[name] = method
    if not methods and not isinstance(hook, BaseLifecycleHook):
        raise UsageError(f"hook {owner} has no method for any phase. {hint}")
    return methods


class LifecycleChain(BaseLifecycleHook[Deps]):
    """Several hooks as one. An agent keeps its hooks in one; you can nest it, or call it."""

    def __init__(self, hooks: Iterable[LifecycleHook[Deps] | object] = ()) -> None:
        self.phases: Phases = {}
        self.holds_updates = False
        for hook in hooks:
            self.add(hook)

    def add(
        self, hook: LifecycleHook[Deps] | object, owner: str = "", also: Sequence[str] = ()
    ) -> None:
        """Put a hook last. `also` lists methods of its that may be named like phases."""
        owner = owner or name_of(hook)
        if type(hook) is LifecycleChain:
            phases = hook.phases
        else:
            phases = {}
            methods = _methods(hook, owner, also)
            for guard, callback in CALLBACK_OF.items():
                before = (methods[guard],) if guard in methods else ()
                after = (methods[callback],) if callback != guard and callback in methods else ()
                if before or after:
                    phases[guard] = phases[callback] = (Pair(owner, before, after),)
        for name, pairs in phases.items():
            self.phases[name] = self.phases.get(name, ()) + pairs
        if "check_response" in phases and getattr(hook, "holds_updates", True):
            self.holds_updates = True


def _chain_method(phase: str) -> Callable[..., Any]:
    async def guard(self: LifecycleChain[Any], context: RunContext[Any]) -> None:
        owed: list[Hook] = []
        try:
            await run_guards(self.phases.get(phase, ()), context, owed)
        except BaseException as refusal:
            # The chain's own after-half will not be called, so it settles up now.
            context._ended(status_of_call(refusal), refusal)
            await pay_back(owed, context)
            raise

    async def callback(self: LifecycleChain[Any], context: RunContext[Any]) -> None:
        await pay_back([hook for p in self.phases.get(phase, ()) for hook in p.after], context)

    method = guard if phase in CALLBACK_OF else callback
    method.__name__, method.__doc__ = phase, getattr(BaseLifecycleHook, phase).__doc__
    return method


for _phase in PHASES:
    setattr(LifecycleChain, _phase, _chain_method(_phase))
