"""The Oscar shop with django-cachalot, which caches every query under a hash."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from .oscar import Oscar
from .tap import Call


class Cachalot(Oscar):
    packages = (*Oscar.packages, "django-cachalot==2.9.*")

    def version_keys(self, calls: Sequence[Call]) -> Mapping[str, Sequence[str]]:
        # One MGET reads the key of each of a query's tables, and then the query's own.
        return {call.words[-1]: call.words[1:-1] for call in calls if call.name == "MGET"}


APPLICATION = Cachalot
