"""A cached answer always equals SQLite's. `ASYNCCACHE_SQL_SEEDS=500` tries more seeds."""

import os

import pytest
from sqlalchemy import create_engine, event

from tests.sql.world import create, explore

SEEDS = range(int(os.environ.get("ASYNCCACHE_SQL_SEEDS", 4)))


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning")
@pytest.mark.parametrize("seed", SEEDS)
async def test_random_queries_and_writes(make_cache, tmp_path, seed, caplog):
    engine = create_engine(f"sqlite:///{tmp_path}/db")

    @event.listens_for(engine, "connect")
    def connect(connection, record):
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF")

    with engine.connect() as connection:
        create(connection)
    try:
        assert await explore(engine, make_cache("memory://"), seed) > 0.5
    finally:
        engine.dispose()
    assert not caplog.records
