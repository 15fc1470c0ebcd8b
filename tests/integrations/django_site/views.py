"""The example's views, and other ways to call an agent."""

import inspect

from asgiref.sync import async_to_sync
from django.db import transaction
from django.http import HttpResponse
from django.urls import path
from django_shop import views
from django_shop.agent import agent, run_options

from tests.integrations.django_site import trouble  # noqa: F401


def sync_middleware(get_response):
    return lambda request: get_response(request)


def through_asgiref(request):
    result = async_to_sync(agent.run)(request.POST["text"], **run_options(request.user))
    return HttpResponse(result.output)


async def blocking(request):
    options = run_options(await request.auser())
    return HttpResponse(agent.run_sync(request.POST["text"], **options).output)


def detached(request):
    run = agent.start_sync(request.POST["text"], **run_options(request.user))
    return HttpResponse(run.result().output)


def own_threads(request):
    other = agent.evolve(tools_on_calling_thread=False)
    return HttpResponse(other.run_sync(request.POST["text"], **run_options(request.user)).output)


def locked(request):
    """A tool on another connection would wait for this lock for ever."""
    with transaction.atomic():
        list(request.user.orders.select_for_update())
        return views.ask(request)


others = through_asgiref, blocking, detached, own_threads, locked
urlpatterns = views.urlpatterns + [path(view.__name__, view) for view in others]
for pattern in urlpatterns:
    if inspect.iscoroutinefunction(pattern.callback):
        transaction.non_atomic_requests(pattern.callback)
