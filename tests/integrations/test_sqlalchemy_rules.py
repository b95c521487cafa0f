"""Watched models invalidate by themselves."""

from decimal import Decimal

import pytest
from sqlalchemy import JSON, ForeignKey, delete, event, insert, select, text, update
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship

from asynccache import Cache
from asynccache.sqlalchemy import table_tag, watch
from tests.integrations.orm import Base, Book, Category, Label, Product, Review, product_labels

KEYS = ["product:1", "product:2", "product:3", "slug:pen", "slug:ink", "slug:new", "slug:a%3Ab"]
KEYS += ["book:x", "book:y", "review:1:ann", "weight:2.50"]
TAGS = ["category:1", "category:2", "category:3", "all", "table:products", "table:reviews"]
TAGS += ["stars:4", "stars:5"]
PEN = {"product:1", "slug:pen", "category:1", "all"}
BULK = {"table:products", "all"}


@pytest.fixture
def url():
    return "memory://"


@pytest.fixture
async def gone(cache):
    """Watches the models, and says what has been invalidated since it was last asked."""
    keys = ["product:{id}", "slug:{slug}", "weight:{weight}"]
    watches = [
        watch(Product, cache, keys=keys, tags=["category:{category_id}", "all"]),
        watch(Book, cache, keys=["book:{isbn}"]),
        watch(Review, cache, keys=["review:{product_id}:{author}"], tags=["stars:{stars}"]),
    ]

    async def look():
        missing = {*KEYS, *TAGS} - (await cache.get_many(KEYS + TAGS)).keys()
        await cache.set_many(dict.fromkeys(KEYS, 1), ttl=60)
        for tag in TAGS:
            await cache.set(tag, 1, ttl=60, tags=[tag])
        return missing

    await look()
    yield look
    for stop in watches:
        stop()


def change(model=Product, id=1, **values):
    def apply(session):
        row = session.get(model, id)
        for name, value in values.items():
            setattr(row, name, value)

    return apply


async def test_an_insert_clears_a_cached_none(db, cache, gone):
    @cache.cached(60, key="slug:{slug}")
    async def find(slug: str) -> int | None:
        return await db(lambda s: s.scalar(select(Product.id).filter_by(slug=slug)))

    assert await find("x:%y") is None
    await db.commit(lambda s: s.add(Product(slug="x:%y")))
    assert await find("x:%y") == 3


async def test_an_insert_uses_the_values_as_the_database_has_them(db, gone):
    await db.commit(lambda s: s.add(Product(weight=Decimal("2.5"))))
    assert await gone() == {"product:3", "slug:new", "weight:2.50", "all"}


async def test_an_update_covers_old_and_new_values(db, gone):
    await db.commit(change(slug="a:b", category_id=2), Session.flush, change(category_id=3))
    assert await gone() == PEN | {"slug:a%3Ab", "category:2", "category:3"}


async def test_an_expired_attribute_still_has_its_old_value(db, gone):
    pen = await db(lambda s: s.get(Product, 1))
    await db.commit()
    pen.slug, pen.category_id = "new", Product.category_id + 1
    await db.commit()
    assert await gone() == PEN | {"slug:new", "category:2"}


async def test_a_value_that_another_session_changed_meanwhile_counts(db, sync_engine, gone):
    db.session.expire_on_commit = False
    pen = await db(lambda s: s.get(Product, 1))
    await db.commit()
    with sync_engine.begin() as connection:
        connection.execute(update(Product).filter_by(id=1).values(category_id=2))
    await gone()
    pen.price = 11
    await db.commit()
    assert await gone() == PEN - {"category:1"} | {"category:2"}


async def test_a_changed_primary_key(db, gone):
    await db.commit(lambda s: setattr(s.get(Product, 2), "id", 3))
    assert await gone() == {"product:2", "product:3", "slug:ink", "all"}


