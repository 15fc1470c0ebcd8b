"""The same question from a sync and an async view: whole, streamed, or left to a worker."""

import logging

from django.contrib.auth.decorators import login_required
from django.contrib.auth.views import LoginView
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from django.views.decorators.http import require_POST
from django_shop.agent import agent, run_options
from django_shop.tasks import answer

from covo_fsm import CovoError, MessageEnd, MessageUpdate, SessionBusy

TEXT = "text/plain; charset=utf-8"


def apology(error):
    """An error's own text is not for customers."""
    if isinstance(error, SessionBusy):
        return HttpResponse("I am still on your last question.", TEXT, status=409)
    logging.getLogger(__name__).error("the assistant failed", exc_info=error)
    return HttpResponse("Sorry, that did not work.", TEXT, status=500)


def words_of(event):
    if isinstance(event, MessageEnd) and event.status != "completed":
        return " [interrupted]\n"  # the model may begin its reply again
    return event.delta if isinstance(event, MessageUpdate) and event.kind == "text" else ""


def ask(request):
    try:
        result = agent.run_sync(request.POST["text"], **run_options(request.user))
    except CovoError as error:
        return apology(error)
    return HttpResponse(result.output, TEXT)


async def ask_async(request):
    try:
        result = await agent.run(request.POST["text"], **run_options(await request.auser()))
    except CovoError as error:
        return apology(error)
    return HttpResponse(result.output, TEXT)


def stream(request):
    """For WSGI. Under ASGI, Django would send it all at the end."""

    def words():
        try:
            with agent.stream_sync(request.POST["text"], **run_options(request.user)) as run:
                yield from filter(None, map(words_of, run))
        except CovoError as error:
            yield apology(error).content

    return StreamingHttpResponse(words(), TEXT)


async def stream_async(request):
    """For ASGI. Under WSGI, Django would send it all at the end."""
    options = run_options(await request.auser())

    async def words():
        try:
            async with agent.stream(request.POST["text"], **options) as run:
                async for event in run:
                    if text := words_of(event):
                        yield text
        except CovoError as error:
            yield apology(error).content

    return StreamingHttpResponse(words(), TEXT)


def later(request):
    answer.delay(request.user.pk, request.POST["text"])
    return HttpResponse("A worker will see to that.", TEXT, status=202)


class Page(LoginView):
    template_name = "shop.html"

    def get_context_data(self, **context):
        user = self.request.user
        messages = agent.history_sync(run_options(user)["session_id"]) if user.pk else ()
        return super().get_context_data(user=user, messages=messages, **context)


urlpatterns = [path("", Page.as_view())] + [
    path(view.__name__, login_required(require_POST(view)))
    for view in (ask, ask_async, stream, stream_async, later)
]
