"""Models, and one way to drive `Session` and `AsyncSession` alike."""

from decimal import Decimal

from sqlalchemy import Column, ForeignKey, Numeric, Table, create_engine, event, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship


class Base(DeclarativeBase):
    pass


product_labels = Table(
    "product_labels",
    Base.metadata,
    Column("product_id", ForeignKey("products.id"), primary_key=True),
    Column("label_id", ForeignKey("labels.id"), primary_key=True),
)


class Label(Base):
    __tablename__ = "labels"
    id: Mapped[int] = mapped_column(primary_key=True)


class Category(Base):
    __tablename__ = "categories"
    id: Mapped[int] = mapped_column(primary_key=True)
    products: Mapped[list["Product"]] = relationship(back_populates="category")


class Product(Base):
    __tablename__ = "products"
    id: Mapped[int] = mapped_column(primary_key=True)
    kind: Mapped[str]
    slug: Mapped[str] = mapped_column("url_name", server_default="new")
    price: Mapped[int] = mapped_column(default=10)
    weight: Mapped[Decimal] = mapped_column(Numeric(5, 2), default=1)
    category_id: Mapped[int | None] = mapped_column(ForeignKey("categories.id"))
    category: Mapped[Category | None] = relationship(back_populates="products")
    labels: Mapped[list[Label]] = relationship(secondary=product_labels)
    reviews: Mapped[list["Review"]] = relationship(
        cascade="all, delete-orphan", passive_deletes=True
    )
    __mapper_args__ = {"polymorphic_on": "kind", "polymorphic_identity": "thing"}  # noqa: RUF012


class Book(Product):
    __tablename__ = "books"
    id: Mapped[int] = mapped_column(ForeignKey("products.id"), primary_key=True)
    isbn: Mapped[str]
    __mapper_args__ = {"polymorphic_identity": "book"}  # noqa: RUF012


class Review(Base):
    __tablename__ = "reviews"
    product_id: Mapped[int] = mapped_column(
        ForeignKey("products.id", ondelete="CASCADE"), primary_key=True
    )
    author: Mapped[str] = mapped_column(primary_key=True)
    stars: Mapped[int]


def with_real_transactions(engine):
    """Python's sqlite3 begins no transaction for a SAVEPOINT, so that RELEASE would commit."""

    @event.listens_for(engine, "connect")
    def connect(connection, record):
        connection.isolation_level = None
        cursor = connection.cursor()
        cursor.execute("PRAGMA foreign_keys = ON")
        cursor.execute("PRAGMA synchronous = OFF")
        cursor.close()

    @event.listens_for(engine, "begin")
    def begin(connection):
        connection.exec_driver_sql("BEGIN")

    return engine


def fill(connection):
    Base.metadata.create_all(connection)
    with Session(connection) as session:
        session.add_all([Category(id=1), Category(id=2), Category(id=3), Label(id=1)])
        session.add_all([Product(id=1, slug="pen", category_id=1), Product(id=2, slug="ink")])
        session.flush()


class Driver:
    """`await driver(function)` calls `function(session)`, under an `AsyncSession` or directly."""

    def __init__(self, session):
        self.outer = session
        self.session = getattr(session, "sync_session", session)

    async def __call__(self, function):
        if self.outer is self.session:
            return function(self.session)
        return await self.outer.run_sync(function)

    async def commit(self, *changes):
        for change in (*changes, Session.commit):
            await self(change)


class Probe:
    """Cached queries, each in a session of its own, and which of them a change makes load again."""

    def __init__(self, cache, engine, **queries):
        self._cache, self._engine, self._queries = cache, engine, queries

    async def reloaded(self):
        """Also checks each answer against the database."""
        loaded = set()
        for name, query in self._queries.items():

            async def load(name=name, query=query):
                loaded.add(name)
                return self._run(query)

            assert await self._cache.get_or_load(name, load, ttl=60) == self._run(query), name
        return loaded

    def _run(self, query):
        with Session(self._engine) as session:
            if callable(query):
                return query(session)
            return str(session.execute(text(query) if isinstance(query, str) else query).all())


def filled_engine(tmp_path):
    """The body of a fixture."""
    engine = with_real_transactions(create_engine(f"sqlite:///{tmp_path}/db"))
    with engine.begin() as connection:
        fill(connection)
    yield engine
    engine.dispose()
