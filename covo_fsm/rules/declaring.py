"""The four kinds of rule, as data."""

from collections.abc import Callable
from typing import Literal

from attrs import frozen

from covo_fsm.errors import UsageError
from covo_fsm.hooks.chain import require_takes
from covo_fsm.rules.selection import Call, Selection, Selector, in_words, selection

Same = str | Callable[[Call], object] | None
Otherwise = Literal["deny", "ask"]


@frozen(kw_only=True)
class Rule:
    """What `only`, `never`, `at_most` and `always` give. It holds no state of its own.

    Attributes:
        kind: The function that made it.
        tools: The calls that it refuses; for `always`, those that it demands.
        after: The earlier calls that it looks back at.
        same: An argument's name, or a function of a call. Only calls that agree in it are related.
        where: A further condition, on a call and the latest earlier one.
        limit: How many `counted` calls it takes for the rule to refuse.
        otherwise: Whether a call that breaks the rule is denied, or waits for approval.
        name: Names the rule to the model, and its memory in the session.
        reason: What the model, or the approver, is told.
        prefix: Sets a sub-agent's memory apart from that of others in its caller's session.
    """

    kind: Literal["only", "never", "at_most", "always"]
    tools: Selection
    after: Selection = ()
    same: Same = None
    where: Callable[[Call, Call], object] | None = None
    limit: int = 0
    otherwise: Otherwise = "deny"
    name: str
    reason: str
    prefix: str = ""

    def __attrs_post_init__(self) -> None:
        for option in ("name", "reason"):
            if not isinstance(text := getattr(self, option), str) or not text.strip():
                raise UsageError(f"a rule's {option} is text, not {text!r:.60}")
        if self.otherwise not in ("deny", "ask"):
            raise UsageError(f'{self.name}: otherwise is "deny" or "ask", not {self.otherwise!r}')
        if not isinstance(self.same, str | None):
            require_takes(self.same, 1, f"{self.name}: same, unless it names an argument,")
        if self.where is not None:
            require_takes(self.where, 2, f"{self.name}: where(call, earlier)")
        if self.same is not None and not (self.after or self.kind == "at_most"):
            raise UsageError(f"{self.name}: same= relates two calls, so it needs after=")

    @property
    def stored_as(self) -> str:
        """The name of its memory in a session."""
        return self.prefix + self.name

    @property
    def remembered(self) -> Selection:
        """The calls that change what the rule will say."""
        return self.tools if self.kind == "at_most" else self.after

    @property
    def tool_names(self) -> tuple[str, ...]:
        """Each tool that the rule names."""
        return tuple(dict.fromkeys(each.name for each in self.tools + self.after))

    @property
    def looks_at_data(self) -> bool:
        """Whether it depends on more than which tools were called, and in what order."""
        predicates = any(each.predicates for each in self.tools + self.after)
        return predicates or self.same is not None or self.where is not None

    def __str__(self) -> str:
        """The rule in a few words, whatever its name."""
        count = f" {self.limit}" if self.kind == "at_most" else ""
        after = f" after {in_words(self.after)}" if self.after else ""
        words = f"{self.kind.replace('_', ' ')}{count} {in_words(self.tools)}{after}"
        where = ", on a condition" if self.where else ""
        return words + _for_same(self.same) + where + (", or ask" * (self.otherwise == "ask"))


def only(
    tools: Selector,
    *,
    after: Selector,
    same: Same = None,
    where: Callable[[Call, Call], object] | None = None,
    otherwise: Otherwise = "deny",
    name: str | None = None,
    reason: str | None = None,
) -> Rule:
    """Allow `tools` only once a call in `after` has succeeded.

    Args:
        tools: A tool, its name, a `matching(...)`, or a list of those.
        after: The same, for the earlier call.
        same: An argument's name, or a function of a `Call`. The two calls must agree in it.
        where: A further condition: a function of the call and the latest earlier one.
        otherwise: Whether a call that breaks the rule is denied, or waits for approval.
        name: Its memory in a session is stored under this. By default, made of its arguments.
        reason: What the model, or the approver, is told.
    """
    later, earlier = selection(tools), selection(after)
    needs = "whose result allows it" if where else "that succeeded"
    because = f"It needs an earlier call of {_names(earlier)}{_for_same(same)} {needs}."
    return Rule(
        kind="only",
        tools=later,
        after=earlier,
        same=same,
        where=where,
        otherwise=otherwise,
        name=_or(name, _name("only", later, earlier, same, "where" if where else "")),
        reason=_or(reason, because),
    )


def never(
    tools: Selector,
    *,
    after: Selector | None = None,
    same: Same = None,
    otherwise: Otherwise = "deny",
    name: str | None = None,
    reason: str | None = None,
) -> Rule:
    """Refuse `tools` once a call in `after` may have happened; or, with no `after`, at any time.

    `same`, `otherwise`, `name` and `reason` are as in `only`.
    """
    later, earlier = selection(tools), () if after is None else selection(after)
    when = f" after {_names(earlier)}{_for_same(same)}" if earlier else ""
    unless = " without approval" if otherwise == "ask" else ""
    return Rule(
        kind="never",
        tools=later,
        after=earlier,
        same=same,
        limit=1 if earlier else 0,
        otherwise=otherwise,
        name=_or(name, _name("never", later, earlier, same)),
        reason=_or(reason, f"This call is not allowed{when}{unless}."),
    )


def at_most(
    times: int,
    tools: Selector,
    *,
    same: Same = None,
    otherwise: Otherwise = "deny",
    name: str | None = None,
    reason: str | None = None,
) -> Rule:
    """Refuse `tools` once they may have happened so many `times` in the session, all together.

    Each value of `same` has a count of its own. `otherwise`, `name` and `reason` are as in `only`.
    """
    if type(times) is not int or times < 0:
        raise UsageError(f"at_most takes a whole number first, not {times!r:.60}")
    counted = selection(tools)
    often = "once" if times == 1 else f"{times} times"
    return Rule(
        kind="at_most",
        tools=counted,
        same=same,
        limit=times,
        otherwise=otherwise,
        name=_or(name, _name("at_most", counted, (), same)),  # a new limit keeps the old count
        reason=_or(reason, f"{_names(counted)} may run at most {often}{_for_same(same)}."),
    )


def always(
    tools: Selector,
    *,
    after: Selector,
    same: Same = None,
    name: str | None = None,
    reason: str | None = None,
) -> Rule:
    """Accept no answer after a call in `after`, until a call of `tools` has succeeded.

    `same`, `name` and `reason` are as in `only`.
    """
    later, earlier = selection(tools), selection(after)
    because = f"After {_names(earlier)}, {_names(later)} must succeed{_for_same(same)}."
    return Rule(
        kind="always",
        tools=later,
        after=earlier,
        same=same,
        name=_or(name, _name("always", later, earlier, same)),
        reason=_or(reason, f"{because} Call it before you answer."),
    )


def _or(given: str | None, default: str) -> str:
    return default if given is None else given


def _name(kind: str, tools: Selection, after: Selection, same: Same, more: str = "") -> str:
    """Memory is stored under this, so it has no function's name, which is lightly changed."""
    by = same if isinstance(same, str) else "..."
    parts = [_names(tools), after and f"after={_names(after)}", same and f"same={by}", more]
    return f"{kind}({', '.join(part for part in parts if isinstance(part, str) and part)})"


def _names(selection: Selection) -> str:
    return " or ".join(sorted({each.name for each in selection}))


def _for_same(same: Same) -> str:
    if same is None:
        return ""
    return f" for the same {same if isinstance(same, str) else 'thing'}"
