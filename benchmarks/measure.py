"""Runs `cbns` as a user would, in a process of its own, and prints what was found and on what machine."""

import os
import platform
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from importlib.metadata import version
from itertools import chain
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    output: str
    seconds: float  # of the whole process, start-up included
    gigabytes: float  # peak resident memory
    core_seconds: float


def cbns(*arguments: object) -> Measured:
    return run(Path(sys.executable).with_name("cbns"), *arguments)


def run(*parts: object) -> Measured:
    command = list(map(str, parts))
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    unit = 1 if sys.platform == "darwin" else 1024
    taken = time.perf_counter() - started
    return Measured(output, taken, usage.ru_maxrss * unit / 1e9, usage.ru_utime + usage.ru_stime)


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def spread(values: Sequence[float]) -> str:
    """The median, the least and the most."""
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def side_by_side(title: str, works: dict[str, Callable[[], object]], repeats: int) -> None:
    """Times two pieces of work in turn, and prints how many times as long the first takes."""
    first, second = zip(*([seconds(work) for work in works.values()] for _ in range(repeats)), strict=True)
    times = ", ".join(f"{name} {spread(taken)} s" for name, taken in zip(works, (first, second), strict=True))
    print(f"{title}: {times}; ratio {statistics.median(first) / statistics.median(second):.3g}", flush=True)


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """Each line is shown as soon as it is made."""
    for line in chain([header, ["---"] * len(header)], lines):
        print(f"| {' | '.join(map(str, line))} |".replace("|  |", "| |"), flush=True)
    print()


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "pyro-ppl"))
    threads = os.environ.get("OMP_NUM_THREADS", "all")
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, threads: {threads}; "
        f"Python {platform.python_version()}, {libraries}"
    )
