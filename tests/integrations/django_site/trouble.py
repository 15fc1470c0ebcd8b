"""Files in the current folder steer the example's model and tool, and say what they did."""

import asyncio
import gc
import os
import time
from pathlib import Path

from django.db.backends.signals import connection_created
from django_shop import agent as shop

from covo_fsm import ProviderError

gc.disable()  # the collector must not hide a connection that no one closed
outages = []


def has_reached(place):
    """If a test has set this trap, take it, and tell the test which process is in it."""
    if not Path(f"{place}.trap").exists():
        return False
    Path(f"{place}.trap").write_text(str(os.getpid()))
    Path(f"{place}.trap").rename(f"{place}.reached")
    return True


async def model(request):
    if request.messages[-1].role == "tool":
        if has_reached("error"):
            outages.extend(range(1 + shop.agent.config.max_retries))
        if outages:
            outages.pop()
            raise ProviderError("overloaded", retryable=True, retry_after=0.01)
        if has_reached("refusal"):
            raise ProviderError("refused")
        if has_reached("answer"):
            await asyncio.sleep(300)
        if has_reached("words"):
            return ["first ", *[0.05, "more "] * 6000]
    return shop.scripted(request)


def watch_refunds(execute, sql, *rest):
    result = execute(sql, *rest)
    if sql.startswith('UPDATE "django_shop_order"'):
        with Path("refunds").open("a") as refunds:
            refunds.write("tried\n")
        if has_reached("tool"):
            time.sleep(300)
    return result


def watch(connection, **_):
    if watch_refunds not in connection.execute_wrappers:
        connection.execute_wrappers.append(watch_refunds)


connection_created.connect(watch)
shop.agent.model._script = model