async def test_a_delete_reaches_what_the_database_cascades_to(db, gone):
    await db.commit(lambda s: s.delete(s.get(Product, 1)))
    assert await gone() == PEN | {"table:reviews"}


async def test_a_row_replaced_under_the_same_primary_key(db, gone):
    def replace(session):
        session.delete(session.get(Product, 1))
        session.add(Product(id=1, slug="new", category_id=2))

    await db.commit(replace)
    assert await gone() == PEN | {"slug:new", "category:2"}


async def test_foreign_keys_that_the_flush_sets(db, gone):
    await db.commit(lambda s: setattr(s.get(Product, 1), "category", s.get(Category, 2)))
    assert await gone() == PEN | {"category:2"}
    await db.commit(lambda s: s.delete(s.get(Category, 2)))
    assert await gone() == PEN - {"category:1"} | {"category:2"}


async def test_a_changed_collection_counts_as_a_change(db, gone):
    def label(session):
        pen = session.get(Product, 1)
        pen.labels.append(session.get(Label, 1))

    await db.commit(label)
    assert await gone() == PEN


async def test_an_orphan_that_the_flush_deletes(db, gone):
    await db.commit(lambda s: s.add(Review(product_id=1, author="ann", stars=4)))
    await gone()
    await db.commit(change(reviews=[]))
    assert await gone() == PEN | {"review:1:ann", "stars:4"}


async def test_subclasses_and_composite_keys(db, gone):
    review = Review(product_id=1, author="ann", stars=4)
    await db.commit(lambda s: s.add_all([Book(id=3, isbn="x"), review]))
    assert await gone() == {"product:3", "slug:new", "book:x", "all", "review:1:ann", "stars:4"}
    await db.commit(change(Book, 3, isbn="y"), change(Review, (1, "ann"), stars=5))
    assert await gone() >= {"product:3", "book:x", "book:y", "stars:4", "stars:5"}


async def test_what_changes_nothing_invalidates_nothing(db, gone):
    def undone(session):
        with session.begin_nested() as savepoint:
            change(price=11)(session)
            session.execute(delete(Review))
            savepoint.rollback()

    await db.commit(change(slug="pen"), lambda s: s.add(Label(id=2)), undone)
    await db.commit(change(price=12), Session.flush, Session.rollback)
    await db.commit(lambda s: s.execute(insert(Label).from_select(["id"], select(Product.id + 9))))
    await db.commit(lambda s: s.execute(text("WITH p AS (SELECT * FROM products) SELECT * FROM p")))
    assert await gone() == set()


BULK_WRITES = {
    "update": lambda s: s.execute(update(Product).values(price=1)),
    "by primary key": lambda s: s.execute(update(Product), [{"id": 1, "price": 1}]),
    "insert": lambda s: s.execute(insert(Product), [{"id": 3}]),
    "table": lambda s: s.execute(Product.__table__.update().values(price=1)),
    "subclass": lambda s: s.execute(update(Book).values(isbn="z")),
    "query": lambda s: s.query(Product).update({"price": 1}),
    "mappings": lambda s: s.bulk_update_mappings(Product, [{"id": 1, "price": 1}]),
    "text": lambda s: s.execute(text('/* x */ -- y\n Update main."PRODUCTS" SET price = 1')),
    "cte": lambda s: s.execute(text("WITH n AS (SELECT 1) UPDATE products SET price = 1")),
    "driver": lambda s: s.connection().exec_driver_sql("UPDATE products SET price = 1"),
}


@pytest.mark.parametrize("how", BULK_WRITES)
async def test_a_bulk_statement_invalidates_the_table(db, gone, how):
    await db(BULK_WRITES[how])
    assert await gone() == set()
    await db.commit()
    assert await gone() == BULK
    assert table_tag(Product) == table_tag(Book) == "table:products"


