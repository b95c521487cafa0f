"""Random queries and writes. A cached answer must equal the one with no cache at all.

`ASYNCCACHE_SQL_SEEDS=100` tries more seeds.
"""

import os
import random
from contextlib import contextmanager, suppress

import pytest
from django.core.exceptions import ObjectDoesNotExist
from django.db import DatabaseError, connection, transaction
from django.db.models import Count, Exists, F, OuterRef, Q, Sum

from asynccache.django import track
from tests.django_site.project import Probe, cache, rows, sql

# isort: split
from tests.django_site.models import Bug, Label, Project, Task, Tenant

__all__ = ["cache", "rows"]

SEEDS = range(int(os.environ.get("ASYNCCACHE_SQL_SEEDS", 3)))
CODES = ["red", "RED", "blue", "7", "07", "grün"]
KEYS = {
    Tenant: ["id"],
    Project: ["id", "tenant_id"],
    Task: ["id", "tenant_id", "project_id"],
    Bug: ["pk", "tenant_id"],
}
JOINS = {
    Tenant: ["task__id", "project__id", "task__project_id"],
    Project: ["task__id", "tenant__n", "task__tenant_id"],
    Task: ["project__tenant_id", "tenant__n", "project__n"],
    Bug: ["severity", "project__tenant_id"],
}


class Dice(random.Random):
    def number(self):
        return self.randint(1, 5)

    def condition(self, model, depth=0):
        key = self.choice(KEYS[model])
        if depth < 2 and self.random() < 0.3:
            a, b = self.condition(model, depth + 1), self.condition(model, depth + 1)
            return self.choice([a & b, a | b, ~a, a & ~b])
        busy = Task.objects.filter(tenant_id=self.number()).values("id")
        return self.choice(
            [
                *[Q(**{key: self.number()})] * 5,
                Q(**{f"{key}__in": [self.number(), self.number()]}),
                Q(**{f"{key}__gt": self.number()}),
                Q(**{f"{key}__isnull": True}),
                Q(**{f"{key}__in": busy}),
                Q(**{self.choice(JOINS[model]): self.number()}),
                Q(Exists(Project.objects.filter(id=OuterRef(key), n__gt=2))),
            ]
        )

    def query(self):
        model, id, code = self.choice(list(KEYS)), self.number(), self.choice(CODES)
        found = model.objects.filter(self.condition(model))
        tasks = Task.objects.filter(self.condition(Task))
        queries = [
            *[lambda: found.values_list()] * 4,
            lambda: [found.count(), str(found.aggregate(sum=Sum("n")))],
            lambda: [(t.id, t.project and t.project.n) for t in tasks.select_related("project")],
            lambda: [(t.id, t.tenant.n) for t in tasks.all()],
            lambda: [
                (task.id, label.code, label.n)
                for task in tasks.prefetch_related("labels")
                for label in task.labels.all()
            ],
            lambda: Tenant.objects.filter(id=id).annotate(c=Count("task")).values_list("c"),
            lambda: Label.objects.filter(task=id).values_list(),
            lambda: Label.objects.filter(code=code).values_list(),
            lambda: Task.objects.filter(labels=code).values_list(),
            lambda: tasks.values_list("n").union(found.values_list("n")),
            lambda: sql("SELECT id, n FROM site_task WHERE project_id = %s", [id]),
        ]
        query = self.choice(queries)
        return lambda: sorted(map(str, query()))

    def row(self, model):
        names = [name for name in KEYS[model] if name != "pk"]
        names = [name for name in names if name == "tenant_id" or self.random() < 0.7]
        return {name: self.number() for name in [*names, "n"]}

    def write(self):
        model = self.choice([Tenant, Project, Task, Task, Bug])
        plain = Task if model is Bug else model
        objects, id, code = model.objects, self.number(), self.choice(CODES)
        found, n = objects.filter(self.condition(model)), self.number()
        column = self.choice([*KEYS[model][1:], "n"])
        row, several = self.row(model), [plain(**self.row(plain)) for _ in range(2)]
        keyed = [plain(**self.row(plain) | {"id": id + step}) for step in (0, 1)]
        target = {} if connection.vendor == "mysql" else {"unique_fields": ["id"]}

        def save(**options):
            one = objects.get(pk=id)
            setattr(one, column, n)
            one.save(**options)

        kinds = {
            "create": lambda: objects.create(**row),
            "save new": lambda: model(**row).save(),
            "save": save,
            "save a field": lambda: save(update_fields=[column]),
            "update": lambda: found.update(**{column: n}),
            "update one": lambda: objects.filter(pk=id).update(**{column: F(column) + 1}),
            "delete": lambda: found.delete(),
            "delete one": lambda: objects.get(pk=id).delete(),
            "prune": lambda: objects.filter(pk__gt=5).delete(),
            "bulk_create": lambda: plain.objects.bulk_create(several),
            "ignore": lambda: plain.objects.bulk_create(keyed, ignore_conflicts=True),
            "upsert": lambda: plain.objects.bulk_create(
                keyed, update_conflicts=True, update_fields=[column], **target
            ),
            "bulk_update": lambda: plain.objects.bulk_update(keyed, [column]),
            "update_or_create": lambda: objects.update_or_create(id=id, defaults=row | {"id": id}),
            "label": lambda: Label(code=code, n=n).save(),
            "unlabel": lambda: Label.objects.filter(code=code).delete(),
            "add": lambda: Task(id=id).labels.add(code),
            "add back": lambda: Label(code=code).task_set.add(id, n),
            "remove": lambda: Task(id=id).labels.remove(code),
            "set": lambda: Task(id=id).labels.set([code, "blue"]),
            "clear": lambda: Label(code=code).task_set.clear(),
            "adopt": lambda: Project.objects.get(id=n).task_set.add(Task.objects.get(id=id)),
            "raw": lambda: sql("UPDATE site_task SET project_id = %s WHERE id = %s", [n, id]),
        }
        kind = self.choice(list(kinds))
        return f"{kind} {model.__name__} {id} {column} {n} {code} {row}", kinds[kind]

    def refill(self):
        for model in (Tenant, Project, Task):
            for id in range(1, 5):
                row = {key: min(value, 4) for key, value in self.row(model).items()}
                model.objects.get_or_create(id=id, defaults=row | {"id": id})
        for code in ("red", "blue", "7"):
            Label.objects.get_or_create(code=code)


