"""The tags of statements whose meaning is easy to mistake."""

import pytest

from asynccache._sql.catalog import Catalog
from asynccache._sql.outline import outline_of
from asynccache._sql.reads import Reader
from asynccache._sql.schema import Arguments, Key, Schema, Table
from asynccache._sql.statements import parse
from asynccache._sql.writes import Execution

KEYS = {"id": Key("id", int), "k": Key("k", int), "code": Key("code", str, 4)}
ROWS = [("table", name, 1, "", "", "") for name in "tu"]
ROWS += [("column", name, key, 1, "", "") for name in "tu" for key in KEYS]
SCHEMA = Schema({name: Table(KEYS, ("id",)) for name in "tu"}, Catalog(ROWS))


def read(sql, parameters=(), dialect="mysql", style="format"):
    """Without the tags that every reader by a key has."""
    parsed, slots = parse(sql, dialect, style)
    found = Reader().statement(SCHEMA, parsed, (), Arguments(slots, [parameters]))
    return " ".join(sorted(tag[4:] for tag in found if "=" in tag or tag.endswith("any")))


def execution(sql, *sets, dialect="sqlite"):
    parsed, slots = parse(sql, dialect, "qmark")
    return Execution(SCHEMA, parsed.writes[0], Arguments(slots, sets or [()]))


def shown(tags):
    return " ".join(sorted(tag[6:] for tag in tags if "=" in tag or tag.endswith("?")))


@pytest.mark.parametrize(
    ("rest", "tags"),
    [
        ("t WHERE k = 1 AND id = 2", "t:id=2"),
        ("t WHERE k = 1 OR (k IN (2) AND n > 0)", "t:k=1 t:k=2"),
        ("t WHERE k = 1 OR id = 2", "t:any"),
        ("t WHERE n XOR m AND id = 1", "t:any"),
        ("t WHERE id = '1x'", "t:any"),
        ("t WHERE code = 1", "t:any"),
        ("t WHERE code = 'Ab '", "t:code=ab"),
        ("t WHERE code = 'é'", "t:any"),
        ('t WHERE code = "n"', "t:any"),
        ("t WHERE code = CAST('abc' AS CHAR(1))", "t:any"),
        ("t a, t b WHERE a.id = 1", "t:any t:id=1"),
        ("t JOIN u ON u.k = t.id WHERE t.id = 1", "t:id=1 u:k=1"),
        ("t JOIN u ON u.code = t.id WHERE t.id = 1", "t:id=1 u:any"),
        ("t LEFT JOIN u ON u.k = t.id AND t.id = 1", "t:any u:any"),
        ("t LEFT JOIN u ON u.k = 1", "t:any u:k=1"),
        ("t RIGHT JOIN u ON u.k = 1", "t:any u:any"),
        ("t WHERE EXISTS (SELECT 1 FROM u WHERE t.id = 1)", "t:any u:any"),
        ("(SELECT n AS id FROM t) t WHERE id = 1", "t:any"),
        ("unheard_of WHERE id = 1", "any"),
    ],
)
def test_what_a_query_depends_on(rest, tags):
    assert read(f"SELECT * FROM {rest}") == tags


@pytest.mark.parametrize(
    ("style", "placeholder", "parameters"),
    [
        ("qmark", "?", (7,)),
        ("format", "%s", (7,)),
        ("pyformat", "%(a b)s", {"a b": 7}),
        ("named", ":a", {"a": 7}),
        ("numeric", ":1", (7,)),
        ("numeric_dollar", "$1::INTEGER", (7,)),
    ],
)
def test_each_drivers_placeholders(style, placeholder, parameters):
    sql = f"SELECT '? %%s :x $1', n::text /* ? :y */ FROM t WHERE id = {placeholder} -- ? $2"
    assert read(sql, parameters, "postgres", style) == "t:id=7"


def test_an_insert_from_arrays():
    sql = "INSERT INTO t (id, k, code) SELECT * FROM UNNEST((?)::bigint[], (?)::{}[], (?)::text[])"
    values = [1, 2], [3, None], ["a", "too long"]
    assert shown(execution(sql.format("int"), values, dialect="postgres").tags()) == (
        "code? id=1 id=2 k=3"
    )
    assert "k?" in shown(execution(sql.format("real"), values, dialect="postgres").tags())


def test_postgres_lists_and_renamed_columns():
    assert read("SELECT 1 FROM t WHERE k = ANY(%s)", [[1, 2]], "postgres") == "t:k=1 t:k=2"
    assert read("SELECT 1 FROM t AS a (k, id) WHERE a.id = 1", (), "postgres") == "t:any"


@pytest.mark.parametrize("sql", ["SELECT FROM WHERE (", "SELECT 1; SELECT 2", "SELECT /*! 1 */ 2"])
def test_what_is_not_understood_is_not_logged(sql, caplog):
    assert parse(sql, "mysql", "format").parsed is None and not caplog.records


@pytest.mark.parametrize(
    ("sql", "tags"),
    [
        ("INSERT INTO t (id, k) VALUES (1, 2)", "id=1 k=2"),
        ("INSERT INTO t (id, k, code) VALUES (0, '2.0', 'too long')", "id?"),
        ("REPLACE INTO t (id, k) VALUES (1, 2)", "id?"),
        ("UPDATE t SET k = 2 WHERE k = 1", "code? id? k=1 k=2"),
        ("UPDATE t SET k = k + 1 WHERE k = 1 AND id = 3", "code? id=3 k?"),
        ("UPDATE t SET rowid = 2 WHERE id = 1", "id?"),
        (
            "INSERT INTO t (id, k) VALUES (1, 2) ON CONFLICT (id) DO UPDATE SET n = 1",
            "code? id=1 k?",
        ),
    ],
)
def test_what_a_write_invalidates(sql, tags):
    assert shown(execution(sql).tags()) == tags


@pytest.mark.parametrize(("rowcount", "tags"), [(1, "id=1 k=5"), (2, "code? id=1 id=2 k?")])
def test_rows_that_were_looked_up_count_only_if_they_were_all(rowcount, tags):
    write = execution("UPDATE t SET n = ? WHERE id = ? AND n > 0", (9, 1), (9, 2))
    ((query, parameters),) = write.look_ups("qmark", "")
    assert query.startswith("SELECT id, k, code FROM t WHERE") and parameters == (1, 2)
    write.found([(1, 5, None)])
    write.rowcount = rowcount
    assert shown(write.tags()) == tags


@pytest.mark.parametrize(
    ("sql", "boundary"),
    [
        ("COMMIT", "commit"),
        ("BEGIN; UPDATE t SET n = 1; COMMIT;", "commit"),
        ("COMMIT; UPDATE t SET n = 1", None),
        ("DO $$ BEGIN UPDATE t SET n = 1; END $$", None),
        ("ROLLBACK TO SAVEPOINT s", None),
    ],
)
def test_which_statements_end_a_transaction(sql, boundary):
    assert outline_of(sql).boundary == boundary