async def test_a_bulk_statement_reaches_a_function_that_lacks_the_tag(db, cache, gone):
    @cache.cached(60, key="product:{number}")
    async def price(number: int) -> int:
        return await db(lambda s: s.scalar(select(Product.price).filter_by(id=number)))

    assert await price(1) == 10
    await db.commit(BULK_WRITES["update"])
    assert await price(1) == 1


async def test_a_row_that_cannot_be_read_back_invalidates_the_table(db, gone):
    hide = "CREATE TRIGGER t AFTER INSERT ON reviews BEGIN UPDATE reviews SET author = ''; END"
    await db.commit(lambda s: s.execute(text(hide)))
    await gone()
    await db.commit(lambda s: s.add(Review(product_id=1, author="ann", stars=4)))
    assert await gone() == {"table:reviews"}


async def test_sessions_that_share_a_connection(sync_engine, gone):
    with sync_engine.connect() as connection, Session(connection) as first:
        first.get(Product, 1)
        with Session(connection) as second:
            second.get(Product, 1)
        first.execute(update(Product).values(price=1))
        first.commit()
    assert await gone() == BULK


async def test_a_statement_from_a_listener_inside_a_flush_is_bulk(db, gone):
    def reprice(mapper, connection, target):
        connection.execute(update(Product).filter_by(id=2).values(price=1))

    event.listen(Product, "after_update", reprice)
    try:
        await db.commit(change(price=11))
    finally:
        event.remove(Product, "after_update", reprice)
    assert await gone() == PEN | BULK


@pytest.mark.parametrize(("key", "queries"), [("p:{id}", 0), ("p:{id}:{price}", 4)])
async def test_rows_are_read_in_batches_and_only_if_needed(db, cache, key, queries):
    await db.commit(lambda s: s.execute(insert(Product), [{"id": n} for n in range(3, 701)]))
    products = await db(lambda s: s.scalars(select(Product)).all())
    statements = []
    event.listen(db.session.bind, "before_cursor_execute", lambda *a: statements.append(a[2]))
    stop = watch(Product, cache, keys=[key])
    keys = [key.format(id=n, price=price) for n in range(1, 701) for price in (10, 11)]
    await cache.set_many(dict.fromkeys(keys, 1), ttl=60)
    for product in products:
        product.price = 11
    await db.commit()
    stop()
    assert await cache.get_many(keys) == {}
    assert sum(sql.startswith("SELECT") for sql in statements) == queries


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        (Product, {"keys": ["p:{url_name}"]}, "'url_name', which is not a column of Product"),
        (Product, {"tags": ["c:{category.id}"]}, "'category', which is not a column"),
        (Product, {"keys": "p:{id}"}, "bare string"),
        (Base, {}, "mapped class"),
        (Product(), {}, "mapped class"),
    ],
)
def test_a_bad_rule_is_refused_at_once(model, options, error):
    with pytest.raises((TypeError, ValueError), match=error):
        watch(model, Cache(), **options)


class Tree(DeclarativeBase):
    pass


class Node(Tree):
    __tablename__ = "nodes"
    id: Mapped[int] = mapped_column(primary_key=True)
    parent_id: Mapped[int | None] = mapped_column(ForeignKey("nodes.id"))
    children: Mapped[list["Node"]] = relationship(post_update=True)


async def test_a_row_that_only_a_post_update_changes_has_its_old_values(db, cache):
    @cache.cached(60, tags=["children:{id}"])
    async def children_of(id: int) -> list[int]:
        return await db(lambda s: list(s.scalars(select(Node.id).filter_by(parent_id=id))))

    await db.commit(
        lambda s: Tree.metadata.create_all(s.connection()),
        lambda s: s.add(Node(id=1, children=[Node(id=2)])),
    )
    stop = watch(Node, cache, tags=["children:{parent_id}"])
    try:
        assert (await children_of(1), await children_of(3)) == ([2], [])
        await db.commit(lambda s: s.add(Node(id=3, children=[s.get(Node, 2)])))
        assert (await children_of(1), await children_of(3)) == ([], [2])
    finally:
        stop()