@contextmanager
def manual():
    transaction.set_autocommit(False)
    try:
        yield
        transaction.commit()
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_queries_and_writes(cache, rows, seed, caplog):
    dice, steps, loads = Dice(seed), 60, 0
    queries = {f"q{number}": dice.query() for number in range(20)}
    probe, end = Probe(cache, **queries), track(cache)
    failures = suppress(DatabaseError, ObjectDoesNotExist, ValueError)
    try:
        for step in range(steps):
            if step % 8 == 0:
                dice.refill()
                probe.reloaded()
            writes = dict(dice.write() for _ in range(dice.choice([1, 1, 2])))
            ending = dice.choice([*["auto"] * 4, "commit", "rollback", "savepoints", "manual"])
            if ending == "manual" and connection.vendor == "sqlite":
                ending = "commit"  # There, Django's own blocks need autocommit.
            print(ending, list(writes))
            block = {"auto": suppress, "manual": manual}.get(ending, transaction.atomic)
            with failures, block():
                for write in writes.values():
                    if ending == "savepoints":
                        with failures, transaction.atomic():
                            write()
                    else:
                        write()
                if ending == "rollback":
                    cache.sync.invalidate(*queries)
                    loads -= len(queries)
                    probe.reloaded()  # Loaders that see the rows.
                    transaction.set_rollback(True)
            loads += len(probe.reloaded())
    finally:
        end()
    assert loads / steps / len(queries) < 0.5 and not caplog.records
