"""Real processes, which talk over loopback."""

import subprocess
import sys

import joblib
import pytest
import torch

import cbns
from cbns.domains.data.batch import Batch, Objects
from cbns.inference.distributed import ProcessGroup
from cbns.runs.record import read_record, read_weights


def weights(folder):
    return read_weights(folder, read_record(folder))


@pytest.mark.slow
def test_two_processes_under_torchrun_train_the_weights_of_one(cli, tmp_path):
    cbns.generate("shapes", images=63, out=tmp_path / "data")  # an odd batch, so that the shares differ
    train = [
        "train",
        "cbns",
        tmp_path / "data",
        "--device",
        "cpu",
        "--parser-steps",
        3,
        "--perception-steps",
        4,
    ]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", 2, "--rdzv-backend", "c10d"]
    torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "cbns"]
    command = [sys.executable, *torchrun, *train, "--out", tmp_path / "two"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout.count("Saved the run")) == (0, 1), done.stderr
    cli(*train, "--out", tmp_path / "one")
    one, two = weights(tmp_path / "one"), weights(tmp_path / "two")
    # The KL is most of this loss, so it would show if each process had added its own.
    torch.testing.assert_close(two["losses.perception"], one["losses.perception"], rtol=1e-4, atol=0)
    for name in one:
        assert (two[name] - one[name]).float().nan_to_num().abs().mean() < 1e-3, name


def test_the_shares_of_a_batch_weigh_each_row_as_the_whole_does():
    objects = Objects(*(torch.arange(5) for _ in range(4)))
    image_of = torch.tensor([0, 3, 3, 1, 4, 2, 0])
    whole = Batch(
        images=torch.arange(5).byte().view(5, 1, 1, 1).expand(5, 3, 1, 1),
        objects=objects,
        programs=image_of[:, None],
        image_of=image_of,
        searched=3,
        total_images=50,
        total_questions=700,
    )
    shares = [ProcessGroup(rank, 2).share(whole) for rank in (0, 1)]
    assert [share.searched for share in shares] == [2, 1] and sum(share.questions for share in shares) == 7
    for share in shares:
        images = share.images[:, 0, 0, 0].long()
        assert torch.equal(images[share.image_of], share.programs[:, 0])
        assert torch.equal(share.objects.exists, images)
        assert (share.total_images / share.scenes / 2, share.total_questions / share.questions / 2) == (
            10,
            100,
        )


def test_distributed_training_needs_torchrun(shapes):
    with pytest.raises(cbns.InputError, match="torchrun"):
        cbns.CBNS(shapes.domain).fit(shapes["train"], distributed=True)


@pytest.mark.parametrize("gold", [[], ["--gold-scenes"]])
@pytest.mark.slow
def test_shards_in_two_workers_give_the_lines_of_one(cli, monkeypatch, clevr_folder, clevr_run, gold):
    monkeypatch.setattr("cbns.inference.predictive.batches.SHARD", 3)
    monkeypatch.chdir(clevr_folder)  # the workers may be older, and in another folder
    predict = ("predict", ".", "--split", "val", "--model", clevr_run, "--out", "-", *gold)
    assert cli(*predict, "--jobs", 2) == cli(*predict)


def test_workers_share_the_batches_of_the_last_shard_and_no_call_meets_anothers_model(shapes, monkeypatch):
    monkeypatch.setattr("cbns.inference.predictive.batches.SHARD", 12)
    monkeypatch.setattr("cbns.inference.predictive.programs._RUNS_AT_ONCE", 200)  # 4 questions to a batch
    asked, steps = shapes["val"][:680:20], {"parser_steps": 1, "perception_steps": 1}
    for seed in range(2):
        model = cbns.MLE(shapes.domain).fit(shapes["train"][::128], seed=seed, **steps)
        with joblib.parallel_config("threading"):
            shared = model.predict(asked, draws=5, jobs=2)
        assert shared.to_frame().equals(model.predict(asked, draws=5).to_frame())


@pytest.mark.slow
def test_a_sweep_in_two_workers_makes_the_runs_that_fit_does(cli, clevr_folder, clevr, tmp_path):
    steps = {"programs": 8, "parser_steps": 2, "perception_steps": 1, "joint_steps": 1}
    flags = [part for name, value in steps.items() for part in (f"--{name.replace('_', '-')}", value)]
    sweep = (
        "sweep",
        "cbns",
        clevr_folder,
        "--out",
        tmp_path / "runs",
        "--seeds",
        2,
        "--device",
        "cpu",
        *flags,
    )
    cli(*sweep, "--prior", "laplace", "--guide", "mean-field", "--guide", "point", "--jobs", 2)
    assert len(list((tmp_path / "runs").iterdir())) == 4
    alone = cbns.CBNS(clevr.domain, prior="laplace", guide="point", device="cpu")
    alone.fit(clevr["train"], seed=1, **steps, out=tmp_path / "alone")
    swept = weights(tmp_path / "runs/laplace-point-seed-1")
    torch.testing.assert_close(swept, weights(tmp_path / "alone"), atol=1e-3, rtol=0)


def test_a_sweep_refuses_a_bad_pair_before_it_trains(shapes, tmp_path):
    with pytest.raises(cbns.InputError, match="log-uniform"):
        cbns.sweep(cbns.CBNS, shapes["train"], priors=["normal", "log-uniform"], guides="point", out=tmp_path)
    with pytest.raises(cbns.InputError, match="in a sweep 'prior'"):
        cbns.sweep(cbns.MAC, shapes["train"], priors=["normal"], out=tmp_path)
    assert not any(tmp_path.iterdir())
