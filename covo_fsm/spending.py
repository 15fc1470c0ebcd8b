"""What requests have used, and what that costs. Prices are looked up only on demand."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from time import time
from typing import Any, Self

from attrs import frozen

from covo_fsm._support.extras import needs
from covo_fsm.messages import NO_USAGE, Usage

# Our names for vendors, where genai-prices has others.
PRICE_LISTS = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "gemini": "google",
    "vertex": "google",
    "bedrock": "aws",
}


@frozen
class Spend:
    """One request. Each has a price of its own, since a rate can depend on its size and its time.

    Attributes:
        model: The model's name; "" for what `context.add_usage` was given without one.
        vendor: Who serves it, if its provider says.
        host: Its server, if that is no vendor's that we know.
        at: The Unix time.
        dollars: What its provider's own `price` gave.
        estimate: What is priced in place of `usage`, for a reply that was cut before its count.
    """

    model: str
    usage: Usage = NO_USAGE
    vendor: str = ""
    host: str = ""
    at: int = 0
    dollars: float | None = None
    estimate: Usage | None = None

    @classmethod
    def of(cls, model: Any, usage: Usage, estimate: Usage | None = None) -> Self:
        """A request that a provider, or the model of this name, has just answered."""
        if isinstance(model, str):
            vendor, _, name = model.partition(":") if ":" in model else ("", "", model)
            return cls(name, usage, vendor, "", int(time()))
        price = getattr(model, "price", None)
        return cls(
            getattr(model, "name", None) or type(model).__name__,
            usage,
            getattr(model, "vendor", ""),
            getattr(model, "host", ""),
            int(time()),
            float(price(estimate or usage)) if price else None,
            estimate,
        )

    @property
    def cost(self) -> float | None:
        """In dollars, or `None` if its price or usage is unknown. It needs the `prices` extra."""
        if self.dollars is not None or not self.model:
            return self.dollars
        with needs("prices"):
            import genai_prices

        if (usage := self.estimate or self.usage) == NO_USAGE and not usage.web_searches:
            return None  # its server does not count
        given = max(usage.input_tokens, usage.cached_tokens + usage.cache_write_tokens)
        try:
            when = datetime.fromtimestamp(self.at, UTC)
            counts = genai_prices.Usage(
                input_tokens=given,
                cache_read_tokens=usage.cached_tokens,
                cache_write_tokens=usage.cache_write_tokens,
                output_tokens=usage.output_tokens,
                web_searches=usage.web_searches,
            )
        except (ValueError, OverflowError, OSError):  # a count or a time that cannot be
            return None
        sellers: list[dict[str, Any]] = [{"provider_api_url": f"https://{self.host}/v1"}]
        sellers.append({"provider_id": PRICE_LISTS.get(self.vendor, self.vendor) or None})
        for seller in sellers[not self.host :]:
            with suppress(LookupError):
                priced = genai_prices.calc_price(
                    counts, self.model, genai_request_timestamp=when, **seller
                )
                return float(priced.total_price)
        return None


class Spending:
    """The totals of whatever has `spent`."""

    __slots__ = ()
    spent: Sequence[Spend]

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """The tokens by the model's name, with those of sub-agents, asides and failed attempts."""
        totals: dict[str, Usage] = {}
        for each in self.spent:
            totals[each.model] = totals.get(each.model, NO_USAGE) + each.usage
        return totals

    @property
    def cost(self) -> float | None:
        """All that in dollars, or `None` if any price is unknown. It needs the `prices` extra."""
        total = 0.0
        for each in self.spent:
            if (cost := each.cost) is None:
                return None
            total += cost
        return total
