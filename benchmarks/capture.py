"""How soon, how fast and in how much memory `asynccache cdc` follows each database."""

import asyncio
import mmap
import random
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen
from typing import TYPE_CHECKING

from asynccache import Cache
from benchmarks.harness.options import Options
from benchmarks.harness.report import Check, Report, announce
from benchmarks.harness.rounds import median, percentile, progress
from benchmarks.harness.site import open_site
from benchmarks.harness.workers import WorkerFailed
from tests.databases.servers import KINDS, NoDatabase, start_database
from tests.databases.site import Site as Database

if TYPE_CHECKING:
    from matplotlib.axes import Axes

TITLE = "Change capture: from a commit to its invalidation"
ROWS = 250_000
COMMITS = 500
BACKLOG = 10_000
SAMPLED = 2_000
TABLES = '[tables.products]\nkeys = ["product:{id}"]\ntags = ["category:{category}"]'


@dataclass(frozen=True)
class Result:
    milliseconds: list[float]
    small_rows_a_second: int
    large_rows_a_second: int
    memory: list[tuple[float, float]]
    """Seconds since the large commit, and the worker's resident MiB."""
    missed: int
    disturbed: bool
    """Whether an entry that no write concerned was lost, as it is by a clear()."""

    @property
    def growth(self) -> float:
        return max(size for _, size in self.memory) - self.memory[0][1]


class Trial:
    def __init__(self, db: Database, cache: Cache, seed: int) -> None:
        self.db, self.cache, self.rng = db, cache, random.Random(seed)

    async def run(self) -> Result:
        db = self.db
        db("CREATE TABLE products (id int PRIMARY KEY, category int, name varchar(40), price int)")
        db.keep_old_values("products")
        numbers = db.series(ROWS)
        db(f"INSERT INTO products SELECT n, MOD(n, 100), CONCAT('Item ', n), 0 FROM {numbers}")
        db.config(TABLES)
        with db.worker_process() as worker:
            while not await self.cache.get(f"asynccache.cdc:{db.name}"):
                self.check(worker)
                await asyncio.sleep(0.05)
            await self.cache.set("bystander", 0, ttl=3600)
            milliseconds = [await self.one_commit(worker, id) for id in range(1, COMMITS + 1)]
            worker.terminate()
            worker.wait()
        await self.fill(1, BACKLOG)
        for id in range(1, BACKLOG + 1):
            db("UPDATE products SET price = price + 1 WHERE id = %s", id)
        with db.worker_process() as worker:
            began = await self.invalidated(worker, 1, 0.001)
            small = BACKLOG / (await self.invalidated(worker, BACKLOG, 0.005) - began)
            seconds, memory, missed = await self.large_transaction(worker)
        disturbed = await self.cache.get("bystander") is None
        return Result(
            sorted(milliseconds), int(small), int(ROWS / seconds), memory, missed, disturbed
        )

    async def one_commit(self, worker: Popen[bytes], id: int) -> float:
        await self.fill(id)
        await asyncio.sleep(self.rng.uniform(0, 0.01))  # Out of step with any polling.
        self.db("UPDATE products SET price = price + 1 WHERE id = %s", id)
        committed = time.perf_counter()
        return 1000 * (await self.invalidated(worker, id, 0) - committed)

    async def large_transaction(
        self, worker: Popen[bytes]
    ) -> tuple[float, list[tuple[float, float]], int]:
        keys = await self.fill(ROWS + 1, *self.rng.sample(range(1, ROWS + 1), SAMPLED))
        memory = [(0.0, resident_mib(worker))]
        self.db("BEGIN")
        self.db("UPDATE products SET price = price + 1")
        self.db("INSERT INTO products VALUES (%s, 0, 'Last', 0)", ROWS + 1)
        self.db("COMMIT")
        committed = time.perf_counter()

        def sample() -> None:
            memory.append((round(time.perf_counter() - committed, 2), resident_mib(worker)))

        seconds = await self.invalidated(worker, ROWS + 1, 0.1, sample) - committed
        await asyncio.sleep(1)  # The rest of the last batch.
        return seconds, memory, len(await self.cache.get_many(keys))

    async def fill(self, *ids: int) -> list[str]:
        keys = [f"product:{id}" for id in ids]
        if not await self.cache.set_many(dict.fromkeys(keys, 0), ttl=3600):
            raise WorkerFailed("Redis did not store the entries to be invalidated")
        return keys

    async def invalidated(
        self, worker: Popen[bytes], id: int, pause: float, each: Callable[[], None] = lambda: None
    ) -> float:
        deadline = time.perf_counter() + 900
        while await self.cache.get(f"product:{id}") is not None:
            self.check(worker, deadline)
            each()
            await asyncio.sleep(pause)
        return time.perf_counter()

    def check(self, worker: Popen[bytes], deadline: float = float("inf")) -> None:
        if worker.poll() is not None or time.perf_counter() > deadline:
            raise WorkerFailed(f"the worker ended or is stuck:\n{self.db.worker_log()}")


def resident_mib(worker: Popen[bytes]) -> float:
    pages = int(Path(f"/proc/{worker.pid}/statm").read_text().split()[1])
    return round(pages * mmap.PAGESIZE / 2**20, 1)


async def measure(db: Database, seed: int) -> Result:
    async with Cache(db.redis_url, namespace=db.namespace) as cache:
        return await Trial(db, cache, seed).run()


def run(options: Options) -> Report:
    results: dict[str, Result] = {}
    with open_site(options.redis_url) as site, tempfile.TemporaryDirectory() as directory:
        announce(TITLE, site.description)
        url, namespace = site.address.url, site.address.namespace
        for kind in KINDS:
            try:
                with (
                    start_database(kind) as server,
                    closing(
                        Database(server, f"{kind}_bench", Path(directory), url, namespace)
                    ) as db,
                ):
                    progress(server.name)
                    results[server.name] = asyncio.run(measure(db, options.seed))
            except NoDatabase as error:
                raise WorkerFailed(str(error)) from None

    def draw(axes: "Axes") -> None:
        for name, result in results.items():
            axes.plot(*zip(*result.memory, strict=True), label=name, linewidth=1.8)
        axes.set(
            xlabel=f"seconds since a commit of {ROWS:,} rows",
            ylabel="the worker's resident memory, MiB",
            ylim=(0, 1.2 * axes.get_ylim()[1]),
        )

    return Report(
        TITLE,
        site.description,
        {
            name: {
                "median ms": median(result.milliseconds),
                "p99 ms": percentile(result.milliseconds, 99),
                "rows/s, one a commit": result.small_rows_a_second,
                "rows/s, one commit": result.large_rows_a_second,
                "MiB before": result.memory[0][1],
                "MiB growth": result.growth,
            }
            for name, result in results.items()
        },
        f"Each row has one key and one tag. The times run from the return of COMMIT until another "
        f"process misses the key, over {COMMITS} commits. The rates are for a backlog of "
        f"{BACKLOG:,} one-row commits, and for one UPDATE of {ROWS:,} rows; every key is deleted "
        f"singly. The worker, the database and Redis share this machine.",
        [_exact(name, result) for name, result in results.items()],
        {name: [result] for name, result in results.items()},
        draw,
    )


def _exact(name: str, result: Result) -> Check:
    return Check(
        f"{name}: {SAMPLED:,} sampled rows are invalidated, and another entry is not",
        f"{result.missed} missed, {int(result.disturbed)} lost",
        not result.missed and not result.disturbed,
    )
