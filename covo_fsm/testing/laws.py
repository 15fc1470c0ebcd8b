"""The laws by name, and the errors for what a check finds."""

import dis
import os
import sysconfig
import traceback
from enum import Enum
from pathlib import Path
from types import CodeType

from covo_fsm.errors import describe

PACKAGE = f"{Path(__file__).parent.parent}{os.sep}"
LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib")))


class Violation(AssertionError):
    """Something that a check found."""


class Suspicion(Violation):
    """Something that counts only if it comes again, as it may be chance, or a first use."""


class Law(Enum):
    """The laws of docs/machine.md, with their numbers there."""

    NESTING = 1
    GUARDS = 2
    PAIRS = 3
    SUBSCRIBERS = 4
    HISTORY = 5
    REPLAY = 6
    NO_FALSE_SUCCESS = 7
    AT_MOST_ONCE = 8
    NOTHING_LEFT_BEHIND = 9
    NO_LEAKS = 10
    CONSENT = 11
    FAITHFUL_RESULTS = 12
    NO_RUIN = 13

    def broken(self, how: str) -> Violation:
        """The error that says how this law is broken."""
        name = self.name.lower().replace("_", " ")
        return Violation(f'the law "{name}" is broken: {how}')


def is_theirs(code: CodeType) -> bool:
    """Whether this is the user's code: not ours, generated, or a library's."""
    return not code.co_filename.startswith((PACKAGE, *LIBRARIES, "<attrs", "<cattrs", "<frozen"))


def is_deliberate(error: BaseException) -> bool:
    """Whether it comes from a `raise` statement in the user's code."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or not is_theirs(code := last.tb_frame.f_code):
        return False
    return dis.opname[code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def unexpected(error: BaseException) -> Violation:
    """The error for an exception that nothing in the scenario accounts for."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    theirs = list(filter(is_theirs, codes))
    # A cancellation is the fault of the code that let it out, not of the code that it struck.
    place = -1 if isinstance(error, Exception) else 0
    where = f" in {theirs[place].co_qualname}" if theirs else ""
    violation = Violation(f"there was an unexpected exception{where}: {describe(error)}")
    violation.__cause__ = error
    return violation
