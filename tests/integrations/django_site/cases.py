"""Tests for Django's own runner, as an application would write them."""

import asyncio
import threading
import time
from unittest import mock

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.contrib.auth.models import User
from django.db import close_old_connections, connection, transaction
from django.db.backends.signals import connection_created
from django.test import TestCase, TransactionTestCase
from django.utils import timezone, translation
from django.utils.functional import SimpleLazyObject
from django_shop import views

from covo_fsm import Agent, Deny, ProviderError, ToolContext, ToolError, tool
from covo_fsm.testing import ScriptedProvider, call


def calling(*functions, **options):
    """An agent that calls each function in turn, and answers with their results."""

    def respond(request):
        if request.messages[-1].role == "user":
            return [call(f"f{n}") for n in range(len(functions))]
        return " ".join(message.text for message in request.messages[2:])

    tools = [tool(f, name=f"f{n}", parallel=False) for n, f in enumerate(functions)]
    return Agent(ScriptedProvider(respond), tools=tools, **options)


def streamed(agent):
    with agent.stream_sync("go") as run:
        list(run)
        return run.result()


def count():
    return User.objects.count()


async def count_async():
    return await User.objects.acount()


def names():
    return sorted(User.objects.values_list("username", flat=True))


async def asgi_request(view, *arguments):
    """What Django's ASGI handler does around a sync view."""
    async with ThreadSensitiveContext():
        result = await sync_to_async(view)(*arguments)
        await sync_to_async(close_old_connections)()
        return result


SYNC_WAYS = {
    "run_sync": lambda agent: agent.run_sync("go"),
    "stream_sync": streamed,
    "async_to_sync": lambda agent: async_to_sync(agent.run)("go"),
}


class InTheTestsTransaction(TestCase):
    def setUp(self):
        self.ada = User.objects.create(username="ada")

    def test_tools_see_its_rows(self):
        for name, way in SYNC_WAYS.items():
            with self.subTest(name):
                assert way(calling(count, count_async)).output == "1 1"

    def test_the_examples_stream_marks_a_reply_that_begins_again(self):
        cut = ProviderError("cut", retryable=True, retry_after=0)
        agent = Agent(ScriptedProvider([["It is 8", cut], "It is 80."]))
        with mock.patch.object(views, "agent", agent):
            response = views.stream(mock.Mock(user=self.ada, POST={"text": "How much?"}))
            assert b"".join(response) == b"It is 8 [interrupted]\nIt is 80."

    async def test_so_they_do_in_an_async_test(self):
        assert (await calling(count, count_async).run("go")).output == "1 1"

    def test_so_they_do_below_sync_middleware(self):
        agent = calling(count, count_async, middleware=[lambda context, inward: inward(context)])
        for name, way in SYNC_WAYS.items():
            with self.subTest(name):
                assert way(agent).output == "1 1"

    def test_so_do_those_of_an_agent_that_a_tool_runs(self):
        inner = calling(count, count_async)
        for name, way in SYNC_WAYS.items():
            with self.subTest(name):
                outer = calling(lambda way=way: way(inner).output)
                assert outer.run_sync("go").output == "1 1"

    def test_prompts_and_guards_can_load_a_lazy_user(self):
        @sync_to_async
        def guard(context):
            raise Deny(f"{context.deps.username} of {count()}")

        model = ScriptedProvider([call("count"), "done"])
        prompt = sync_to_async(lambda context: context.deps.username)
        agent = Agent(model, system_prompt=prompt, tools=[tool(count, before=guard)])
        result = agent.run_sync("go", deps=SimpleLazyObject(User.objects.get))
        assert model.requests[0].system_prompt == "ada"
        assert "ada of 1" in result.messages[2].text

    def test_a_query_in_deps_is_read_by_either_kind_of_tool(self):
        def query(context: ToolContext):
            return context.deps.all()

        async def query_async(context: ToolContext):
            return context.deps.all()

        deps = User.objects.values_list("username", flat=True)
        assert calling(query, query_async).run_sync("go", deps=deps).output == '["ada"] ["ada"]'

    def test_a_hooks_method_can_be_under_sync_to_async(self):
        class Counting:
            @sync_to_async
            def before_any_run(self, context):
                context.deps.append(count())

        calling(count, hooks=[Counting()]).run_sync("go", deps=(seen := []))
        assert seen == [1]

    def test_a_manager_does_not_pass_for_its_rows(self):
        with self.assertLogs("covo_fsm"):
            assert "Order.None" not in calling(lambda: self.ada.orders).run_sync("go").output

    def test_a_tool_may_have_a_durable_block(self):
        assert calling(transaction.atomic(durable=True)(count)).run_sync("go").output == "1"

    def test_the_active_time_zone_and_language_hold(self):
        def active():
            return f"{timezone.get_current_timezone_name()},{translation.get_language()}"

        async def active_async():
            return active()

        agent = calling(active_async, count_async, active)
        for name, way in SYNC_WAYS.items():
            with self.subTest(name), timezone.override("Asia/Tokyo"), translation.override("de"):
                assert way(agent).output == "Asia/Tokyo,de 1 Asia/Tokyo,de"

    def test_the_examples_page(self):
        order = self.ada.orders.create(item="kettle")
        assert b"Log in" in self.client.get("/").content
        self.client.force_login(self.ada)
        self.client.post("/ask", {"text": f"Refund {order.pk}"})
        self.assertContains(self.client.get("/"), f"Refunded order {order.pk}.", count=1)


