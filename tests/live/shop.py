"""examples/django_shop on a real PostgreSQL server, and its customers."""

import subprocess
import sys
import time
from contextlib import contextmanager

from tests.integrations.django_site import environment
from tests.live.postgres import PASSWORD, running_postgres

SET_UP = """
from django.contrib.auth.models import User
from django.core.management import call_command
call_command("migrate", run_syncdb=True)
for n in range(1, 5):
    User.objects.create_user(f"customer{n}", password="word")
"""


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


class Shop:
    def __init__(self, postgres, folder):
        self.postgres, self.folder, self.sql = postgres, folder, postgres.sql

    def options(self, variant=""):
        """For starting a process of the shop."""
        address = {"PGHOST": "127.0.0.1", "PGPORT": str(self.postgres.port)}
        login = {"PGUSER": "covo", "PGPASSWORD": PASSWORD, "PGDATABASE": "postgres"}
        return {"cwd": self.folder, "env": environment(SHOP_VARIANT=variant, **address, **login)}

    def run(self, *arguments):
        subprocess.run([sys.executable, "-m", *arguments], check=True, timeout=60, **self.options())

    def order(self, customer=1):
        query = "insert into django_shop_order (customer_id, item, refunded)"
        return self.sql(f"{query} values (%s, 'kettle', false) returning id", customer)[0][0]

    def is_refunded(self, order):
        return self.sql("select refunded from django_shop_order where id = %s", order)[0][0]

    def connections(self):
        """The ORM's, and not the store's."""
        return self.sql("select count(*) from pg_stat_activity where application_name = 'orm'")[0][
            0
        ]

    def trap(self, place):
        """Set a trap of trouble.py. Returns a function that waits for the process that takes it."""
        reached = self.folder / f"{place}.reached"
        reached.unlink(missing_ok=True)
        (self.folder / f"{place}.trap").touch()
        return lambda: wait_until(reached.exists) and int(reached.read_text())


@contextmanager
def running_shop(folder):
    with running_postgres() as postgres:
        postgres.sql("alter role covo set default_transaction_isolation = 'read committed'")
        shop = Shop(postgres, folder)
        shop.run("django", "shell", "--command", SET_UP)
        yield shop
