"""Starts joblib's workers early, as each takes seconds to import torch."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting_workers(jobs: int) -> Iterator[None]:
    """They start during the block. The next call of joblib with as many `jobs` finds them ready."""
    if jobs in (0, 1):
        yield
        return
    from joblib import Parallel, delayed, effective_n_jobs

    started = Parallel(jobs, return_as="generator")(delayed(_ready)() for _ in range(effective_n_jobs(jobs)))
    try:
        yield
    finally:
        list(started)


def _ready() -> None:
    import cbns.estimator  # noqa: F401
