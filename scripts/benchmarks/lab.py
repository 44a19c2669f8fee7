"""What every scenario is given: the options, a folder, Postgres, and the table that it reads."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from .postgres import Postgres

VALUE_SIZE = 100


@dataclass(frozen=True)
class Lab:
    folder: Path
    postgres: Postgres
    postgres_bin: Path
    redis_server: str
    snowshed: str
    predixy: str | None
    rounds: int
    is_quick: bool
    draws: bool
    soak_minutes: float

    def sized(self, usual: int) -> int:
        """A count of keys, rows or requests, which --quick cuts to a twentieth."""
        return max(1, usual // 20) if self.is_quick else usual

    @property
    def keys(self) -> int:
        return self.sized(100_000)

    def create_table(self, name: str, rows: int, value_size: int = VALUE_SIZE) -> None:
        """Ids run from 0, as redis-benchmark's random numbers do."""
        self.postgres.run(
            f"drop table if exists {name}",
            f"create table {name} as select id, repeat('x', {value_size}) as body,"
            f" 0 as version, 0::float8 as changed_at from generate_series(0::int8, {rows - 1}) id",
            f"alter table {name} add primary key (id)",
            f"vacuum (freeze, analyze) {name}",
            # Otherwise the table would be written out during a measurement.
            "checkpoint",
        )


def key(prefix: str, number: int) -> str:
    return f"{prefix}:{number:012}"


def random_key(prefix: str) -> str:
    return f"{prefix}:__rand_int__"


def made_up_key(prefix: str) -> str:
    """A valid key whose id has thirteen digits, and so no row."""
    return f"{prefix}:1__rand_int__"