class WithRealTransactions(TransactionTestCase):
    def test_a_failed_query_undoes_only_its_own_tools_work(self):
        def clash():
            for name in "lost", "ada":
                User.objects.create(username=name)

        async def clash_async():
            await User.objects.acreate(username="ada")

        def bad_sql():
            connection.cursor().execute("select nothing from nowhere")

        def refuse():
            User.objects.create(username="kept")
            raise ToolError("no")

        with transaction.atomic(), self.assertLogs("covo_fsm"):
            User.objects.create(username="ada")
            calling(refuse, clash, clash_async, bad_sql).run_sync("go")
        assert names() == ["ada", "kept"]

    def test_a_sync_view_under_asgi_serves_the_async_orm(self):
        agent = calling(count, count_async)
        for name, way in SYNC_WAYS.items():
            with self.subTest(name):
                assert asyncio.run(asgi_request(way, agent)).output == "0 0"

    def test_a_view_keeps_its_own_event_loop(self):
        async def current_loop():
            return asyncio.get_running_loop()

        def view():
            calling(count_async).run_sync("go")
            return async_to_sync(current_loop)()

        async def request():
            return await asgi_request(view) is asyncio.get_running_loop()

        assert asyncio.run(request())

    def test_a_thread_that_runs_the_loop_is_given_no_tool(self):
        def view():
            return asyncio.run(calling(count).run("go")).output

        assert asyncio.run(asgi_request(view)) == "0"
        assert calling(view).run_sync("go").output == "0"

    def test_a_run_that_outlives_its_request_can_read_a_cursor(self):
        User.objects.bulk_create(User(username=name) for name in "abc")
        is_over = threading.Event()

        async def read():
            await asyncio.to_thread(is_over.wait)
            return len([user async for user in User.objects.aiterator(chunk_size=1)])

        run = calling(read, count).start_sync("go")
        is_over.set()
        assert run.result().output == "3 3"

    def test_a_run_that_an_async_view_starts_can_query_after_the_request(self):
        is_over = asyncio.Event()

        async def wait():
            await is_over.wait()
            return "over"

        async def main():
            run = await asgi_request(async_to_sync(calling(wait, count_async, count).start), "go")
            is_over.set()
            return await run.result()

        assert asyncio.run(main()).output == "over 0 0"

    def test_threads_of_our_own_close_their_connections(self):
        opened = []

        def note(connection, **_):
            if threading.current_thread() is not threading.main_thread():
                opened.append(connection)

        async def blocking():
            return calling(count_async).run_sync("go")

        connection_created.connect(note)
        assert calling(count, tools_on_calling_thread=False).run_sync("go").output == "0"
        assert asyncio.run(calling(count).run("go")).output == "0"
        assert asyncio.run(blocking()).output == "0"
        assert len(opened) == 3
        while any(each.connection for each in opened):  # the caller's timeout ends this
            time.sleep(0.01)
