"""A multi-tenant service on PostgreSQL, with four ways to keep its cache right."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sqlalchemy import ForeignKey, select
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from asynccache import Cache
from asynccache.sqlalchemy import track
from benchmarks.harness.options import Options
from benchmarks.harness.origin import LONG_TTL
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median, medians_of
from benchmarks.harness.site import open_site
from benchmarks.harness.workers import Worker, WorkerFailed, Workers
from tests.databases.servers import NoDatabase, start_database

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TTL, BY_HAND, TABLES, TRACK = ROWS = "ttl alone", "hand-written tags", "whole tables", "track"
TENANTS, PROJECTS_EACH, TASKS_EACH = 40, 4, 5
PROCESSES, CLIENTS, REQUESTS = 2, 4, 750
"""Clients are those of one process, and requests those of one client."""
WRITES, PAUSE, WARM_UP = 0.05, 0.004, 1 / 3

Versions = dict[str, int]
"""Of each row in an answer. Every write adds one to its row's."""


class Base(DeclarativeBase):
    pass


class Tenant(Base):
    __tablename__ = "tenants"
    id: Mapped[int] = mapped_column(primary_key=True)
    version: Mapped[int] = mapped_column(default=0)


class Project(Base):
    __tablename__ = "projects"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant_id: Mapped[int] = mapped_column(ForeignKey("tenants.id"), index=True)
    version: Mapped[int] = mapped_column(default=0)


class Task(Base):
    __tablename__ = "tasks"
    id: Mapped[int] = mapped_column(primary_key=True)
    tenant_id: Mapped[int] = mapped_column(ForeignKey("tenants.id"), index=True)
    project_id: Mapped[int] = mapped_column(ForeignKey("projects.id"), index=True)
    version: Mapped[int] = mapped_column(default=0)


def versions(*rows: Base) -> Versions:
    return {f"{row.__tablename__}:{row.id}": row.version for row in rows}


async def task_page(session, tenant: int, project: int, task: int) -> Versions:
    return versions(await session.get(Task, task), await session.get(Tenant, tenant))


async def project_page(session, tenant: int, project: int) -> Versions:
    query = select(Project, Task).join(Task).where(Project.id == project)
    return versions(*(row for pair in await session.execute(query) for row in pair))


async def board(session, tenant: int) -> Versions:
    tasks = await session.scalars(select(Task).filter_by(tenant_id=tenant))
    return versions(*tasks, *await session.scalars(select(Project).filter_by(tenant_id=tenant)))


READ_TAGS = {
    BY_HAND: {
        task_page: ["task:{task}", "tenant:{tenant}"],
        project_page: ["project:{project}"],
        board: ["board:{tenant}"],
    },
    TABLES: {
        task_page: ["tasks", "tenants"],
        project_page: ["projects", "tasks"],
        board: ["projects", "tasks"],
    },
}
WRITE_TAGS = {
    Task: ["task:{2}", "project:{1}", "board:{0}"],
    Project: ["project:{1}", "board:{0}"],
    Tenant: ["tenant:{0}"],
}


@dataclass(frozen=True)
class Outcome:
    """Each read has the instant at which it began, and each write that at which it returned."""

    reads: list[tuple[float, Versions]]
    writes: list[tuple[float, Versions]]
    write_ms: list[float]
    loads: int
    errors: Counter[str]


