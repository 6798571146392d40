import json
import re
import shutil
import subprocess
import sys
from functools import partialmethod

import pytest
from flat_clevr import QUESTIONS, edit

import cbns

VAL = QUESTIONS.format("val")
SHORT = ("--programs", 6, "--parser-steps", 2, "--perception-steps", 2, "--guide", "variational-dropout")


@pytest.fixture
def on_val(clevr_folder, clevr_run):
    return clevr_folder, "--split", "val", "--model", clevr_run


def test_help_does_not_import_torch():
    code = (
        "import sys; from cbns.cli import main; main(['train', '--help']); sys.exit('torch' in sys.modules)"
    )
    assert (
        "--programs"
        in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    )


def test_generate_train_and_evaluate(cli, tmp_path):
    cli("generate", "shapes", "--out", tmp_path / "data", "--images", 64)
    options = (*SHORT, "--prior", "normal", "--guide", "mean-field")
    assert "6 programs" in cli("train", "cbns", tmp_path / "data", "--out", tmp_path / "run", *options)
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["options"]["prior"]["name"], record["options"]["guide"]["name"]) == (
        "normal",
        "mean-field",
    )
    assert record["training"]["random_layers"]["parser.weight"]["examples"] == 6
    printed = cli("evaluate", tmp_path / "data", "--split", "val", "--model", tmp_path / "run")
    assert "Scored 8 of 8" in printed and "inconclusive" in printed


@pytest.mark.slow
def test_a_shortened_demo_learns_and_shows_answers(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "cbns.cli.demo.generate", lambda name, **options: cbns.generate(name, **{"images": 2048} | options)
    )
    for method, steps in {
        cbns.CBNS: {"parser_steps": 150, "perception_steps": 60},
        cbns.ProbNMN: {"parser_steps": 300, "perception_steps": 400, "joint_steps": 2},
    }.items():
        monkeypatch.setattr(method, "fit", partialmethod(method.fit, **steps))
    printed = cli("demo", "--out", tmp_path)
    truth, answer = re.match(r"The shipped model.*truly (\w+).\nanswer +(\w+)\n", printed).groups()
    assert truth == answer and (tmp_path / "first-answer.png").exists()
    header, scores = printed.partition(" questions  ")[2].splitlines()[:2]
    accuracy = dict(zip(header.split(), (float(cell[:-1]) for cell in scores.split()[1:]), strict=True))
    assert min(accuracy["CBNS"], accuracy["Prob-NMN"]) > 97
    assert max(accuracy["majority"], accuracy["question-only"]) < 65
    assert "program     is(find[" in printed and "does not know 'purple'" in printed
    assert printed.split()[-1] == (tmp_path / "report.html").as_uri()
    assert "The answer is" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_finished_run_is_replaced_only_by_force(cli, refusal, clevr_folder, tmp_path):
    train = ("train", "cbns", clevr_folder, "--out", tmp_path / "run")
    cli(*train, *SHORT)
    before = (tmp_path / "run/run.json").read_bytes()
    assert "already holds a run" in refusal(*train, *SHORT)
    cli(*train, "--resume")
    assert (tmp_path / "run/run.json").read_bytes() == before
    cli(*train, *SHORT, "--seed", 1, "--force")
    assert (tmp_path / "run/run.json").read_bytes() != before
    assert len(list((tmp_path / "run").iterdir())) == 2


def test_ask_gives_the_line_that_predict_does(cli, on_val, clevr_folder, clevr_run):
    line = json.loads(cli("predict", *on_val, "--out", "-").splitlines()[0])
    ask = ("ask", clevr_folder / "images/val" / line["image"], line["question"], "--model", clevr_run)
    assert json.loads(cli(*ask, "--json")) | {"image": line["image"]} == line
    assert f"answer      {line['answer']}" in cli(*ask)


def test_no_question_is_dropped_in_silence(cli, on_val, clevr_folder, tmp_path):
    for split in ("train", "val"):
        (clevr_folder / f"images/{split}/CLEVR_{split}_000001.png").unlink()
        (clevr_folder / f"images/{split}/CLEVR_{split}_000002.png").write_text("not a picture")
    cli("predict", *on_val, "--out", tmp_path / "lines.jsonl")
    lines = [json.loads(line) for line in (tmp_path / "lines.jsonl").read_text().splitlines()]
    assert [line["question_index"] for line in lines] == list(range(12))
    assert [line["answer"] is None for line in lines] == [False] * 3 + [True] * 6 + [False] * 3
    assert "missing" in lines[3]["reason"] and "not an image" in lines[6]["reason"]
    scores = json.loads(cli("evaluate", *on_val, "--json"))
    assert (scores["scored"], scores["unusable"]) == (6, 6)
    assert "not use 6 of 72" in cli("train", "cbns", clevr_folder, "--out", tmp_path / "run", *SHORT)


