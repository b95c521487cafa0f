import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from tests.integrations.orm import Driver, filled_engine, with_real_transactions
from tests.integrations.web import Site


@pytest.fixture(params=["memory", "redis"])
def url(request):
    if request.param == "memory":
        return "memory://"
    return request.getfixturevalue("redis_server").url


@pytest.fixture
def site():
    return Site()


@pytest.fixture
def sync_engine(tmp_path):
    yield from filled_engine(tmp_path)


@pytest.fixture
async def async_engine(sync_engine):
    engine = create_async_engine(sync_engine.url.set(drivername="sqlite+aiosqlite"))
    with_real_transactions(engine.sync_engine)
    yield engine
    await engine.dispose()


@pytest.fixture(params=["Session", "AsyncSession"])
async def db(request, sync_engine, async_engine):
    driver = Driver(
        Session(sync_engine) if request.param == "Session" else AsyncSession(async_engine)
    )
    yield driver
    await driver(Session.close)
