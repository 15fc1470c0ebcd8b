"""The Django example under Gunicorn and Uvicorn."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from tests.live.processes import listening
from tests.live.shop import running_shop, wait_until
from tests.providers.servers import closed_port

pytestmark = pytest.mark.live

SERVERS = {
    "wsgi": "gunicorn django.core.wsgi:get_wsgi_application() --threads 4 --bind 127.0.0.1:{}",
    "asgi": "uvicorn django.core.asgi:get_asgi_application --factory --host 127.0.0.1 --port {}",
}
VIEWS = ["ask", "ask_async", "stream", "stream_async", "through_asgiref", "locked"]
WITH_MORE_THREADS = ["blocking", "detached", "own_threads"]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with running_shop(tmp_path_factory.mktemp("shop")) as shop:
        yield shop


class Customer(httpx.Client):
    def log_in(self, number):
        self.number = number
        self.get("/")
        assert self.send_form("/", username=f"customer{number}", password="word").is_redirect

    def form(self, **fields):
        return fields | {"csrfmiddlewaretoken": self.cookies["csrftoken"]}

    def send_form(self, view, **fields):
        return self.post(view, data=self.form(**fields))

    def ask(self, view, text):
        return self.send_form(view, text=text).raise_for_status().text


@contextmanager
def customers_of(shop, kind, variant=""):
    with closed_port() as port:
        command = [sys.executable, "-m", *SERVERS[kind].format(port).split()]
    with listening(port, *command, **shop.options(variant)) as server, ExitStack() as stack:
        stack.callback(server.wait, 20)
        stack.callback(server.terminate)  # a kill would leave Gunicorn's worker
        customers = []
        for number in range(1, 5):
            customer = Customer(base_url=f"http://127.0.0.1:{port}", timeout=20, trust_env=False)
            stack.enter_context(customer).log_in(number)
            customers.append(customer)
        yield customers


def shop_at_once(shop, customers, views):
    def visit(customer):
        for view in views:
            order, others = shop.order(customer.number), shop.order(customer.number % 4 + 1)
            assert customer.ask(view, f"Refund {order}") == f"Refunded order {order}.", view
            assert "no such order" in customer.ask(view, f"Refund {others}"), view
            assert f'"id":{order},"item":"kettle","refunded":true' in customer.ask(view, "Orders?")
            assert shop.is_refunded(order) and not shop.is_refunded(others), view

    with ThreadPoolExecutor(len(customers)) as threads:
        list(threads.map(visit, customers))


@pytest.mark.parametrize(
    ("kind", "variant", "streaming_view"),
    [
        ("wsgi", "atomic", "stream"),
        ("asgi", "", "stream_async"),
        ("asgi", "atomic sync-middleware", "stream_async"),
    ],
)
def test_every_view_works_and_leaves_no_connection(shop, kind, variant, streaming_view):
    with customers_of(shop, kind, variant) as customers:
        shop_at_once(shop, customers[:2], VIEWS + WITH_MORE_THREADS)
        ada = customers[0]

        # The model fails after the refund, and the session and the order still agree.
        order, _ = shop.order(), shop.trap("refusal")
        assert ada.send_form("ask", text=f"Refund {order}").status_code == 500
        assert shop.is_refunded(order)

        # Words arrive while the model is still writing, and the customer hangs up.
        shop.trap("words")
        with ada.stream("POST", streaming_view, data=ada.form(text="Orders?")) as response:
            words = response.iter_text()
            assert next(words).startswith("first")
            assert ada.send_form("ask", text="Orders?").status_code == 409
            assert shop.connections() > 0
        wait_until(lambda: ada.send_form("ask", text="Orders?").status_code == 200)

        wait_until(lambda: shop.connections() == 0, seconds=5)


@pytest.mark.parametrize("kind", SERVERS)
def test_more_customers_than_a_pool_has_connections(shop, kind):
    with customers_of(shop, kind, "pool") as customers:
        shop_at_once(shop, customers, VIEWS)
        assert shop.connections() == 2


def test_an_applications_own_tests_pass_on_postgresql(shop):
    shop.run("django", "test", "tests.integrations.django_site.cases")
