"""examples/django_shop under test. Django's settings are global, so it runs in other processes."""

import os

from tests.support import ROOT


def environment(**variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PG", "SHOP_", "CELERY"))}
    return inherited | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "examples")]),
        "DJANGO_SETTINGS_MODULE": "tests.integrations.django_site.settings",
        **variables,
    }
