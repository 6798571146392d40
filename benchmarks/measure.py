"""Runs `cbns` as a user would, in a process of its own, and says on what machine."""

import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple


class Measured(NamedTuple):
    output: str
    seconds: float  # of the whole process, start-up included
    gigabytes: float  # peak resident memory


def cbns(*arguments: object) -> Measured:
    command = [Path(sys.executable).with_name("cbns"), *map(str, arguments)]
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"failed: cbns {' '.join(command[1:])}")
    unit = 1 if sys.platform == "darwin" else 1024
    return Measured(output, time.perf_counter() - started, usage.ru_maxrss * unit / 1e9)


def machine() -> str:
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "pyro-ppl"))
    threads = os.environ.get("OMP_NUM_THREADS", "all")
    return (
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, threads: {threads}; "
        f"Python {platform.python_version()}, {libraries}"
    )
