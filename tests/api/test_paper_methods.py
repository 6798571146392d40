"""CBNS's parts and its baselines, through the commands and verbs that every method has."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import flat_clevr
import pytest
import torch
from pyro.infer import Predictive

import cbns
from cbns.cli.options import METHODS
from cbns.domains.data.images import GivenImages
from cbns.inference.config import FitOptions
from cbns.inference.predictive import paper_scores as candidates
from cbns.inference.stages import selection as program_selection
from cbns.models.perception.slots import foveated
from cbns.runs.record import read_record

SHORT = {"parser_steps": 3, "perception_steps": 2, "joint_steps": 2}
SMALL_PAPER = {"preset": "paper", "parts": {"published_size": False}}
STORED = Path(__file__).parents[1] / "stored"


def weights(model):
    return model._networks.state_dict()


def same_weights(first, second):
    return all(torch.equal(tensor, weights(second)[name]) for name, tensor in weights(first).items())


@pytest.mark.slow
def test_every_baseline_is_trained_evaluated_and_compared_by_the_same_commands(clevr_original, tmp_path, cli):
    names = [name for name in METHODS if "nmn" not in name]
    for name in names:
        steps = [] if "mac" in name else ["--parser-steps", 2, "--joint-steps", 2]
        steps += ["--guide", "variational-dropout"] if name == "cbns-cl" else []  # its report would be slow
        cli(
            "train",
            name,
            clevr_original,
            "--out",
            tmp_path / name,
            "--programs",
            9,
            "--perception-steps",
            2,
            *steps,
        )
        asked = (clevr_original, "--split", "val", "--model", tmp_path / name, "--draws", 4)
        lines = [json.loads(line) for line in cli("predict", *asked, "--out", "-").splitlines()]
        assert len(lines) == 12 and all(0 <= line["confidence"] <= 1 for line in lines)
        assert all(
            (line["paper_score"] is None) == (line["program"] == "") == ("mac" in name) for line in lines
        )
        if name in ("ns-cl", "mac-pu"):
            assert json.loads(cli("evaluate", *asked, "--json"))["scored"] == 12
    some = [tmp_path / name for name in ("cbns-cl", "mac-edl")]
    printed = cli(
        "compare", *some, "--data", clevr_original, "--split", "val", "--draws", 4, "--out", tmp_path / "out"
    )
    assert (
        "object positions" in printed
        and "No checks: this method has no programs" in (tmp_path / "out/report.html").read_text()
    )


@pytest.mark.slow
def test_the_concept_learner_reads_nothing_of_a_scene_but_its_centres(clevr, clevr_folder):
    def strip(scene):
        scene["objects"] = [{"pixel_coords": thing["pixel_coords"][:2]} for thing in scene["objects"]]
        del scene["relationships"]

    flat_clevr.edit(clevr_folder, flat_clevr.SCENES.format("train"), strip)
    first, second = (
        cbns.CBNSCL(clevr.domain, guide="variational-dropout").fit(data["train"], programs=9, **SHORT)
        for data in (clevr, cbns.load(clevr_folder))
    )
    assert same_weights(first, second)
    assert (first.supervision.perception, first.supervision.parser_scenes) == (
        "positions and answers",
        "perceived",
    )
    refitted = second.refit(clevr["train"], prior="normal", steps=2, examples=6)
    assert refitted.layers()["examples"]["perception"] == 6


@pytest.mark.slow
def test_the_concept_learner_learns_colours_from_answers_and_predicts_from_pixels(clevr, clevr_folder):
    model = cbns.CBNSCL(clevr.domain, guide="variational-dropout").fit(
        clevr["train"], parser_steps=60, perception_steps=100
    )
    shutil.rmtree(clevr_folder / "scenes")
    frame = model.predict(cbns.load(clevr_folder)["val"]).to_frame()
    assert frame["correct"][~frame["question"].str.contains("shape")].all()
    assert model.evaluate(clevr["val"], draws=4).objects.attributes["color"].value == 1
    batch = model.batch(clevr["val"][:6], observe=False)
    for parallel in (True, False):
        drawn = Predictive(model.model, guide=model.guide, num_samples=12, parallel=parallel)(batch)
        assert set(drawn["view"].flatten().tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("method", "options", "update"), [("CBNS", SMALL_PAPER, 4), ("NSVQA", SMALL_PAPER, 6), ("MACEDL", {}, 1)]
)
def test_an_interrupted_stage_ends_as_an_unbroken_one(
    shapes, tmp_path, interrupt_at, method, options, update
):
    kind, train = getattr(cbns, method), shapes["train"][::32]
    steps = (
        {"perception_steps": 2}
        if "MAC" in method
        else SHORT | {"programs": 5, "perception_steps": 6 if update == 4 else 2}
    )
    whole = kind(shapes.domain, **options).fit(train, **steps)
    interrupt_at(update)
    with pytest.raises(KeyboardInterrupt):
        kind(shapes.domain, **options).fit(train, **steps, out=tmp_path)
    assert not read_record(tmp_path).training.finished
    kind(shapes.domain, **options).fit(train, **steps, out=tmp_path, resume=True)
    assert same_weights(whole, kind.load(tmp_path))


@pytest.mark.slow
def test_answers_teach_the_parser_a_word_that_no_labelled_question_has(clevr, tmp_path):
    train = clevr["train"]
    reworded = [replace(q, text=q.text.replace("green", "emerald"), read_program=None) for q in train]
    train = replace(train, questions=[*train, *reworded], images=GivenImages({}))
    model = cbns.CBNS(clevr.domain, guide="variational-dropout").fit(train, parser_steps=40, joint_steps=40)
    [(program, _)] = model.parse("What shape is the emerald thing?", width=1)
    assert program == "scene.filter_color[green].unique.query_shape"
    assert model.supervision.parser_scenes == "given"
    assert not model.suggest(train, count=50)["unknown_words"].any()

    cbns.CBNS(clevr.domain, guide="variational-dropout").fit(
        train, parser_steps=1, joint_steps=1, out=tmp_path
    )
    untaught = cbns.CBNS.load(tmp_path).predict(train[-len(reworded) :], gold_scenes=True, draws=2)
    assert {
        prediction.abstain and "'emerald'" in prediction.reason
        for prediction in untaught
        if "emerald" in prediction.question
    } == {True}

    without = cbns.CBNS(clevr.domain, parts={"answer_loss": False}).fit(train, parser_steps=1)
    suggested = without.suggest(train, count=50)
    assert suggested["unknown_words"].tolist() == ["emerald"] * 3 and suggested["question"].nunique() == 3
    assert [train[row].text for row in suggested.index] == suggested["question"].tolist()


def test_a_split_can_keep_some_of_its_programs(clevr):
    assert [row for row, q in enumerate(clevr["train"].with_programs([1, 4])) if q.program] == [1, 4]


def test_suggest_prints_the_questions_and_the_guesses(shapes_folder, shapes_run, cli, refusal, prob_nmn_run):
    rows = json.loads(cli("suggest", shapes_folder, "--model", shapes_run, "--count", 4, "--json"))[
        "suggestions"
    ]
    assert len(rows) == 4 and rows[0]["doubt"] == max(row["doubt"] for row in rows)
    first = cli("suggest", shapes_folder, "--model", shapes_run, "--count", 1)
    assert sum(f": {row['question']}\n" in first for row in rows) == 1
    assert "suggest needs CBNS" in refusal("suggest", shapes_folder, "--model", prob_nmn_run)


def test_paper_scores_stand_beside_each_step_and_object(clevr_model, clevr):
    result = clevr_model.predict(clevr["val"])
    for prediction in result[~result.abstain]:
        parts, share = prediction.paper_scores, clevr_model._predictive().perception_share
        assert (len(parts.steps), len(parts.objects)) == (len(prediction.steps), len(prediction.objects))
        assert parts.steps[1] == parts.attributes["color"] == min(scores["color"] for scores in parts.objects)
        assert parts.image == pytest.approx(math.prod(parts.attributes.values()))
        assert prediction.paper_score == pytest.approx(parts.perception**share * parts.program ** (1 - share))
    assert result.to_frame()["paper_score"].tolist() == result.paper_score.tolist()
    assert 0 < result.paper_score.mean() < 1
    assert {
        prediction.paper_scores.image for prediction in clevr_model.predict(clevr["val"], gold_scenes=True)
    } == {1}


def test_the_papers_way_of_answering_agrees_with_the_vote(shapes_model, shapes):
    val = shapes["val"][::4]
    voted = shapes_model.predict(val)
    shapes_model._predictive().model.parts = shapes_model.parts.changed({"voting": False})
    decided = shapes_model.predict(val)
    for vote, decision in zip(voted, decided, strict=True):
        assert decision.steps[-1].result == decision.answer
        assert vote.confidence < 0.8 or (decision.answer, decision.confidence) == (
            vote.answer,
            vote.confidence,
        )
    assert (voted.confidence >= 0.8).mean() > 0.8


def test_a_beam_with_no_valid_program_scores_0_and_training_says_why(shapes, caplog, monkeypatch):
    def only_ill_typed(network, words, weights, width, mean_logits):
        programs = shapes.domain.encode([shapes.domain.program(["is"])]).expand(len(words), width, -1)
        return programs, torch.zeros(len(words), width)

    monkeypatch.setattr(candidates, "beam_search", only_ill_typed)
    model = cbns.CBNS(shapes.domain, **SMALL_PAPER).fit(shapes["train"][::16], programs=5, **SHORT)
    assert "Algorithm 1 selected no program" in caplog.text and program_selection.ILL_TYPED in caplog.text
    assert model.supervision.selected_programs == 0
    assert model.predict(shapes["val"][:8], draws=5).paper_score.tolist() == [0] * 8
    assert set(model.select_programs(shapes["val"][:8])["reason"]) == {program_selection.ILL_TYPED}


def test_the_presets_have_the_published_sizes(clevr, shapes):
    parser = cbns.NSVQA(clevr.domain, preset="paper")
    parser.batch(clevr["val"][:1], observe=False)
    lstms = [
        layer for layer in parser._predictive().model.parser.modules() if isinstance(layer, torch.nn.LSTM)
    ]
    gates = 4 * (
        2 * 256 * (300 + 256 + 2) + 2 * 256 * (512 + 256 + 2) + 512 * (300 + 512 + 2) + 512 * (1024 + 2)
    )
    assert sum(parameter.numel() for lstm in lstms for parameter in lstm.parameters()) == gates
    mac = cbns.MACPU(shapes.domain, preset="paper")
    drawn = Predictive(mac.model, guide=mac.guide, num_samples=2, parallel=True)(
        mac.batch(shapes["val"][:3], observe=False)
    )
    assert drawn["answer"].shape == (2, 3) and mac.layers()["weights"][:2].tolist() == [512 * 512, 512 * 1024]


def test_the_papers_small_parser_has_no_dropout_and_no_weight_decay(shapes):
    for options, expected in (({}, (0.1, 0.05)), (SMALL_PAPER, (0, 0))):
        model, train = cbns.MLE(shapes.domain, **options), shapes["train"][::128]
        model.batch(train, observe=False)
        guide, data = model._guides()[0], model._training_data(train, FitOptions())
        stage = next(model.stages(guide.model, guide, data))
        assert (guide.model.parser.dropout.p, stage.weight_decay) == expected


@pytest.mark.slow
def test_mac_learns_what_its_questions_alone_cannot_tell(shapes):
    train = shapes["train"]
    simple = train[[not {"above", "below", "left", "right"} & set(question.words) for question in train]]
    scores = cbns.MAC(shapes.domain).fit(simple, perception_steps=200).evaluate(simple, draws=10)
    assert scores.accuracy.value > 0.9 and scores.program_exact_match is None
    assert scores.baselines["question_only"].value < 0.85


def test_parts_are_read_as_people_type_them_and_kept_in_the_run(shapes_folder, tmp_path, cli, refusal):
    train = (
        "train",
        "mle",
        shapes_folder,
        "--split",
        "val",
        "--out",
        tmp_path,
        "--parser-steps",
        1,
        "--perception-steps",
        1,
    )
    cli(*train, "--part", "Calibrated-Ranking = OFF, beam=5", "--part", "agreement")
    parts = cbns.MLE.load(tmp_path).parts
    assert (parts.calibrated_ranking, parts.beam, parts.agreement) == (
        False,
        5,
        cbns.CBNS(cbns.SHAPES, preset="paper").parts.agreement,
    )
    assert "made with beam=5, not 2" in refusal(*train, "--resume", "--part", "beam=2")
    for setting, cause in {
        "beam=0": "whole number",
        "agrement=off": "unknown part",
        "voting=2": "on or off",
        "selection=nan": "share",
    }.items():
        assert cause in refusal(*train, "--force", "--part", setting)
    assert "--part is not an option" in refusal(
        "train", "mac", shapes_folder, "--out", tmp_path, "--part", "beam=1"
    )


def test_a_part_that_is_switched_on_is_never_weakened():
    parts = cbns.CBNS(cbns.SHAPES, parts={"answer_loss": "on", "least_rival": "on"}).parts
    assert (parts.answer_loss, parts.least_rival) == ("all", 0.001)


def test_a_run_with_the_earlier_parts_resumes_again_once_it_is_rewritten(shapes, tmp_path, caplog):
    train = shapes["train"][::64]
    first = cbns.CBNS(shapes.domain, parts={"answer_loss": False}).fit(train, **SHORT, out=tmp_path)
    assert "joint_steps has no effect" in caplog.text
    assert same_weights(first, cbns.CBNS(shapes.domain).fit(train, **SHORT, out=tmp_path, resume=True))


def test_a_run_of_an_earlier_format_keeps_the_parts_of_its_time(shapes):
    model = cbns.CBNS.load(STORED / "format-1-shapes")
    assert model.parts.answer_loss == "off" and model.predict(shapes["val"][:4]).paper_score.min() > 0.5


def test_a_mirrored_view_is_the_glimpse_of_the_mirrored_image():
    image, first = torch.rand(1, 4, 60, 80), torch.zeros(1, dtype=torch.long)
    mirrored = foveated(image, first, torch.tensor([[30.0, 20]]), 8, False, (-1, 1))
    assert torch.allclose(
        mirrored, foveated(image.flip(-1), first, torch.tensor([[50.0, 20]]), 8, False), atol=1e-4
    )
