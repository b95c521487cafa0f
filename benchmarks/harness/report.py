"""What a benchmark found: printed as a table, saved as JSON and as a chart."""

import dataclasses
import os
import platform
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from benchmarks.harness.options import Options

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Check:
    """Something that must hold on any machine, or the run fails. Timing is never checked."""

    claim: str
    measured: str
    passed: bool


def no_errors(errors: Iterable[Counter[str]]) -> Check:
    total = sum(errors, Counter[str]())
    measured = ", ".join(f"{count:,} {name}" for name, count in total.items()) or "0"
    return Check("no errors in any row or round", measured, not total)


def announce(title: str, redis: str) -> None:
    print(f"\n{title}\nRedis: {redis}", flush=True)


@dataclass(frozen=True)
class Report:
    title: str
    redis: str
    table: Mapping[str, Mapping[str, float | str]]
    """Row, then column."""
    notes: str
    checks: Sequence[Check]
    rounds: Mapping[str, Sequence[object]]
    draw: Callable[["Axes"], None]
    figures: Mapping[str, str] = field(default_factory=dict)
    """Measurements that have no place in the table."""

    @property
    def correct(self) -> bool:
        return all(check.passed for check in self.checks)

    def publish(self, name: str, options: Options) -> None:
        print(f"\n{self._table()}\n\n{textwrap.fill(self.notes, 100)}\n")
        for subject, figure in self.figures.items():
            print(f"  {subject}: {figure}")
        for check in self.checks:
            print(f"  {'ok' if check.passed else 'FAILED':<7}{check.claim}: {check.measured}")
        data, chart = options.results / f"{name}.json", options.results / f"{name}.png"
        self._save_data(data, options)
        self._save_chart(chart)
        print(f"\nSaved {os.path.relpath(data)} and {os.path.relpath(chart)}", flush=True)

    def _table(self) -> str:
        lines = [["", *next(iter(self.table.values()), ())]]
        for row, cells in self.table.items():
            lines.append([row, *(_number(value) for value in cells.values())])
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([row.ljust(first), *map(str.rjust, cells, widths)]) for row, *cells in lines
        )

    def _save_data(self, path: Path, options: Options) -> None:
        settings = dataclasses.asdict(options)
        del settings["redis_url"], settings["results"], settings["trace"]
        document = {
            "title": self.title,
            "options": settings,
            "environment": {
                "server": self.redis,
                "system": f"{platform.system()} {platform.machine()}",
                "cores": os.cpu_count(),
                "python": platform.python_version(),
                **{name: version(name) for name in ("asynccache", "redis", "hiredis", "orjson")},
            },
            "table": self.table,
            "notes": self.notes,
            "figures": self.figures,
            "checks": self.checks,
            "rounds": self.rounds,
        }
        path.write_bytes(orjson.dumps(document, option=orjson.OPT_INDENT_2))

    def _save_chart(self, path: Path) -> None:
        from matplotlib.figure import Figure  # Imported late, to keep it out of the workers.

        figure = Figure(figsize=(10, 5), layout="constrained")
        axes = figure.subplots()
        axes.set_title(textwrap.fill(self.title, 100), loc="left", fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
        self.draw(axes)
        if axes.get_legend_handles_labels()[0]:
            figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, dpi=120)


def draw_origin_queries(
    axes: "Axes", rates: Mapping[str, Sequence[float]], step: float, since: str
) -> None:
    for row, values in rates.items():
        edges = [slot * step for slot in range(len(values) + 1)]
        axes.stairs(values, edges, label=row, linewidth=1.8, baseline=None)
    axes.set(xlabel=f"seconds since {since}", ylabel="origin queries a second", xlim=(0, None))
    top = axes.get_ylim()[1]
    axes.set_ylim(-top / 50, top)


def _number(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
