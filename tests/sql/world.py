"""Random queries and random writes on one database. A cached answer must equal the database's."""

import random
from contextlib import suppress

from sqlalchemy import Column, ForeignKey, String, Table, delete, insert, select, text, update
from sqlalchemy.dialects import mysql, postgresql, sqlite
from sqlalchemy.exc import DBAPIError, InvalidRequestError
from sqlalchemy.ext.asyncio import AsyncEngine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship
from sqlalchemy.orm.exc import StaleDataError
from sqlalchemy.util import greenlet_spawn

from asynccache.sqlalchemy import track

CODE = (
    String(20)
    .with_variant(String(20, collation="NOCASE"), "sqlite")
    .with_variant(String(20, collation="loose"), "postgresql")
)
CODES = ["ann", "ANN", "Ann ", "änn", "bob", "Bob", "7", "07", "7 up"]


class Base(DeclarativeBase):
    pass


task_labels = Table(
    "task_labels",
    Base.metadata,
    Column("task_id", ForeignKey("tasks.id", ondelete="CASCADE"), primary_key=True),
    Column(
        "code", ForeignKey("labels.code", ondelete="CASCADE", onupdate="CASCADE"), primary_key=True
    ),
)


class Tenant(Base):
    __tablename__ = "tenants"
    id: Mapped[int] = mapped_column(primary_key=True)
    n: Mapped[int] = mapped_column(default=0)
    tasks: Mapped[list["Task"]] = relationship(passive_deletes="all", order_by="Task.id")


class Label(Base):
    __tablename__ = "labels"
    code: Mapped[str] = mapped_column(CODE, primary_key=True)
    n: Mapped[int] = mapped_column(default=0)


class Project(Base):
    __tablename__ = "projects"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant_id: Mapped[int] = mapped_column(
        ForeignKey("tenants.id", ondelete="CASCADE"), server_default="1"
    )
    n: Mapped[int] = mapped_column(default=0)


