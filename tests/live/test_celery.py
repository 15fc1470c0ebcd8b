"""The Django example's task on a real prefork worker, which is killed in the middle of a run."""

import os
import signal
import sys
from contextlib import contextmanager, suppress

import pytest
from celery import Celery

from covo_fsm import Agent
from covo_fsm.stores import PostgresStore
from tests.live.processes import process
from tests.live.shop import running_shop, wait_until

pytestmark = pytest.mark.live

CELERY = "celery", "--app", "django_shop.tasks"
WORKER = "worker --pool prefork --concurrency 1 --without-mingle --without-gossip --loglevel INFO"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with running_shop(tmp_path_factory.mktemp("shop")) as shop:
        yield shop


@contextmanager
def working(shop):
    command = sys.executable, "-m", *CELERY, *WORKER.split(), "--logfile", "worker.log"
    with process(*command, process_group=0, **shop.options()) as worker:
        try:
            yield worker
        finally:
            with suppress(ProcessLookupError):
                os.killpg(worker.pid, signal.SIGKILL)


class Job:
    """One customer's refund, as a task."""

    def __init__(self, shop, customer):
        self.shop, self.customer, self.order = shop, customer, shop.order(customer)
        self.id = f"job-{self.order}"
        (shop.folder / "refunds").write_text("")

    def send(self):
        app = Celery(broker="filesystem://", set_as_current=False, fixups=[])
        folders = "data_folder_in", "data_folder_out", "control_folder"
        places = (str(self.shop.folder / name) for name in ("queue", "queue", "control"))
        app.conf.broker_transport_options = dict(zip(folders, places, strict=True))
        with app:
            arguments = self.customer, f"Refund {self.order}"
            app.send_task("django_shop.tasks.answer", arguments, task_id=self.id)

    def wait_for(self, news, times=1):
        log = self.shop.folder / "worker.log"
        wait_until(lambda: log.exists() and log.read_text().count(f"[{self.id}] {news}") >= times)

    def outlast_the_lease(self):
        """The task finds the dead worker's lease. This saves the test its 20 seconds."""
        self.wait_for("retry: Retry in")
        self.shop.sql("update covo_fsm.sessions set expires = now() where holder is not null")

    def only_answer(self):
        with Agent(store=PostgresStore(self.shop.postgres.url)) as reader:
            messages = reader.history_sync(f"customer-{self.customer}")
        assert [message.role for message in messages] == ["user", "assistant", "tool", "assistant"]
        assert (self.shop.folder / "refunds").read_text() == "tried\n"
        assert self.shop.is_refunded(self.order)
        wait_until(lambda: self.shop.connections() == 0, seconds=5)
        return messages[-1].text


def test_a_task_is_redelivered_when_its_process_is_killed_in_a_tool(shop):
    job, reached = Job(shop, 1), shop.trap("tool")
    with working(shop):
        job.send()
        os.kill(reached(), signal.SIGKILL)
        job.outlast_the_lease()
        job.wait_for("succeeded")
        assert "outcome unknown" in job.only_answer()


def test_another_worker_finishes_a_task_and_answers_its_duplicate_alike(shop):
    job, reached = Job(shop, 2), shop.trap("answer")
    with working(shop):
        job.send()
        reached()
    with working(shop):
        job.send()  # as a broker does; the filesystem transport forgets what a worker has taken
        job.outlast_the_lease()
        job.wait_for("succeeded")
        job.send()
        job.wait_for("succeeded", times=2)
        assert job.only_answer() == f"Refunded order {job.order}."


def test_a_task_is_retried_when_the_model_stays_away(shop):
    job = Job(shop, 3)
    shop.trap("error")
    with working(shop):
        job.send()
        job.wait_for("retry: Retry in")
        job.wait_for("succeeded")
        assert job.only_answer() == f"Refunded order {job.order}."
