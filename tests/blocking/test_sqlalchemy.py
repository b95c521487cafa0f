"""`track` and the guards, with loaders that block."""

import pytest
from sqlalchemy import select, update
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from asynccache.sqlalchemy import track
from tests.helpers import total
from tests.integrations.orm import Base, Product, filled_engine


@pytest.fixture
def engine(tmp_path):
    yield from filled_engine(tmp_path)


@pytest.fixture
def price(cache):
    @cache.cached(60, ignore=["session"])
    def price(session: Session, id: int) -> int:
        return session.scalar(select(Product.price).filter_by(id=id))

    end = track(Base, cache)
    yield price
    end()


def test_a_commit_invalidates_what_read_its_rows_at_any_depth(cache, engine, price):
    @cache.cached(60)
    def both() -> list[int]:
        with Session(engine) as session:
            return [price(session, 1), price(session, 2)]

    assert [both(), both(), total(cache, "loads")] == [[10, 10], [10, 10], 3]
    with Session(engine) as session, session.begin():
        session.get(Product, 1).price = 11
    assert [both(), both(), total(cache, "loads")] == [[11, 10], [11, 10], 5]


def test_an_uncommitted_row_is_not_stored(engine, price):
    with Session(engine) as session:
        session.execute(update(Product).values(price=99))
        assert price(session, 1) == 99
        session.rollback()
        assert price(session, 1) == 10


def test_a_row_from_an_old_snapshot_is_not_stored(engine, price):
    with engine.connect() as connection:
        connection.connection.execute("PRAGMA journal_mode = WAL")
    with Session(engine) as old, Session(engine) as writer:
        old.scalar(select(Product.id))
        writer.execute(update(Product).values(price=11))
        writer.commit()
        assert [price(old, 1), price(writer, 1)] == [10, 11]


def test_a_loader_has_its_threads_scoped_session(cache, engine):
    sessions = scoped_session(sessionmaker(engine))
    mine = sessions()

    @cache.cached(60)
    def is_mine() -> bool:
        return sessions.get(Product, 1) is not None and sessions() is mine

    assert is_mine() and mine.in_transaction()
    sessions.remove()
