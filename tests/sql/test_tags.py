"""Readers and writers meet on a tag whenever they must."""

from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest

from asynccache._sql import tags

KEYS = ["id", "tenant_id"]
ROW = {"id": 1, "tenant_id": 7}
ID = UUID("0a5c1f9e-52d3-4b7a-9c0e-6f1d2e3a4b5c")


def reader(column="tenant_id", value=7, keys=KEYS):
    return tags.rows_read("Tasks", keys, column, [value])


@pytest.mark.parametrize(
    "alike",
    [
        [7, "7", "007", 7.0, Decimal("7.00"), " 7 "],
        [1, True],
        [0, "0", False, -0.0],
        ["Ann", "ann  ", "ANN"],
        [ID, ID.hex, str(ID).upper(), ID.bytes],
    ],
)
def test_values_that_may_be_equal_have_one_spelling(alike):
    (spelling,) = set(map(tags.spelling, alike))
    assert spelling is not None


@pytest.mark.parametrize("value", ["é", 1.5, float("nan"), 1e300, date.min, b"ann", [7], 2**300])
def test_other_values_widen_on_both_sides(value):
    assert reader(value=value) is None
    assert reader() & tags.rows_changed("tasks", KEYS, [{"id": 1, "tenant_id": value}])


def test_a_write_reaches_its_own_values_and_no_others():
    write = tags.rows_changed("TASKS", ["ID", "Tenant_Id"], [{"ID": 1, "Tenant_Id": 7}])
    assert write & reader() and write & reader("id", 1)
    assert write & tags.table_read("tasks") and write & tags.anything_read()
    assert not write & (reader(value=8) | reader("id", 2) | tags.table_read("users"))


def test_a_missing_value_or_too_many_invalidate_only_that_column():
    many = [{"id": 1, "tenant_id": 100 + n} for n in range(tags.MOST_VALUES + 1)]
    for rows in ([{"id": 1}], many):
        write = tags.rows_changed("tasks", KEYS, rows)
        assert write & reader() and not write & reader("id", 2)


def test_a_writer_that_lacks_a_key_reaches_its_readers():
    write = tags.rows_changed("tasks", KEYS, [ROW])
    assert all(write & reader(f"c{n}", 5, [*KEYS, f"c{n}"]) for n in range(20_000))
    assert tags.rows_changed("tasks", ["tenant_id"], [ROW]) & reader("id", 2)


def test_a_writer_that_sees_every_column_is_exact_for_any_keys():
    write = tags.rows_changed("tasks", [*KEYS, "x"], [{**ROW, "x": 3}], every_column=True)
    assert write & reader() and write & reader("x", 3, ["x"])
    assert not write & (reader(value=8) | reader("x", 4, ["x"]))


@pytest.mark.parametrize("write", [tags.table_changed("tasks"), tags.anything_changed()])
def test_a_wide_write_reaches_every_reader(write):
    readers = reader(), reader("id", 1), tags.table_read("tasks"), tags.anything_read()
    assert all(write & one for one in readers)
