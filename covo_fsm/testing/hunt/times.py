"""Dates and times at which a guard is likely to decide otherwise."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta

DAY = re.compile(r"(\d{4}-\d\d-\d\d)(T.+)?")
CLOCK = re.compile(r"(.+T)?\d\d:\d\d(.*)")
ODD_HOURS = ("03:00", "23:30", "07:59", "18:01")


def other_times(text: str) -> list[str]:
    """For a date or a time in ISO form: the past, the rest of the week, and the ends of the day."""
    others = []
    if clock := CLOCK.fullmatch(text):
        others += [f"{clock[1] or ''}{hour}{clock[2]}" for hour in ODD_HOURS]
    if day := DAY.fullmatch(text):
        with suppress(ValueError, OverflowError):
            first, now = datetime.fromisoformat(day[1]), datetime.now(UTC)
            week = (first + timedelta(days) for days in (5, 6, 1, 2, 3, 4))
            days = datetime(2000, 1, 3), now, now + timedelta(1), *week, datetime(2099, 12, 31)
            others += [f"{each:%Y-%m-%d}{day[2] or ''}" for each in days]
    return others
