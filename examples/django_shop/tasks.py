"""Answering in the background: celery --app django_shop.tasks worker"""

from celery import Celery
from django.contrib.auth import get_user_model
from django_shop.agent import agent, run_options

from covo_fsm import ProviderError, SessionBusy, StoreError

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")


@app.task(
    bind=True,
    acks_late=True,
    reject_on_worker_lost=True,
    autoretry_for=(SessionBusy, StoreError),
    retry_backoff=True,
    retry_jitter=False,  # so that the waits are sure to outlast a dead worker's lease
    max_retries=10,
)
def answer(self, customer_id, text):
    """The task's id is the same in each retry and redelivery, so the prompt is taken once."""
    customer = get_user_model().objects.get(pk=customer_id)
    try:
        return agent.run_sync(text, prompt_id=self.request.id, **run_options(customer)).output
    except ProviderError as error:
        if error.retryable:
            raise self.retry(exc=error, countdown=error.retry_after) from error
        raise
