"""Django's cache, with the backend that the argument names."""

import sys

from django.conf import settings  # type: ignore[import-not-found]
from django.core.cache import cache  # type: ignore[import-not-found]

from serve import TTL, URL, find, serve

settings.configure(CACHES={"default": {"BACKEND": sys.argv[1], "LOCATION": URL}})

serve(
    {
        "get": lambda ids: cache.get_or_set(f"product:{ids[0]}", lambda: find(ids[0]), TTL),
        "get_many": lambda ids: cache.get_many([f"product:{n}" for n in ids]),
        "set_many": lambda ids: cache.set_many({f"product:{n}": find(n) for n in ids}, TTL),
    }
)
