"""The package's loggers. They mask secrets before any handler sees a record."""

import logging
import re
import traceback
from collections.abc import Callable
from functools import cache

from covo_fsm.errors import describe

FRAME = r'(?m)^([ |]*)File ".*\n(?:\1  .*\n)*'  # in a traceback: a place, and its lines of code
LITERAL = r"""(["'])(.*?)\1"""


def logger(name: str) -> logging.Logger:
    """The logger of that name, masked. A logger's filters do not cover those below it."""
    named = logging.getLogger(name)
    named.addFilter(_mask_record)
    return named


@cache
def _redactor() -> Callable[[str], str]:
    from covo_fsm._support.redaction import Redactor  # its patterns take a while to compile

    return Redactor().text


def _mask(text: str) -> str:
    return _redactor()(text)


def _mask_record(record: logging.LogRecord) -> bool:
    try:
        message = record.getMessage()
    except Exception:  # an argument that cannot be printed must not raise where it is logged
        message, record.args = str(record.msg), ()
    if (masked := _mask(message)) != message:
        record.msg, record.args = masked, ()
    if record.exc_info and (error := record.exc_info[1]) is not None:
        printed = "".join(traceback.format_exception(error))  # with its causes and notes
        if _shows_secret(printed):
            record.exc_text = _mask(printed).rstrip()
            stand_in = _stand_in(error, record.exc_text)
            record.exc_info = type(stand_in), stand_in, None
    return True


def _shows_secret(printed: str) -> bool:
    """In code only a literal can be one: `token=token` is no reason to replace an exception."""
    prose = re.sub(FRAME, "", printed)
    code = "".join(frame[0] for frame in re.finditer(FRAME, printed))
    return _mask(prose) != prose or re.findall(LITERAL, _mask(code)) != re.findall(LITERAL, code)


def _stand_in(error: BaseException, masked_traceback: str) -> Exception:
    """For handlers that read the exception itself. The real one may yet be raised, so it stays."""
    kind = type(error)
    namesake = type(kind.__name__, (Exception,), {"__module__": kind.__module__})
    stand_in: Exception = namesake(_mask(str(describe(error)).partition(": ")[2]))
    stand_in.add_note(masked_traceback)
    return stand_in


log = logger("covo_fsm")