class TenantWorker(Worker):
    async def prepare(self, row: str, database: str) -> None:
        self.row, self.engine = row, create_async_engine(database)
        self.sessions = async_sessionmaker(self.engine, expire_on_commit=False)
        self.cache = cache = Cache(self.address.url, namespace=self.address.namespace)
        if row == TRACK:
            track(Base, cache)
        tags = READ_TAGS.get(row, {})
        self.pages = [
            cache.cached(LONG_TTL, ignore=["session"], tags=tags.get(page, ()))(page)
            for page in (board, project_page, task_page)
        ]

    async def fill(self) -> None:
        if self.index:
            return
        async with self.engine.begin() as connection:
            await connection.run_sync(Base.metadata.drop_all)
            await connection.run_sync(Base.metadata.create_all)
        projects = range(TENANTS * PROJECTS_EACH)
        for rows in (
            [Tenant(id=id) for id in range(TENANTS)],
            [Project(id=id, tenant_id=id // PROJECTS_EACH) for id in projects],
            [
                Task(id=id * TASKS_EACH + n, project_id=id, tenant_id=id // PROJECTS_EACH)
                for id in projects
                for n in range(TASKS_EACH)
            ],
        ):
            async with self.sessions.begin() as session:
                session.add_all(rows)

    async def serve(self, requests: int, seed: str) -> Outcome:
        reads, writes, write_ms, errors = [], [], [], Counter[str]()
        loads = self._loads()

        async def client(chance: random.Random) -> None:
            for _ in range(requests):
                await asyncio.sleep(chance.expovariate(1 / PAUSE))
                tenant = int(TENANTS * chance.random() ** 2)
                project = tenant * PROJECTS_EACH + chance.randrange(PROJECTS_EACH)
                ids = tenant, project, project * TASKS_EACH + chance.randrange(TASKS_EACH)
                began = time.monotonic()
                try:
                    if chance.random() < WRITES:
                        written = await self._write(chance.choices(range(3), [1, 2, 17])[0], ids)
                        writes.append((time.monotonic(), written))
                        write_ms.append((time.monotonic() - began) * 1000)
                    else:
                        level = chance.randrange(3)
                        async with self.sessions() as session:
                            reads.append(
                                (began, await self.pages[level](session, *ids[: level + 1]))
                            )
                except Exception as error:
                    errors[type(error).__name__] += 1

        seeds = (f"{self.options.seed}/{seed}/{self.index}/{n}" for n in range(CLIENTS))
        await asyncio.gather(*(client(random.Random(each)) for each in seeds))
        return Outcome(reads, writes, write_ms, self._loads() - loads, errors)

    async def _write(self, level: int, ids: tuple[int, int, int]) -> Versions:
        model = (Tenant, Project, Task)[level]
        by_hand = [tag.format(*ids) for tag in WRITE_TAGS[model]]
        tags = {BY_HAND: by_hand, TABLES: [model.__tablename__]}.get(self.row)
        invalidating = self.cache.invalidating(tags=tags) if tags else nullcontext()
        async with invalidating, self.sessions.begin() as session:
            row = await session.get(model, ids[level], with_for_update=True)
            row.version += 1
        return versions(row)

    def _loads(self) -> int:
        return sum(stats.loads for stats in self.cache.stats().values())

    async def aclose(self) -> None:
        await self.cache.aclose()
        await self.engine.dispose()


def judge(outcomes: list[Outcome]) -> dict[str, float]:
    returned: dict[tuple[str, int], float] = defaultdict(lambda: float("inf"))
    for at, written in (write for each in outcomes for write in each.writes):
        returned.update(dict.fromkeys(written.items(), at))
    reads = [read for each in outcomes[PROCESSES:] for read in each.reads]
    stale = sum(
        any(returned[row, version + 1] < began for row, version in answer.items())
        for began, answer in reads
    )
    return {
        "reads": len(reads),
        "stale reads": stale,
        "hit ratio, %": 100 - 100 * sum(each.loads for each in outcomes[PROCESSES:]) / len(reads),
        "a write, ms": median(ms for each in outcomes[PROCESSES:] for ms in each.write_ms),
    }


def run(options: Options) -> Report:
    title, count = f"A service with {TENANTS} tenants and {WRITES:.0%} writes", options.rounds or 1
    errors: list[Counter[str]] = []
    try:
        with open_site(options.redis_url) as site, start_database("postgres") as server:
            announce(title, site.description)
            with closing(server.client()) as sql:
                sql("CREATE DATABASE tenants")
            database = "postgresql+asyncpg://" + server.url("tenants").partition("://")[2]

            def measure(row: str) -> dict[str, float]:
                both = replace(options, processes=PROCESSES)
                with Workers(TenantWorker, site.address, both) as pool:
                    pool.run(TenantWorker.prepare, row, database)
                    pool.run(TenantWorker.fill)
                    outcomes = pool.run(TenantWorker.serve, int(REQUESTS * WARM_UP), "warm")
                    outcomes += pool.run(TenantWorker.serve, REQUESTS, "measured")
                site.clean()
                errors.extend(each.errors for each in outcomes)
                return judge(outcomes)

            rounds = interleave(ROWS, measure, rounds=count, seed=options.seed)
    except NoDatabase as error:
        raise WorkerFailed(str(error)) from None

    table = {
        row: {
            column: (sum if "reads" in column else median)(each[column] for each in results)
            for column in results[0]
        }
        for row, results in rounds.items()
    }
    share = table[TRACK]["hit ratio, %"] / table[BY_HAND]["hit ratio, %"]
    stale = table[TRACK]["stale reads"]
    return Report(
        title=title,
        redis=site.description,
        table=table,
        notes=(
            f"{medians_of(count)} on {server.name}; reads are totals. "
            f"{PROCESSES} "
            "processes make the same requests in every row, after a warm-up: a tenant's board, a "
            "project with its tasks, or one task. Some tenants are much busier than others. A "
            "write locks, changes and commits one row, and its time includes its invalidation. A "
            "read is stale if it lacks a write that had returned before it began. A hit is a read "
            "that ran no loader."
        ),
        checks=[
            no_errors(errors),
            Check("no stale read with track", f"{stale}", not stale),
        ],
        figures={"track's hit ratio, as a share of that of hand-written tags": f"{share:.1%}"},
        rounds=rounds,
        draw=lambda axes: _draw(axes, table),
    )


def _draw(axes: "Axes", table: dict[str, dict[str, float]]) -> None:
    bars = axes.barh(list(table), [cells["hit ratio, %"] for cells in table.values()])
    labels = [f"{it['hit ratio, %']:.0f}%, {it['stale reads']:,} stale" for it in table.values()]
    axes.bar_label(bars, labels, padding=3)
    axes.invert_yaxis()
    axes.set(xlabel="hit ratio, %", xlim=(0, 120))
