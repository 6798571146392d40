"""One writer at a time, for runs, prediction files and reports."""

import multiprocessing
import os
import random
import signal
import sys
import time

import pytest
import torch
from full_disk import disk_with_room_for
from new_method import BagOfWords

import cbns
from cbns import InputError
from cbns.domains.data.writing import sole_writer
from cbns.inference.distributed import choose_device

forking = pytest.mark.skipif(sys.platform != "linux", reason="it forks")


@pytest.fixture(scope="module")
def two_models(shapes):
    few = shapes["train"][::64]
    return [BagOfWords(few.domain, device="cpu").fit(few, seed=seed, perception_steps=1) for seed in (0, 1)]


def started(work, *arguments):
    (process := multiprocessing.get_context("fork").Process(target=work, args=arguments)).start()
    return process


@forking
def test_of_two_writers_at_once_one_is_refused_and_the_run_is_the_others(two_models, tmp_path):
    def save(model, folder, barrier):
        barrier.wait()
        try:
            model.save(folder)
        except InputError:
            os._exit(2)

    for pair in range(20):
        folder, barrier = tmp_path / str(pair), multiprocessing.get_context("fork").Barrier(2)
        writers = [started(save, model, folder, barrier) for model in two_models]
        codes = [writer.join(60) or writer.exitcode for writer in writers]
        assert sorted(codes) == [0, 2]
        assert BagOfWords.load(folder).layers().equals(two_models[codes.index(0)].layers())


@forking
def test_a_writer_that_is_killed_at_any_moment_leaves_a_whole_run_and_no_lock(two_models, tmp_path):
    def save_until_killed(under_way):
        for model in two_models * 1000:
            model.save(tmp_path, force=True)
            under_way.set()

    rng, tables = random.Random(0), [model.layers() for model in two_models]
    for _ in range(20):
        writer = started(save_until_killed, under_way := multiprocessing.get_context("fork").Event())
        assert under_way.wait(60)
        time.sleep(rng.uniform(0, 0.03))
        writer.kill()
        assert (writer.join(60) or writer.exitcode) == -signal.SIGKILL
        assert any(map(BagOfWords.load(tmp_path).layers().equals, tables))
    two_models[0].save(tmp_path, force=True)
    assert len(list(tmp_path.iterdir())) == 2


def test_each_command_refuses_what_another_is_writing(refusal, shapes_folder, shapes_run, tmp_path):
    out, on_val = tmp_path / "out", ("--split", "val", "--out", tmp_path / "out")
    with sole_writer(out):
        for command in (
            ("train", "cbns", shapes_folder, "--out", out, "--force"),
            ("refit", shapes_run, shapes_folder, "--out", out),
            ("compare", shapes_run, "--data", shapes_folder, *on_val),
        ):
            assert f"{out}: another process is writing it" in refusal(*command)
    with sole_writer(out, is_folder=False):
        assert "another process" in refusal(
            "predict", shapes_folder, "--model", shapes_run, *on_val, "--resume"
        )
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("lacking", ["report.html", "ours.nc"])
def test_a_report_that_meets_a_full_disk_names_the_file_and_can_be_written_again(
    two_models, shapes, tmp_path, lacking
):
    comparison = cbns.compare({"ours": two_models[0].predict(shapes["train"], draws=600)})
    size = (comparison.save(tmp_path / "whole").parent / lacking).stat().st_size
    with disk_with_room_for(size - 1), pytest.raises(OSError, match=lacking):
        comparison.save(tmp_path / "cut")
    assert (comparison.save(tmp_path / "cut").parent / lacking).stat().st_size == size


def test_a_plot_that_meets_a_full_disk_names_the_file(cli, refusal, clevr_original, tmp_path):
    ask = (
        "ask",
        clevr_original / "images/val/CLEVR_val_000000.png",
        "Any cubes?",
        "--plot",
        tmp_path / "why.png",
    )
    with disk_with_room_for(3000):
        assert str(tmp_path / "why.png") in refusal(*ask, "--draws", 2)
    cli(*ask, "--draws", 2)
    assert (tmp_path / "why.png").stat().st_size > 3000


def test_more_processes_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.raises(InputError, match="2 processes cannot share 1 GPU"):
        choose_device(None)
    assert choose_device("cpu").type == "cpu"


def test_a_data_folder_has_one_writer(tmp_path, refusal):
    with sole_writer(tmp_path / "data"):
        assert "another process" in refusal("generate", "shapes", "--images", 64, "--out", tmp_path / "data")


def test_a_link_has_the_lock_of_its_file(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "lines")
    first, second = (sole_writer(tmp_path / name, is_folder=False) for name in ("lines", "link"))
    with first, pytest.raises(cbns.InputError, match="another process"), second:
        pass
