"""dogpile.cache, which looks again once it holds its own lock."""

from dogpile.cache import make_region  # type: ignore[import-not-found]

from serve import TTL, URL, find, serve

region = make_region().configure(
    "dogpile.cache.redis", arguments={"url": URL, "redis_expiration_time": TTL}
)

serve(
    {
        "get": lambda ids: region.get_or_create(f"product:{ids[0]}", lambda: find(ids[0])),
        "get_many": lambda ids: region.get_multi([f"product:{n}" for n in ids]),
        "set_many": lambda ids: region.set_multi({f"product:{n}": find(n) for n in ids}),
    }
)
