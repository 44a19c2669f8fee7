"""Flask-Caching, which follows a miss with EXISTS to tell it from a stored None."""

from flask import Flask  # type: ignore[import-not-found]
from flask_caching import Cache  # type: ignore[import-not-found]

from serve import TTL, URL, find, serve

application = Flask(__name__)
# Otherwise it hides its failures in a log.
application.debug = True
cache = Cache(application, config={"CACHE_TYPE": "RedisCache", "CACHE_REDIS_URL": URL})
cached_find = cache.cached(TTL, make_cache_key=lambda n: f"product:{n}", cache_none=True)(find)


def get(ids: list[int]) -> object:
    with application.test_request_context():
        return cached_find(ids[0])


serve(
    {
        "get": get,
        "get_many": lambda ids: cache.get_many(*(f"product:{n}" for n in ids)),
        "set_many": lambda ids: cache.set_many({f"product:{n}": find(n) for n in ids}, TTL),
    }
)
