"""Kills, full disks, NaN, and input past the limits."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from itertools import count

import pyro
import pytest
import torch
from full_disk import disk_with_room_for
from tqdm import tqdm

import cbns
from cbns.cli import main
from cbns.cli.prediction_lines import lines_after
from cbns.inference.predictive import posterior
from cbns.models.parser_losses import composed
from cbns.runs.record import read_record

STEPS = (
    "--guide",
    "variational-dropout",
    "--programs",
    8,
    "--parser-steps",
    30,
    "--perception-steps",
    2,
    "--joint-steps",
    2,
    "--device",
    "cpu",
)

# It is killed between writing its second weights and writing the record that names them.
KILLED = """
import os, signal, sys
from cbns import cli
from cbns.inference import svi as training
from cbns.runs import files
training.CHECKPOINT_SECONDS, write, writes = 0, files.write_whole, []
def dying(path, content):
    writes.append(path)
    if len(writes) == 4:
        path.with_name(".partial").write_bytes(content[:100])
        os.kill(os.getpid(), signal.SIGKILL)
    write(path, content)
files.write_whole = dying
cli.main(sys.argv[1:])
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Data, and the weights that an unbroken run ends with."""
    root = tmp_path_factory.mktemp("faults")
    cbns.generate("shapes", images=64, out=root / "data")
    assert not main(list(map(str, ("train", "cbns", root / "data", *STEPS, "--out", root / "run"))))
    return root / "data", read_record(root / "run").weights


@pytest.mark.slow
def test_training_that_is_killed_and_then_meets_a_full_disk_ends_as_an_unbroken_run(
    small, cli, capsys, tmp_path
):
    (data, unbroken), run = small, tmp_path / "run"
    train = list(map(str, ("train", "cbns", data, *STEPS, "--out", run)))
    assert (
        subprocess.run([sys.executable, "-c", KILLED, *train], capture_output=True).returncode
        == -signal.SIGKILL
    )
    assert cbns.CBNS.load(run)._state.training.random_layers["parser.weight"].steps_done == 10
    with disk_with_room_for(500_000):
        assert main([*train, "--resume"]) == 2
    assert f"cbns: {run}" in capsys.readouterr().err
    assert cbns.CBNS.load(run)._state.training.random_layers["parser.weight"].steps_done == 10
    cli(*train, "--resume")
    assert sorted(path.name for path in run.iterdir()) == ["run.json", unbroken]


@pytest.mark.parametrize("where", ["loss", "gradient", "weights"])
def test_nan_stops_training_at_the_last_good_checkpoint(small, cli, capsys, monkeypatch, tmp_path, where):
    (data, unbroken), steps = small, count()  # the model is tried out before step 1

    def spoiled(model, terms, batch):
        spoil, bias = next(steps) == 24, model.parser.head.bias
        if spoil and where == "weights":
            bias.data.fill_(torch.nan)
        composed(model, terms, batch)
        if spoil and where != "weights":
            pyro.factor(
                "spoiled", (0 * bias.sum()).sqrt() if where == "gradient" else torch.tensor(torch.nan)
            )

    train = list(map(str, ("train", "cbns", data, *STEPS, "--out", tmp_path)))
    with monkeypatch.context() as patch:
        patch.setattr("cbns.inference.stages.cbns.composed", spoiled)
        assert main(train) == 2
    assert (
        "not finite in step 24 of parser, so the run is kept as it was after step 20"
        in capsys.readouterr().err
    )
    cli(*train, "--resume")
    assert read_record(tmp_path).weights == unbroken


@pytest.mark.parametrize("form", [[], ["--answers-only"]])
def test_predictions_cut_anywhere_are_resumed_to_the_same_file(
    cli, monkeypatch, shapes_folder, shapes_run, tmp_path, form
):
    monkeypatch.setattr("cbns.inference.predictive.batches.SHARD", 70)
    out = tmp_path / "answers"
    predict = (
        "predict",
        shapes_folder,
        "--split",
        "val",
        "--model",
        shapes_run,
        "--draws",
        5,
        "--out",
        out,
        *form,
    )
    cli(*predict, "--resume")
    whole = out.read_bytes()
    for kept in (0, 2, len(whole) * 2 // 3, len(whole)):
        out.write_bytes(whole[:kept])
        cli(*predict, "--resume")
        assert out.read_bytes() == whole


def test_resuming_never_overwrites_another_file(refusal, shapes_folder, shapes_run, tmp_path):
    (notes := tmp_path / "notes").write_text("one line, with no end")
    assert "line 1 is from other" in refusal(
        "predict",
        shapes_folder,
        "--split",
        "val",
        "--model",
        shapes_run,
        "--out",
        notes,
        "--resume",
        "--draws",
        1,
    )
    assert notes.read_text() == "one line, with no end"


def test_nan_at_once_in_a_later_stage_leaves_the_earlier_ones_usable(shapes, tmp_path):
    train, steps = shapes["train"][::32], {"parser_steps": 2, "perception_steps": 2, "out": tmp_path}
    for stage in (1, 2):
        cbns.ProbNMN(shapes.domain).fit(train, stage=stage, **steps)
    before = read_record(tmp_path)
    with pytest.raises(cbns.InputError, match="not finite in step 1 of joint-training"):
        cbns.ProbNMN(shapes.domain, answer_weight=1e38).fit(train, stage=3, joint_steps=2, out=tmp_path)
    assert read_record(tmp_path) == before


def test_a_full_disk_keeps_the_lines_and_other_options_are_refused(
    cli, refusal, shapes_folder, shapes_run, tmp_path
):
    out = tmp_path / "answers"
    predict = ("predict", shapes_folder, "--split", "val", "--model", shapes_run, "--draws", 5, "--out", out)
    with disk_with_room_for(50_000):
        assert str(out) in refusal(*predict)
    assert "other questions, options or weights" in refusal(*predict, "--resume", "--draws", 6)
    assert out.stat().st_size == 50_000
    cli(*predict, "--resume")
    assert out.read_text() == cli(*predict, "--out", "-")


CAPPED = """
import json, resource, sys
from cbns.cli import main
from cbns.cli.prediction_lines import lines_after
import cbns.methods.cbns, cbns.analysis.evaluation
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 400_000_000, -1))
print([main(arguments) for arguments in json.loads(sys.argv[1])])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.slow
def test_input_past_the_limits_is_refused_under_a_cap_on_memory(clevr_folder, tmp_path):
    scene, step = {"function": "scene"}, lambda name, *inputs: {"function": name, "inputs": inputs}
    programs = {
        "long": [scene, *({**step("filter_size", n), "value_inputs": ["large"]} for n in range(50_000))],
        "doubling": [scene, *(step("union", n, n) for n in range(38))],  # 2 ** 38 steps, once written out
    }
    evaluate, commands = ["evaluate", str(clevr_folder), "--split", "val", "--device", "cpu"], []
    for name, nodes in programs.items():
        asked = {
            "question": "How many?",
            "image_index": 0,
            "answer": 1,
            "program": [*nodes, step("count", len(nodes) - 1)],
        }
        (tmp_path / name).write_text(json.dumps([asked]))
        commands.append([*evaluate, "--questions", str(tmp_path / name)])
    (tmp_path / "deep").write_text('[{"question": "How many?", "image_index": 0, "program": ' + "[" * 10**6)
    commands += [
        [*evaluate, "--questions", str(tmp_path / "deep")],
        [*evaluate, "--draws", str(10**12)],
        [*evaluate, "--gold-scenes"],
    ]
    crowded = json.loads((path := clevr_folder / "scenes/CLEVR_val_scenes.json").read_text())
    crowded["scenes"][0]["objects"] *= 20_000
    path.write_text(json.dumps(crowded))
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, json.dumps(commands)], capture_output=True, text=True, timeout=120
    )
    causes = ("limit of 40 steps", "limit of 40 steps", "malformed JSON", "draws must be", "the limit is 24")
    assert done.stdout.strip() == str([2] * 5), done.stderr
    assert all(cause in line for cause, line in zip(causes, done.stderr.splitlines(), strict=True)), (
        done.stderr
    )


