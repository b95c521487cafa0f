"""The command line."""

import argparse
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from redis.connection import parse_url


class BadInput(Exception):
    """An option or a file that a benchmark cannot use."""


@dataclass(frozen=True)
class Options:
    redis_url: str | None = field(repr=False)
    results: Path
    processes: int
    origin_ms: float
    rounds: int | None
    only: Sequence[str]
    through: Sequence[str]
    peers: Sequence[str]
    seed: int
    callers: int
    valid_ids: int
    queries: int
    keys: int
    ttl: float
    jitter: float
    rate: int
    down_for: float
    trace: Path | None
    trace_format: str | None
    accesses: int
    writes: float

    @property
    def origin_seconds(self) -> float:
        return self.origin_ms / 1000


def choose(names: Iterable[str], wanted: Sequence[str]) -> list[str]:
    """The names that `wanted` gives whole, or else in part. With nothing wanted, all of them."""
    spelt = {name: _spelling(name) for name in names}
    chosen = set()
    for word in map(_spelling, wanted):
        found = [name for name in spelt if word == spelt[name]]
        if not (found := found or [name for name in spelt if word in spelt[name]]):
            raise BadInput(f"nothing is called {word!r}; choose from {', '.join(spelt.values())}")
        chosen.update(found)
    return [name for name in spelt if name in chosen or not wanted]


def _spelling(name: str) -> str:
    """A name as it is typed: "hits, 1,000 keys" is hits-1000-keys."""
    return "-".join(re.findall(r"[\w.]+", name.lower().replace(",", "")))


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)\S*(?=@)|(?<=password=)[^&\s]*", "***", text)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {without_passwords(message)} (see --help)\n")


def _between(kind: type[int] | type[float], low: float, high: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"must be {noun} from {low:,} to {high:,}, not {text!r}")

    return convert


def _url(text: str) -> str:
    try:
        parse_url(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            "must be a redis://, rediss:// or unix:// URL, with any password percent-encoded"
        ) from None
    return text


def parse(command: str, benchmarks: Sequence[str]) -> tuple[list[str], Options]:
    """The benchmarks to run, and their options."""
    parser = _Parser(prog=command, allow_abbrev=False)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join(benchmarks)} (default: all that need no trace)",
    )
    parser.add_argument(
        "--redis-url",
        type=_url,
        metavar="URL",
        help="use this server, under a namespace that is removed afterwards; it is never flushed, "
        "and a benchmark that breaks or flushes a server starts its own",
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "results",
        metavar="DIR",
        help="where JSON and charts go (default: benchmarks/results)",
    )
    parser.add_argument(
        "--rounds",
        type=_between(int, 1, 100),
        metavar="N",
        help="measurements of each row (default: 3 to 7 of a timing, 1 of a count)",
    )
    for flag, meaning in [
        ("--only", "operations, speeds, storm, writes: the cases to measure"),
        ("--through", "operations: the interfaces to measure"),
        ("--peers", "speeds, races, pages, replay, writes, threads: the libraries to measure"),
    ]:
        parser.add_argument(
            flag,
            type=lambda text: text.split(","),
            default=(),
            metavar="A,B",
            help=f"{meaning}, by name or part of one, with hyphens for spaces (default: all)",
        )
    parser.add_argument(
        "--trace",
        type=Path,
        metavar="FILE",
        help="replay: a file of keys in their order of access, which may be .xz, .gz or .bz2",
    )
    parser.add_argument(
        "--trace-format",
        choices=["text", "int32"],
        help="a key on each line, or big-endian 32-bit keys (default: int32 for .trace and .bin)",
    )
    numbers: list[tuple[str, type[int] | type[float], float, float, float, str]] = [
        ("--processes", int, 4, 1, 64, "worker processes; hits always uses one"),
        ("--origin-ms", float, 50, 1, 2_000, "origin latency; penetration and replay always use 1"),
        ("--seed", int, 1, 0, 2**32, "fixes the order of rows and the ids that are asked for"),
        ("--callers", int, 10_000, 1, 200_000, "storm: concurrent callers in all"),
        ("--valid-ids", int, 1_000_000, 1_000, 10_000_000, "penetration: ids that exist"),
        ("--queries", int, 100_000, 1_000, 10_000_000, "penetration: queries per row and round"),
        ("--keys", int, 10_000, 100, 100_000, "expiry, outage: cached keys"),
        ("--ttl", float, 12, 2, 120, "expiry: lifetime of the keys, in seconds"),
        ("--jitter", float, 0.5, 0.05, 0.9, "expiry: share of the lifetime that jitter may cut"),
        ("--rate", int, 10_000, 100, 100_000, "outage: requests a second in all"),
        ("--down-for", float, 5, 1, 60, "outage: seconds for which Redis is dead"),
        ("--accesses", int, 100_000, 1, 20_000_000, "replay: the most to take from the trace"),
        ("--writes", float, 0.01, 0, 1, "replay: share of the accesses that become writes"),
    ]
    for flag, kind, default, low, high, meaning in numbers:
        parser.add_argument(
            flag,
            type=_between(kind, low, high),
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default:,})",
        )

    values = vars(parser.parse_intermixed_args())
    names = values.pop("names")
    options = Options(**values)
    if not names:
        usual = [name for name in benchmarks if name != "replay"]
        names = ["replay"] if options.trace else usual
    for name in names:
        if name not in benchmarks:
            parser.error(f"no benchmark is called {name!r}; choose from {', '.join(benchmarks)}")
    if "storm" in names and options.callers < options.processes:
        parser.error("--callers must be at least --processes")
    try:
        options.results.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"argument --results: {error}")
    return names, options
