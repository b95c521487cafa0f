"""A cached answer always equals the database's. `ASYNCCACHE_SQL_SEEDS=100` tries more seeds."""

import os

import pytest
from sqlalchemy import create_engine, make_url
from sqlalchemy.ext.asyncio import create_async_engine

from tests.sql.world import create, explore

SEEDS = range(int(os.environ.get("ASYNCCACHE_SQL_SEEDS", 2)))
DRIVERS = {
    "mysql": ["mysql+pymysql", "mysql+aiomysql"],
    "postgres": ["postgresql+psycopg2", "postgresql+asyncpg"],
}


def url_of(db, *, is_async=False):
    return make_url(db.server.url(db.name)).set(drivername=DRIVERS[db.kind][is_async])


@pytest.mark.filterwarnings("ignore::sqlalchemy.exc.SAWarning", "ignore::Warning:aiomysql")
@pytest.mark.parametrize("seed", SEEDS)
async def test_random_queries_and_writes(db, cache, seed, caplog):
    engine = create_engine(url_of(db))
    async_engine = create_async_engine(url_of(db, is_async=True))
    try:
        with engine.connect() as connection:
            create(connection)
        assert await explore(async_engine if seed % 2 else engine, cache, seed, steps=50) > 0.4
    finally:
        engine.dispose()
        await async_engine.dispose()
        if db.kind == "mysql":  # Its triggers would count for other tests' tables of these names.
            db(f"DROP DATABASE {db.name}")
    assert not [record for record in caplog.records if record.name != "asyncio"]