@pytest.mark.slow
def test_a_proxy_that_refuses_a_backbone_gives_one_line(shapes_folder, tmp_path):
    def refuse():
        while True:
            with proxy.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        threading.Thread(target=refuse, daemon=True).start()
        address = f"127.0.0.1:{proxy.getsockname()[1]}"
        hub = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"https://{address}", "HF_HUB_OFFLINE": "0"}
        command = ["train", "mle", shapes_folder, "--backbone", "someone/resnet", "--out", tmp_path / "run"]
        ended = subprocess.run(
            [sys.executable, "-m", "cbns", *command],
            env=os.environ | hub | {"https_proxy": f"http://{address}", "no_proxy": ""},
            capture_output=True,
            text=True,
        )
    [line] = ended.stderr.splitlines()
    assert ended.returncode == 2 and "someone/resnet: the backbone could not be loaded" in line


def test_very_many_draws_show_progress(shapes, shapes_model, monkeypatch, capsys):
    monkeypatch.setattr(posterior, "tqdm", lambda *given, **named: tqdm(*given, **named | {"delay": 0}))
    shapes_model.predict(shapes["val"][:1], draws=1000)
    assert "drawing" in capsys.readouterr().err


def test_a_line_that_was_rounded_otherwise_is_still_this_runs(tmp_path):
    lines = ['{"answer": "3", "confidence": 0.51234567}\n', '{"answer": "2", "confidence": 1e-05}\n']
    (path := tmp_path / "lines").write_text(lines[0].replace("567", "571") + lines[1][:-5])
    assert list(lines_after(path, [None] * 2, lambda split: iter(lines))) == lines[1:]
    for other in ('{"answer": "4", "confidence": 0.51234567}\n', '{"answer": "3", "confidence": 0.513}\n'):
        path.write_text(other)
        with pytest.raises(cbns.InputError, match="line 1 is from other"):
            lines_after(path, [None] * 2, lambda split: iter(lines))
