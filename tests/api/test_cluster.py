"""A real Dask cluster on loopback."""

import json
from collections import defaultdict
from functools import partial

import joblib
import pytest
import torch

import cbns
from cbns.runs.record import read_record, read_weights


@pytest.fixture
def one_thread():
    """As a worker has, so that the rounding is the same."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def on_cluster(tmp_path):
    """Gives a call's result, and for each of its "runs" or "shards" what one process after another did."""
    from distributed import Client, LocalCluster  # slow to import

    def run(kind, call, kill):
        client.wait_for_workers(2, timeout=120)
        (notes := tmp_path / f"{kind}.jsonl").write_text("")
        if kill:
            (tmp_path / f"{kind}.kill").touch()
        with joblib.parallel_config("dask"):
            returned = call()
        tasks = defaultdict(dict)
        for process, task, done in map(json.loads, notes.read_text().splitlines()):
            tasks[task].setdefault(process, []).append(done)
        return returned, [list(processes.values()) for processes in tasks.values()]

    cluster = LocalCluster(
        n_workers=2,
        threads_per_worker=2,  # as Dask's own default has on a larger machine
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # its health page is served even so
        memory_limit=0,
        local_directory=tmp_path,
        preload=["mortal_worker"],
        env={"CBNS_TEST_WORKERS": str(tmp_path), "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
    )
    with cluster, Client(cluster) as client:
        yield run


def weights(out):
    return {run.name: read_weights(run, read_record(run)) for run in out.iterdir()}


@pytest.mark.slow
def test_a_cluster_gives_the_results_of_one_process_even_if_a_worker_is_killed(
    one_thread, on_cluster, shapes, tmp_path, monkeypatch
):
    """One test, as xdist might give each of several a cluster of its own."""
    method = partial(cbns.CBNS, guide="variational-dropout", parts={"answer_loss": False}, device="cpu")
    sweep = partial(cbns.sweep, method, shapes["train"][::128], seeds=3, parser_steps=12, perception_steps=2)
    (alone,) = sweep(jobs=1, out=tmp_path / "alone").values()
    fits, runs = on_cluster("runs", partial(sweep, out=tmp_path / "cluster"), kill=True)
    torch.testing.assert_close(weights(tmp_path / "cluster"), weights(tmp_path / "alone"), atol=0, rtol=0)
    whole = ["parser 10", "parser 12", "perception 2"]
    # One run was cut off with its lock held, and another process went on from the checkpoint.
    assert sorted(runs) == [[whole[:1], whole[1:]], [whole], [whole]]

    monkeypatch.setattr("cbns.inference.predictive.batches.SHARD", 4)
    (swept,), asked = fits.values(), shapes["val"][:32]
    expected = alone[2].predict(asked, draws=10)
    whole = [1, 2, 3, 4]
    for kill in (False, True):  # a shard that is cut off is begun again
        result, shards = on_cluster("shards", partial(swept[2].predict, asked, draws=10, jobs=-1), kill)
        assert result.to_frame().equals(expected.to_frame()) and result.distance_from(expected) == 0
        assert len(shards) == 8 and shards.count([[1], whole]) == kill
