"""Settings, put in the terms of one model. What it has no terms for is left out."""

from typing import Any

from covo_fsm.model import ModelSettings
from covo_fsm.providers.families import Family

# Each effort, from the least, and the thinking budget that stands for it.
BUDGETS = {
    "none": 0,
    "minimal": 1024,
    "low": 4096,
    "medium": 10_000,
    "high": 24_000,
    "xhigh": 32_000,
    "max": 48_000,
}


def changes(settings: ModelSettings, family: Family) -> tuple[dict[str, Any], list[str]]:
    """The settings that must change for a family, and the names of those that are not followed."""
    changed: dict[str, Any] = {}
    refused = []
    effort, budget = settings.reasoning_effort, settings.thinking_budget
    thinks = family.thinks
    if effort or budget is not None:
        wanted = _thinks(effort, budget)
        if family.efforts is not None:
            effort, budget = _thinking(effort, budget, family)
        if family.strict_budget and budget and budget >= (settings.max_tokens or float("inf")):
            budget = _budget_under(settings.max_tokens or 0)
        changed = {"reasoning_effort": effort, "thinking_budget": budget}
        thinks = _thinks(effort, budget)
        if thinks != wanted:
            refused = [
                "reasoning_effort" if settings.thinking_budget is None else "thinking_budget"
            ]

    left_out = []
    if family.sampling == "never" or (family.sampling == "unless thinking" and thinks):
        left_out += ["temperature", "top_p"]
    elif family.one_sampler and settings.temperature is not None:
        left_out.append("top_p")
    if not family.stops:
        left_out.append("stop")
    forces = settings.tool_choice not in (None, "auto", "none")
    if forces and (not family.forced_calls or (family.strict_budget and budget)):
        left_out.append("tool_choice")
    left_out = [name for name in left_out if getattr(settings, name) is not None]
    return changed | dict.fromkeys(left_out), refused + left_out


def _thinks(effort: str | None, budget: int | None) -> bool:
    return effort not in (None, "none") if budget is None else budget != 0


def _thinking(
    effort: str | None, budget: int | None, family: Family
) -> tuple[str | None, int | None]:
    """The effort and the budget, of those that a family takes, that are nearest to those given."""
    efforts = (family.efforts or "").split()
    levels = [each for each in efforts if each != "none"]
    if not _thinks(effort, budget):
        if "none" in efforts:
            return (None, 0) if family.budgets else ("none", None)
        effort, budget = "minimal", 1  # as little as it takes
    effort = effort and effort.lower()
    if budget is not None and not family.budgets:
        effort, budget = effort or _effort_for(budget), None
    elif budget is None and not levels:
        budget = BUDGETS.get(effort or "")
    if not family.budgets:
        budget = None
    elif budget is not None and budget > 0:  # Gemini takes -1, to decide for itself
        least, most = family.budgets
        budget = max(least, min(budget, most))
    return _nearest(effort, levels) if effort and levels else None, budget


def _effort_for(budget: int) -> str:
    if budget < 0:
        return "medium"
    return next((effort for effort, tokens in BUDGETS.items() if tokens >= budget), "max")


def _nearest(effort: str, levels: list[str]) -> str:
    """Of two that are as near, the higher. An effort that we do not know goes as it is."""
    if effort in levels or effort not in BUDGETS:
        return effort
    rank = list(BUDGETS).index
    return min(reversed(levels), key=lambda level: abs(rank(level) - rank(effort)))


def _budget_under(max_tokens: int) -> int | None:
    """Half is left for the answer. A limit that is too low leaves no room to think."""
    least = BUDGETS["minimal"]
    return max(least, max_tokens // 2) if max_tokens > least else None