class Task(Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant_id: Mapped[int] = mapped_column(ForeignKey("tenants.id", ondelete="CASCADE"))
    project_id: Mapped[int | None] = mapped_column(
        ForeignKey("projects.id", ondelete="SET NULL", onupdate="CASCADE")
    )
    n: Mapped[int] = mapped_column(default=0)
    project: Mapped[Project | None] = relationship()
    labels: Mapped[list[Label]] = relationship(secondary=task_labels)


KEYS = {
    "tenants": ["id"],
    "projects": ["id", "tenant_id"],
    "tasks": ["id", "tenant_id", "project_id"],
}
_COUNT = "UPDATE totals SET n = n + 1"
_EXTRAS = {
    "sqlite": [f"CREATE TRIGGER counts AFTER UPDATE ON labels BEGIN {_COUNT}; END"],
    "mysql": [
        f"CREATE TRIGGER counts AFTER UPDATE ON labels FOR EACH ROW {_COUNT}",
        "CREATE FUNCTION size_of(x int) RETURNS int READS SQL DATA"
        " RETURN (SELECT count(*) FROM tasks WHERE tenant_id = x)",
        "CREATE PROCEDURE bump() UPDATE projects SET n = n + 1",
    ],
    "postgresql": [
        f"CREATE FUNCTION counts() RETURNS trigger AS $$ BEGIN {_COUNT}; RETURN NEW; END $$"
        " LANGUAGE plpgsql",
        "CREATE TRIGGER counts AFTER UPDATE ON labels FOR EACH ROW EXECUTE FUNCTION counts()",
        "CREATE FUNCTION size_of(x int) RETURNS bigint LANGUAGE sql"
        " AS 'SELECT count(*) FROM tasks WHERE tenant_id = x'",
        "CREATE PROCEDURE bump() LANGUAGE sql AS 'UPDATE projects SET n = n + 1'",
    ],
}


def create(connection):
    run = connection.exec_driver_sql
    if connection.dialect.name == "postgresql":
        run(
            "CREATE COLLATION loose"
            " (provider = icu, locale = 'und-u-ks-level1', deterministic = false)"
        )
    Base.metadata.create_all(connection)
    run("CREATE TABLE totals (n int)")
    run("INSERT INTO totals VALUES (0)")
    run("CREATE VIEW busy AS SELECT id, tenant_id, n FROM tasks WHERE n > 2")
    run("CREATE VIEW busiest AS SELECT b.id, t.n FROM busy b JOIN tenants t ON t.id = b.tenant_id")
    for statement in _EXTRAS[connection.dialect.name]:
        run(statement)
    connection.commit()


class Dice(random.Random):
    """Makes functions of a session."""

    def __init__(self, seed, dialect):
        super().__init__(seed)
        self.dialect, self.values = dialect, {}

    def number(self):
        return self.randint(1, 5)

    def value(self, value=None):
        """As a literal or a parameter."""
        value = self.number() if value is None else value
        if self.dialect != "postgresql" and self.random() < 0.05:
            value = self.choice([f"{value}", f"{value}.0", f"0{value}", 7])
        if self.random() < 0.3:
            return repr(value)
        self.values[name := f"v{len(self.values)}"] = value
        return f":{name}"

    def text(self, sql):
        return text(sql), {name: v for name, v in self.values.items() if f":{name}" in sql}

    def condition(self, sources, depth=0):
        alias, table = self.choice(sources)
        column = f"{alias and alias + '.'}{self.choice(KEYS[table])}"
        kind = self.randrange(7 if depth > 1 else 16)
        if kind < 5:
            return self.choice([f"{column} = {self.value()}", f"{self.value()} = {column}"])
        if kind < 7:
            return f"{column} IN ({self.value()}, {self.value()})"
        a, b, c = (self.condition(sources, depth + 1) for _ in range(3))
        inner = self.choice(sorted(KEYS.keys() - {table}))
        where = self.condition([("s", inner)], 2)
        return self.choice(
            [
                f"{a} AND {b}",
                f"({a} OR {b})",
                f"{a} OR {b} AND {c}",
                f"{a} AND ({b} OR {c})",
                f"NOT ({a})",
                f"NOT {a} AND {b}",
                f"({a}) IS NOT TRUE",
                f"{column} IS NULL",
                f"{column} > {self.value()}",
                f"{column} + 1 = {self.value()}",
                f"{column} NOT IN ({self.value()})",
                f"({column}, 1) IN (({self.number()}, 1), ({self.number()}, 1))",
                f"{column} IN (SELECT s.id FROM {inner} s WHERE {where})",
                f"NOT EXISTS (SELECT 1 FROM {inner} s WHERE s.id = {column} AND {where})",
                f"EXISTS (SELECT 1 FROM {inner} s WHERE s.n > 2 AND {a})",
            ]
        )

    def select(self):
        sources = [("a", self.choice(list(KEYS)))]
        tables = f"{sources[0][1]} a"
        for alias in "bc"[: self.choice([0, 0, 1, 1, 2])]:
            (left, table), right = self.choice(sources), self.choice(list(KEYS))
            sources.append((alias, right))
            on = f"{left}.{self.choice(KEYS[table])} = {alias}.{self.choice(KEYS[right])}"
            on += f" AND ({self.condition(sources, 2)})" * (self.random() < 0.5)
            side = self.choice(["", "LEFT", "RIGHT"])
            tables += f" {side} JOIN {right} {alias} ON {on}"
        rows = ", ".join(f"{alias}.id, {alias}.n" for alias, _ in sources)
        output = self.choice([rows, rows, f"count(*), sum({sources[-1][0]}.n)"])
        where = f" WHERE {self.condition(sources)}" * (self.random() < 0.7)
        return f"SELECT {output} FROM {tables}{where}"

    def query(self):
        self.values, table, id = {}, self.choice(list(KEYS)), self.number()
        code, bare = self.choice(CODES), self.condition([("", table)])
        others = [
            f"SELECT * FROM {table.upper() if self.dialect != 'mysql' else table} WHERE {bare}",
            f"SELECT * FROM labels WHERE code = {self.value(code)}",
            f"SELECT * FROM task_labels WHERE code = {self.value(code)}",
            f"SELECT l.* FROM labels l JOIN task_labels x ON x.code = l.code WHERE task_id = {id}",
            f"SELECT * FROM {self.choice(['busy', 'busiest'])} WHERE id = {id}",
            "SELECT * FROM totals",
            f"WITH tasks AS (SELECT id FROM projects) SELECT * FROM tasks WHERE id = {id}",
            f"WITH x AS (SELECT * FROM {table} WHERE {bare}) SELECT count(*) FROM x",
            f"SELECT * FROM (SELECT n AS id FROM tasks) tasks WHERE tasks.id = {id}",
            f"SELECT n FROM tasks WHERE id = {id} UNION SELECT n FROM {table} WHERE {bare}",
            f"SELECT (SELECT max(n) FROM {table} WHERE {bare}) FROM tenants WHERE id = {id}",
            f"SELECT {'abs' if self.dialect == 'sqlite' else 'size_of'}({id})",
        ]
        if self.random() < 0.2:
            return self.choice(
                [
                    (f"task {id}", lambda s: _shown(s.get(Task, id))),
                    (f"tenant {id}", lambda s: list(map(_shown, _tasks_of(s.get(Tenant, id))))),
                    (f"label {code}", lambda s: getattr(s.get(Label, code), "n", None)),
                ]
            )
        statement, values = self.text(self.choice([self.select(), self.choice(others)]))
        return f"{statement} {values}", lambda s: sorted(map(str, s.execute(statement, values)))

    def row(self, table, *, whole=False):
        names = [name for name in KEYS[table] if whole or self.random() < 0.7]
        return {name: self.number() for name in [*names, "n"]}

    def write(self):
        self.values, name = {}, self.choice(["tenants", "projects", "tasks", "tasks"])
        model = {"tenants": Tenant, "projects": Project, "tasks": Task}[name]
        row, rows = self.row(name), [self.row(name, whole=True) for _ in range(2)]
        id, n, code, other = self.number(), self.randint(0, 99), *self.sample(CODES, 2)
        column, where = self.choice([*KEYS[name], "n", "n"]), self.condition([("", name)])
        where = self.choice([where, f"id = {self.value()}", f"id = {id} AND ({where})"])
        cells = ", ".join(map(self.value, row.values()))
        texts = [
            f"UPDATE {name} SET {column} = {self.value()} WHERE {where}",
            f"UPDATE {name} SET {column} = {column} + 1, n = {n} WHERE {where}",
            f"/* x */ update {name} set n = {n} where {where}",
            f"DELETE FROM {name} WHERE {where}",
            f"INSERT INTO {name} ({', '.join(row)}) VALUES ({cells})",
            f"INSERT INTO projects (id, tenant_id, n) SELECT id, tenant_id, n FROM tasks"
            f" WHERE id = {id}",
            f"INSERT INTO tenants VALUES ({id}, {n})",
            f"UPDATE labels SET n = {n} WHERE code = {self.value(code)}",
            f"UPDATE labels SET code = {self.value(other)} WHERE code = {self.value(code)}",
            f"DELETE FROM labels WHERE code = {self.value(code)}",
            f"DELETE FROM task_labels WHERE task_id = {id}",
            *self._special(name, id, n, row, cells),
        ]
        statement, values = self.text(self.choice(texts))
        unkeyed = [{k: v for k, v in one.items() if k != "id"} for one in rows]
        if self.random() < 0.45:
            return f"{statement} {values}", lambda s: s.execute(statement, values)
        kinds = {
            "add": lambda s: s.add(model(**row)),
            "add several": lambda s: s.add_all(model(**one) for one in unkeyed),
            "merge": lambda s: s.merge(model(**rows[0])),
            "merge again": lambda s: s.merge(model(**rows[1])),
            "label": lambda s: s.add(Label(code=code, n=n)),
            "set": lambda s: (one := s.get(model, id)) and setattr(one, column, rows[0][column]),
            "delete": lambda s: (one := s.get(model, id)) and s.delete(one),
            "link": lambda s: _toggle(s.get(Task, id), s.get(Label, code)),
            "link row": lambda s: s.execute(insert(task_labels).values(task_id=id, code=code)),
            "insert": lambda s: s.execute(insert(model.__table__).values(row)),
            "insert many": lambda s: s.execute(insert(model), rows),
            "insert values": lambda s: s.execute(insert(model).values(unkeyed)),
            "returning": lambda s: s.scalars(insert(model).returning(model.id), unkeyed).all(),
            "from select": lambda s: s.execute(
                insert(Tenant).from_select(["n"], select(Project.n).limit(2))
            ),
            "update many": lambda s: s.execute(update(model), rows),
            "update in": lambda s: s.execute(
                update(model).where(model.id.in_([id, 2])).values(n=n)
            ),
            "prune": lambda s: s.execute(delete(model).where(model.id > 5)),
            "upsert": lambda s: s.execute(self._upsert(model, rows[0], column)),
            "driver": lambda s: s.connection().exec_driver_sql(
                f"UPDATE {name} SET n = {n} WHERE id = {id}"
            ),
        }
        kind = self.choice(list(kinds))
        return f"{kind} {name} {id} {column} {code} {row} {rows}", kinds[kind]

    def _special(self, name, id, n, row, cells):
        replace = f"REPLACE INTO {name} ({', '.join(row)}) VALUES ({cells})"
        joined = f"UPDATE tasks SET n = {n} FROM projects p WHERE p.id = project_id AND p.id = {id}"
        return {
            "sqlite": [replace, joined, f"UPDATE OR REPLACE {name} SET rowid = 1 WHERE id = {id}"],
            "mysql": [
                replace,
                "CALL bump()",
                f"UPDATE tasks t, projects p SET t.n = {n}, p.n = {n} WHERE t.id = p.id",
                f"DELETE t FROM tasks t JOIN projects p ON p.id = t.project_id WHERE p.id = {id}",
                f"UPDATE busy SET n = {n} WHERE id = {id}",
            ],
            "postgresql": [
                joined,
                "CALL bump()",
                f"WITH d AS (DELETE FROM tasks WHERE id = {id} RETURNING n) SELECT * FROM d",
                f"UPDATE busy SET n = {n} WHERE id = {id}",
                f"MERGE INTO tasks t USING projects p ON t.id = p.id"
                f" WHEN MATCHED THEN UPDATE SET n = {n}",
                "TRUNCATE task_labels",
            ],
        }[self.dialect]

    def _upsert(self, model, row, column):
        if self.dialect == "mysql":
            return mysql.insert(model).values(row).on_duplicate_key_update({column: row["n"]})
        new = (sqlite if self.dialect == "sqlite" else postgresql).insert(model).values(row)
        value = self.choice([row["n"], new.excluded[column]])
        return new.on_conflict_do_update(index_elements=["id"], set_={column: value})


def _tasks_of(tenant):
    return tenant.tasks if tenant else []


def _shown(task):
    labels = task and sorted(f"{label.code} {label.n}" for label in task.labels)
    return task and [task.id, task.n, task.project and task.project.n, labels]


def _toggle(task, label):
    if task and label:
        (task.labels.remove if label in task.labels else task.labels.append)(label)


def _refill(session, dice):
    """Most writes would fail or do nothing on tables that have emptied."""
    for name, model in (("tenants", Tenant), ("projects", Project), ("tasks", Task)):
        for id in set(range(1, 5)) - set(session.scalars(select(model.id))):
            row = {key: min(value, 4) for key, value in dice.row(name, whole=True).items()}
            session.execute(insert(model).values(row | {"id": id}))
    for code in ("ann", "bob", "7 up"):
        session.merge(Label(code=code, n=dice.number()))


async def explore(engine, cache, seed, steps=60):
    """Returns how many answers were hits, after checking each against the database."""
    is_async = isinstance(engine, AsyncEngine)
    engine = engine.sync_engine if is_async else engine
    dice = Dice(seed, engine.dialect.name)

    async def call(function, *arguments):
        return await greenlet_spawn(function, *arguments) if is_async else function(*arguments)

    def fresh(query):
        with Session(engine) as session:
            return query(session)

    def commit(writes, ending):
        bind = (
            engine.execution_options(isolation_level="AUTOCOMMIT") if ending == "auto" else engine
        )
        failures = suppress(DBAPIError, InvalidRequestError, StaleDataError)
        with bind.connect() as connection, failures:
            outer = connection.begin() if ending == "outer" else None
            with Session(connection if outer else bind) as session:
                for write in writes:
                    if ending == "savepoints":
                        with failures, session.begin_nested():
                            write(session)
                    else:
                        write(session)
                        session.flush()
                if ending != "rollback":
                    session.commit()
            if outer:
                outer.commit()

    queries, hits, history = [dice.query() for _ in range(25)], 0, []
    end = track(Base, cache)
    try:
        for step in range(steps):
            writes = [dice.write() for _ in range(dice.choice([1, 1, 2]))]
            if step % 10 == 0:
                writes = [("refill", lambda session: _refill(session, dice))]
            ending = dice.choice(["commit"] * 4 + ["rollback", "savepoints", "outer", "auto"])
            history.append((ending, [name for name, _ in writes]))
            # A session that has loaded some objects before the write reads first after it.
            old = Session(engine, expire_on_commit=False)
            kept = await call(_hold, old, dice.number())
            await call(commit, [write for _, write in writes], ending)
            for index, (name, query) in enumerate(queries):
                loads, key = [], f"{seed}:{index}"

                def load(query=query, loads=loads):
                    loads.append(1)
                    return call(fresh, query)

                if name.startswith(("task", "tenant")):
                    await cache.get_or_load(key, lambda q=query, s=old: call(q, s), ttl=600)
                cached = await cache.get_or_load(key, load, ttl=600)
                assert cached == await call(fresh, query), (seed, step, name, history[-1])
                hits += not loads
            await call(old.close)
            del kept
    finally:
        end()
    return hits / steps / len(queries)


def _hold(session, id):
    kept = _tasks_of(tenant := session.get(Tenant, id))
    for task in kept:
        _shown(task)
    session.commit()
    return tenant, kept
