"""The example's settings, with what a test changes."""

import os

from django_shop.settings import *  # noqa: F403
from django_shop.settings import CELERY_BROKER_TRANSPORT_OPTIONS, DATABASES, MIDDLEWARE, POSTGRES

VARIANT = os.environ.get("SHOP_VARIANT", "").split()
ROOT_URLCONF = "tests.integrations.django_site.views"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
MIGRATION_MODULES = dict.fromkeys(["auth", "contenttypes", "sessions"])

database = DATABASES["default"]
database["ATOMIC_REQUESTS"] = "atomic" in VARIANT
if POSTGRES:
    database["OPTIONS"] = {"application_name": "orm"}
else:
    database["TEST"] = {"NAME": "test.db"}  # one in memory is never closed
if "pool" in VARIANT:
    database["OPTIONS"]["pool"] = {"min_size": 2, "max_size": 2, "timeout": 10}
if "sync-middleware" in VARIANT:
    MIDDLEWARE.append("tests.integrations.django_site.views.sync_middleware")

CELERY_IMPORTS = ["tests.integrations.django_site.trouble"]
CELERY_WORKER_LOST_WAIT = 0.1
CELERY_BROKER_TRANSPORT_OPTIONS["polling_interval"] = 0.05