def test_predictions_replace_only_earlier_predictions(cli, refusal, on_val, clevr_folder):
    for _ in range(2):
        cli("predict", *on_val, "--gold-scenes", "--out", clevr_folder / "answers.json")
    for file in (VAL, "scenes/CLEVR_val_scenes.json", "images/val/CLEVR_val_000000.png"):
        assert "would overwrite" in refusal("predict", *on_val, "--out", clevr_folder / file)


def test_predictions_spare_data_that_is_reached_by_a_link(refusal, on_val, clevr_folder, tmp_path):
    (clevr_folder / "scenes").symlink_to((clevr_folder / "scenes").rename(tmp_path / "elsewhere"))
    (tmp_path / "linked.json").hardlink_to(clevr_folder / VAL)
    for out in (clevr_folder / "scenes/CLEVR_val_scenes.json", tmp_path / "linked.json"):
        assert "would overwrite" in refusal("predict", *on_val, "--out", out)


def test_gold_scenes_need_no_images(cli, on_val, clevr_folder):
    shutil.rmtree(clevr_folder / "images")
    assert json.loads(cli("evaluate", *on_val, "--gold-scenes", "--json"))["accuracy"]["value"] == 1


def test_a_split_without_labels_is_for_predict(cli, refusal, on_val, clevr_folder):
    edit(clevr_folder, VAL, lambda question: (question.pop("answer"), question.pop("program")))
    shutil.rmtree(clevr_folder / "scenes")
    assert "use predict" in refusal("evaluate", *on_val)
    assert len(cli("predict", *on_val, "--out", "-").splitlines()) == 12


def test_malformed_json_is_named(refusal, on_val, clevr_folder):
    (clevr_folder / VAL).write_text('{"questions": [')
    assert "CLEVR_val_questions.json: malformed JSON" in refusal("evaluate", *on_val)


def test_an_unknown_operation_is_named(cli, refusal, on_val, clevr_folder, tmp_path):
    edit(clevr_folder, VAL, lambda question: question["program"][0].update(function="paint"))
    assert "unknown operation 'paint'" in cli("evaluate", *on_val)
    train = ("train", "cbns", clevr_folder, "--split", "val", "--out", tmp_path / "run")
    assert "unknown operation 'paint'" in refusal(*train)


def test_a_run_of_another_domain_is_named(refusal, clevr_folder, shapes_run):
    line = refusal("evaluate", clevr_folder, "--split", "val", "--model", shapes_run)
    assert str(shapes_run) in line and "'shapes'" in line and "'clevr'" in line


def test_a_newer_or_damaged_run_is_named(refusal, clevr_folder, clevr_run, tmp_path):
    run = shutil.copytree(clevr_run, tmp_path / "run")
    evaluate = ("evaluate", clevr_folder, "--split", "val", "--model", run)
    next(run.glob("*.safetensors")).write_bytes(b"cut")
    assert "the weights are damaged" in refusal(*evaluate)
    (run / "run.json").write_text('{"format": 99}')
    assert "run.json: format 99 is newer" in refusal(*evaluate)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (("--split", "tset"), "unknown split 'tset' (known: train, val)"),
        (("--draws", 0), "--draws"),
        (("--draws", 10**9), "draws must be from 1 to"),
        (("--device", "abacus"), "not available"),
        (("--model", "nowhere"), "nowhere: no such run"),
    ],
)
def test_a_mistaken_option_is_named(refusal, on_val, more, cause):
    assert cause in refusal("evaluate", *on_val, *more)


def test_ask_refuses_an_empty_question_and_a_missing_image(refusal, clevr_folder, clevr_run):
    assert "empty" in refusal(
        "ask", clevr_folder / "images/val/CLEVR_val_000000.png", " ? ", "--model", clevr_run
    )
    assert "gone.png: No such file" in refusal("ask", "gone.png", "Any cubes?", "--model", clevr_run)
