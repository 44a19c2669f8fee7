"""The Wagtail site's settings."""

import sys

from ..django_settings import *  # noqa: F403
from ..django_settings import DJANGO_APPS, DJANGO_MIDDLEWARE, FOLDER, REDIS_URL, templates

PARTS = "contrib.redirects sites users snippets documents images search admin"
INSTALLED_APPS = [
    "trials.wagtail_site",
    *(f"wagtail.{part}" for part in PARTS.split()),
    "wagtail",
    "modelcluster",
    "taggit",
    "django.contrib.postgres",
    *DJANGO_APPS,
]
MIDDLEWARE = [*DJANGO_MIDDLEWARE, "wagtail.contrib.redirects.middleware.RedirectMiddleware"]
TEMPLATES = templates()
ROOT_URLCONF = "trials.wagtail_site.urls"
CACHES = {"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": REDIS_URL}}

# The site's migrations are made when it is installed.
sys.path.append(str(FOLDER))
MIGRATION_MODULES = {"wagtail_site": "site_migrations"}

WAGTAIL_SITE_NAME = "Bakery"
WAGTAILADMIN_BASE_URL = "http://127.0.0.1"
WAGTAILADMIN_COMMENTS_ENABLED = False
WAGTAIL_ENABLE_UPDATE_CHECK = False
