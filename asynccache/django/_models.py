"""The keys of the tables of Django's models, many-to-many tables included."""

import re
from collections.abc import Iterator
from typing import Any

from django.apps import apps

from asynccache._sql.schema import Key, Table

_INTEGER = re.compile(r"(?:tiny|small|medium|big)?(?:int(?:eger)?|serial)\b(?!\[)")
_TEXT = re.compile(r"(?:n?(?:var)?char|(?:ci|long)?text|uuid)\b(?:\((\d+)\))?(?!.*\[)")


def count() -> int:
    return sum(map(len, list(apps.all_models.values())))


def tables(db: Any) -> Iterator[tuple[str, Table]]:
    for options in [m._meta for app in list(apps.all_models.values()) for m in list(app.values())]:
        if options.proxy or options.swapped:
            continue
        primary = getattr(options, "pk_fields", [options.pk])  # Django 5.2 has composite ones.
        keys = {
            field.column.lower(): _key(field, db)
            for field in options.local_concrete_fields
            if field.is_relation or field in primary
        }
        name = options.db_table.rpartition(".")[2].strip('"`[]').lower()
        yield name, Table(keys, tuple(field.column.lower() for field in primary))


def _key(field: Any, db: Any) -> Key:
    name, declared = db.ops.quote_name(field.column), (field.db_type(db) or "").lower()
    if text := _TEXT.match(declared):
        return Key(name, str, int(text[1]) if text[1] else None)
    return Key(name, int if _INTEGER.match(declared) else None)
