import logging
import subprocess
import sys
import traceback

import pytest

from covo_fsm import Agent
from covo_fsm.testing import ScriptedProvider, call

SECRET = "hunter" + "2"
URL = f"postgresql://app:{SECRET}@db/shop"


def in_text():
    raise ConnectionError(f"cannot reach {URL}")


def in_cause():
    raise RuntimeError("no database") from ValueError(URL)


def in_context():
    try:
        in_text()
    except ConnectionError:
        return 1 / 0


def in_note():
    error = RuntimeError("no database")
    error.add_note(URL)
    raise error


def in_group():
    try:
        in_text()
    except ConnectionError as error:
        caught = error
    raise ExceptionGroup("several", [KeyError("a"), caught])


def in_code():
    int("x", password="hunter2")


async def logged_by(tool, caplog):
    await Agent(ScriptedProvider([call(tool.__name__), "done"]), tools=[tool]).run("go")
    [record] = caplog.records
    return record


@pytest.mark.parametrize("tool", [in_text, in_cause, in_context, in_note, in_group, in_code])
async def test_a_password_in_a_logged_exception_reaches_no_handler(tool, caplog):
    record = await logged_by(tool, caplog)
    by_hand = "".join(traceback.format_exception(*record.exc_info))
    for shown in (caplog.text, by_hand):
        assert SECRET not in shown
        assert "[REDACTED]" in shown
        assert f"in {tool.__name__}\n" in shown
    assert SECRET not in repr(vars(record))


async def test_a_masked_exception_keeps_its_name_and_the_rest_of_its_text(caplog):
    kind, error, _ = (await logged_by(in_text, caplog)).exc_info
    assert kind.__name__ == "ConnectionError"
    assert str(error) == "cannot reach postgresql://app:[REDACTED]@db/shop"


async def test_an_exception_with_nothing_to_mask_is_logged_itself(caplog):
    error = ValueError("no such order")

    def fail(**_):
        raise error

    def look_up():
        fail(token=SECRET, region="eu")

    assert (await logged_by(look_up, caplog)).exc_info[1] is error


@pytest.mark.parametrize("name", ["", ".tracing", ".compaction"])
def test_each_logger_masks_its_message_and_leaves_the_exception_alone(name, caplog):
    import covo_fsm.policies
    import covo_fsm.tracing  # noqa: F401

    error = ValueError(URL)
    logging.getLogger("covo_fsm" + name).error("failed: %s", error, exc_info=error)
    assert caplog.messages == ["failed: postgresql://app:[REDACTED]@db/shop"]
    assert error.args == (URL,)


def test_an_argument_that_cannot_be_printed_raises_nothing(caplog):
    class Unprintable(Exception):
        def __str__(self):
            raise TypeError

    logging.getLogger("covo_fsm").error("failed: %s", Unprintable(), exc_info=Unprintable())
    assert "Unprintable" in caplog.text


def test_the_redactor_is_not_loaded_at_start_up():
    program = "import sys, covo_fsm; sys.exit('covo_fsm._support.redaction' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