async def test_a_row_that_only_a_listener_changes_has_its_old_values(db, gone):
    def rename(mapper, connection, product):
        product.slug = "new"

    event.listen(Product, "before_update", rename)
    try:
        await db.commit(change(price=10))
    finally:
        event.remove(Product, "before_update", rename)
    assert await gone() == PEN | {"slug:new"}


async def test_a_bulk_statement_reaches_a_reader_that_has_only_the_rules_tag(db, cache, gone):
    @cache.cached(60, tags=["category:{id}"])
    async def prices(id: int) -> list[int]:
        return await db(lambda s: list(s.scalars(select(Product.price).filter_by(category_id=id))))

    assert await prices(1) == [10]
    await db.commit(BULK_WRITES["update"])
    assert await prices(1) == [1]


@pytest.mark.parametrize(("tags", "loads"), [([], 2), (["category:2"], 1)])
async def test_the_tables_tag_alone_follows_every_write(db, cache, gone, tags, loads):
    @cache.cached(60, tags=[table_tag(Product), *tags])
    async def prices() -> list[int]:
        return await db(lambda s: list(s.scalars(select(Product.price))))

    await prices()
    await db.commit(change(price=11))
    await prices()
    assert [stats.misses for name, stats in cache.stats().items() if "prices" in name] == [loads]


async def test_a_bare_connection_counts_as_bulk(sync_engine, gone):
    with sync_engine.begin() as connection:
        connection.execute(update(Product).values(price=1))
    assert await gone() == BULK


async def test_an_association_table_is_part_of_the_model(db, gone):
    await db.commit(lambda s: s.execute(insert(product_labels), {"product_id": 1, "label_id": 1}))
    assert await gone() == PEN
    await db.commit(change(labels=[]))
    assert await gone() == PEN
    await db.commit(lambda s: s.execute(text("DELETE FROM product_labels")))
    assert await gone() == BULK


async def test_a_table_can_be_watched(db, cache):
    loads = []

    @cache.cached(60, key="labels:{id}")
    async def labels(id: int) -> int:
        loads.append(id)
        return await db(lambda s: len(s.get(Product, id).labels))

    stop = watch(product_labels, cache, keys=["labels:{product_id}"])
    await labels(1), await labels(2)
    await db.commit(lambda s: change(labels=[s.get(Label, 1)])(s))
    assert (await labels(1), await labels(2), loads) == (1, 0, [1, 2, 1])
    await db.commit(lambda s: s.execute(delete(product_labels).filter_by(label_id=1)))
    assert await labels(1) == 0 and table_tag(product_labels) == "table:product_labels"
    stop()


async def test_every_spelling_of_a_decimal(db, cache, gone):
    keys = [f"weight:{text}" for text in ("20", "20.0", "20.00", "20.000", "2E+1")]
    await cache.set_many(dict.fromkeys(keys, 1), ttl=60)
    await db.commit(change(weight=Decimal(20)))
    assert await cache.get_many(keys) == {}


class Note(Tree):
    __tablename__ = "notes"
    id: Mapped[int] = mapped_column(primary_key=True)
    data = mapped_column(JSON)


async def test_a_value_that_a_template_cannot_show_fails_no_commit(db, cache, caplog):
    with pytest.raises(TypeError, match="'data', a column of lists or objects"):
        watch(Note, cache, tags=["note:{data}"])
    stop = watch(Note, cache, tags=["note:{data.missing}", "notes"])
    await cache.set("note", 1, ttl=60, tags=["notes"])
    await db.commit(
        lambda s: Tree.metadata.create_all(s.connection()), lambda s: s.add(Note(data=["secret"]))
    )
    stop()
    assert await cache.get("note") is None
    assert "counts as a bulk statement" in caplog.text and "secret" not in caplog.text
