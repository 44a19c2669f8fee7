"""The shop's settings. It uses django-cachalot if that is installed."""

from importlib.util import find_spec

import oscar  # type: ignore[import-not-found]
from oscar.defaults import *  # type: ignore[import-not-found]  # noqa: F403

from ..django_settings import *  # noqa: F403
from ..django_settings import DJANGO_MIDDLEWARE, MEDIA_ROOT, REDIS_URL, templates

INSTALLED_APPS = [*oscar.INSTALLED_APPS, "sorl.thumbnail"]
if find_spec("cachalot"):
    INSTALLED_APPS.append("cachalot")
MIDDLEWARE = [
    *DJANGO_MIDDLEWARE,
    "django.contrib.flatpages.middleware.FlatpageFallbackMiddleware",
    "oscar.apps.basket.middleware.BasketMiddleware",
]
TEMPLATES = templates(
    "oscar.apps.search.context_processors.search_form",
    "oscar.apps.communication.notifications.context_processors.notifications",
    "oscar.apps.checkout.context_processors.checkout",
    "oscar.core.context_processors.metadata",
)
ROOT_URLCONF = "trials.oscar_site.urls"
CACHES = {
    "default": {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": REDIS_URL}
}
SITE_ID = 1
LANGUAGE_CODE = "en-gb"
AUTHENTICATION_BACKENDS = [
    "oscar.apps.customer.auth_backends.EmailBackend",
    "django.contrib.auth.backends.ModelBackend",
]
HAYSTACK_CONNECTIONS = {
    "default": {
        "ENGINE": "haystack.backends.whoosh_backend.WhooshEngine",
        "PATH": str(MEDIA_ROOT / "index"),
    }
}
