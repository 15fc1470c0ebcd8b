"""Hooks in order: guards stop at the first refusal, and after-halves are paid back in reverse."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from inspect import isawaitable, signature
from typing import Any, NamedTuple

from covo_fsm._support.log import log
from covo_fsm.errors import ApprovalRequired, Deny, ReplyRejected, RunCancelled, UsageError
from covo_fsm.hooks.contexts import BrokenContract, Deps, RunContext
from covo_fsm.hooks.lifecycle import (
    LIFECYCLE_PHASES,
    PHASE_METHODS,
    BaseLifecycleHook,
    LifecycleHook,
)
from covo_fsm.machine.table import RESPONSE, Phase
from covo_fsm.messages import Message
from covo_fsm.model import ModelRequest
from covo_fsm.result import Status

Hook = Callable[[Any], Any]


class Pair(NamedTuple):
    """One owner's hooks on one phase. Its `after` are owed once all its `before` have returned."""

    owner: str
    before: tuple[Hook, ...]
    after: tuple[Hook, ...]


Phases = dict[Phase, tuple[Pair, ...]]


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
        # `sync_to_async` binds a method as a partial, whose `__wrapped__` still takes `self`.
        signature(func, follow_wrapped=not isinstance(func, partial)).bind(*range(arguments))  # type: ignore[arg-type]
    except TypeError as error:
        raise UsageError(f"{what} must take {arguments} argument(s): {error}") from None
    except ValueError:  # a built-in, whose signature is not known
        pass


def status_of(error: BaseException) -> Status:
    """The status of a phase that this `error` ended."""
    if isinstance(error, asyncio.CancelledError | KeyboardInterrupt | RunCancelled):
        return "cancelled"
    if isinstance(error, Deny):
        return "rejected" if isinstance(error, ReplyRejected) else "denied"
    return "failed"


def status_of_call(refusal: BaseException) -> Status:
    """The same for a refused tool call or batch, which can also pause."""
    return "paused" if isinstance(refusal, ApprovalRequired) else status_of(refusal)


async def run_guards(pairs: Iterable[Pair], context: RunContext[Any], owed: list[Hook]) -> None:
    """Run before-halves in order until one raises, and add to `owed` as each pair passes."""
    for pair in pairs:
        for guard in pair.before:
            try:
                answer = guard(context)
                if answer is not None and isawaitable(answer):
                    answer = await answer
                if answer is not None and _is_meant_as_verdict(answer):
                    raise BrokenContract("a guard returns nothing: raise Deny, or set the context")
            except BrokenContract as error:
                raise UsageError(f"{pair.owner}.{name_of(guard)}: {error}") from error
            except ApprovalRequired:
                context._asked_by = pair
                raise
        owed += pair.after


def _is_meant_as_verdict(answer: object) -> bool:
    """Ignoring one of these would let through what the guard's author meant to stop or change."""
    if answer is False or (isinstance(answer, type) and issubclass(answer, BaseException)):
        return True
    return isinstance(
        answer, str | Message | ModelRequest | BaseException | Generator | AsyncGenerator
    )


async def pay_back(
    owed: list[Hook],
    context: RunContext[Any],
    failed: Callable[[BaseException], None],
    around: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """Run every after-half, in reverse. What one raises goes to `failed`."""
    while owed:
        try:
            with around():
                while owed:
                    answer = owed.pop()(context)
                    if answer is not None and isawaitable(answer):
                        await answer
        except BaseException as error:
            failed(error)


async def pay_back_or_raise(owed: list[Hook], context: RunContext[Any]) -> None:
    """The same where no run is there to stop. Raises the first error, unless the phase has one."""
    errors: list[BaseException] = []
    await pay_back(owed, context, errors.append)
    weighty = (e for e in errors if context.error is None or not isinstance(e, Exception))
    first = next(weighty, None)
    for error in errors:
        if error is not first:
            log.error("an after-hook failed after an earlier error", exc_info=error)
    if first is not None:
        raise first


def _methods(hook: object, owner: str, also: Sequence[str]) -> dict[str, Hook]:
    """The phases that a hook overrides."""
    if isinstance(hook, type):
        raise UsageError(f"hook {owner} is a class; pass an instance, {owner}()")
    methods = {}
    hint = (
        f"The phases: {', '.join(PHASE_METHODS)}. An extension, or a tool hook, goes in extensions="
    )
    for name in dir(hook):
        if name in also or not name.startswith(("before_", "after_", "check_resp")):
            continue
        method = getattr(hook, name)
        if name not in PHASE_METHODS:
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
        """Put a hook last. `also` lists methods of its that may be named like phases.

        `owner` is the hook's name in errors and diagrams.
        """
        owner = owner or name_of(hook)
        if type(hook) is LifecycleChain:
            phases = hook.phases
        else:
            phases = {}
            methods = _methods(hook, owner, also)
            for phase in LIFECYCLE_PHASES:
                before, after = ((methods[name],) if name in methods else () for name in phase)
                if before or after:
                    phases[phase] = (Pair(owner, before, after),)
        for phase, pairs in phases.items():
            self.phases[phase] = self.phases.get(phase, ()) + pairs
        if RESPONSE in phases and getattr(hook, "holds_updates", True):
            self.holds_updates = True


def _add_chain_methods(phase: Phase) -> None:
    async def guard(self: LifecycleChain[Any], context: RunContext[Any]) -> None:
        owed: list[Hook] = []
        try:
            await run_guards(self.phases.get(phase, ()), context, owed)
        except BaseException as refusal:
            # The chain's own after-half will not be called, so it settles up now.
            context._ended(status_of_call(refusal), refusal)
            await pay_back_or_raise(owed, context)
            raise

    async def callback(self: LifecycleChain[Any], context: RunContext[Any]) -> None:
        owed = [hook for pair in self.phases.get(phase, ()) for hook in pair.after]
        await pay_back_or_raise(owed, context)

    for name, method in zip(phase, (guard, callback), strict=True):
        if name:
            method.__name__, method.__doc__ = name, getattr(BaseLifecycleHook, name).__doc__
            setattr(LifecycleChain, name, method)


for _phase in LIFECYCLE_PHASES:
    _add_chain_methods(_phase)
