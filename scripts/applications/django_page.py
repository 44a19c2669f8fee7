"""Times a page of 20 cached objects: django_page.py PAGES PORT... Prints each port's median."""

from __future__ import annotations

import sys
import time
from statistics import median

from django.conf import settings  # type: ignore[import-not-found]
from django.core.cache import caches  # type: ignore[import-not-found]
from django.template import Context, Engine  # type: ignore[import-not-found]

BACKEND = "django.core.cache.backends.redis.RedisCache"
pages, ports = int(sys.argv[1]), sys.argv[2:]
settings.configure(
    CACHES={port: {"BACKEND": BACKEND, "LOCATION": f"redis://127.0.0.1:{port}"} for port in ports}
)
template = Engine().from_string("{% for it in products %}<li>{{ it.name }}</li>{% endfor %}")


def render(port: str) -> float:
    began = time.perf_counter()
    products = [caches[port].get_or_set(f"product:{n}", {"name": f"p{n}"}) for n in range(20)]
    template.render(Context({"products": products}))
    return time.perf_counter() - began


rounds = [[render(port) for port in ports] for _ in range(pages)]
print(*(f"{median(times) * 1000:.2f}" for times in zip(*rounds)))
