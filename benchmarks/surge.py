"""The storm at ten times the callers: time and memory should grow no faster than they do."""

import tracemalloc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from benchmarks.harness.options import Options
from benchmarks.harness.report import Check, Report, announce, no_errors
from benchmarks.harness.rounds import interleave, median
from benchmarks.harness.site import open_site
from benchmarks.harness.slowlog import timing_scripts
from benchmarks.harness.workers import Workers
from benchmarks.storm import WAITING, Round, Storm, StormWorker

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FACTOR = 10


class SurgeWorker(StormWorker):
    async def trace(self) -> None:
        tracemalloc.start()

    async def peak(self) -> int:
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak


def run(options: Options) -> Report:
    sizes = {f"{n:,} callers": n for n in (options.callers, FACTOR * options.callers)}
    title, count = f"Storm in {options.processes} processes: {' and '.join(sizes)}", options.rounds
    with (
        open_site(options.redis_url) as site,
        timing_scripts(site, options) as scripts,
        Workers(SurgeWorker, site.address, options) as pool,
    ):
        announce(title, site.description)
        storm = Storm(site, pool)
        storm.measure(WAITING, options.callers)
        rounds = interleave(
            list(sizes),
            lambda row: storm.measure(WAITING, sizes[row]),
            rounds=count or 3,
            seed=options.seed,
        )
        memory = {}
        for row, callers in sizes.items():
            pool.run(SurgeWorker.trace)
            storm.measure(WAITING, callers)
            memory[row] = sum(pool.run(SurgeWorker.peak)) / 2**20

    table = {
        row: {
            "origin loads": max(result.loads for result in results),
            "last answer, ms": median(result.percentiles_ms[100] for result in results),
            "peak MiB": memory[row],
        }
        for row, results in rounds.items()
    }
    small, large = table.values()
    return Report(
        title=title,
        redis=site.description,
        table=table,
        notes=(
            f"Medians of {count or 3} interleaved rounds. Memory is what Python allocates in all "
            "processes, the callers' own tasks included, by tracemalloc in one further round."
        ),
        checks=[
            no_errors(result.errors for results in rounds.values() for result in results),
            Check("1 load", str(large["origin loads"]), large["origin loads"] == 1),
        ],
        figures={
            **{
                f"{column}, times that of the smaller storm": f"{large[column] / small[column]:.1f}"
                for column in ("last answer, ms", "peak MiB")
            },
            **scripts.figures(),
        },
        rounds=rounds,
        draw=lambda axes: _draw(axes, rounds),
    )


def _draw(axes: "Axes", rounds: Mapping[str, list[Round]]) -> None:
    for row, results in rounds.items():
        axes.plot(results[0].percentiles_ms, range(101), label=row)
    axes.set(xlabel="milliseconds since the release, in the first round", xlim=(0, None))
    axes.set_ylabel("callers answered, %")
