import numpy as np
import pytest
import torch
from other_device import DEVICE, OtherDevice

import cbns
from cbns.cli.options import METHODS
from cbns.executors.bitmask import PackedScenes, execute_exactly
from cbns.executors.interpreter import execute
from cbns.executors.scenes import Scene
from cbns.models.parsers.sequences import SequenceDistribution

CASES = [
    *((method, "shapes") for method in ("cbns", "ns-vqa", "prob-nmn", "mac-edl")),
    *((method, "clevr") for method in ("cbns", "cbns-cl", "nmn", "mac")),
]


@pytest.fixture
def elsewhere(monkeypatch):
    monkeypatch.setattr("cbns.estimator.choose_device", lambda name: torch.device(name))
    return OtherDevice()


def short(method):
    return {"perception_steps": 2} | (
        {} if "mac" in method else {"parser_steps": 2, "joint_steps": 2, "programs": 8}
    )


def test_the_stand_in_catches_a_tensor_made_on_the_wrong_device(elsewhere):
    with elsewhere, pytest.raises(AssertionError, match="from the host"):
        torch.ones(3, device=DEVICE).exp() + torch.arange(3)


@pytest.mark.parametrize(("method", "name"), CASES)
@pytest.mark.slow
def test_a_run_made_on_another_device_opens_on_the_cpu_and_agrees(request, elsewhere, tmp_path, method, name):
    train, kind = request.getfixturevalue(name)["train"], getattr(cbns, METHODS[method])
    train = train[::32] if name == "shapes" else train[:12]
    guide = (
        {"shapes": "mixture:components=2", "clevr": "variational-dropout"}[name] if "cbns" in method else None
    )
    with elsewhere:
        there = (
            kind(train.domain, guide=guide, device=DEVICE)
            .fit(train, **short(method), out=tmp_path)
            .predict(train[:2], draws=5)
        )
    here = kind.load(tmp_path, device="cpu").predict(train[:2], draws=5)
    np.testing.assert_allclose(there.confidence, here.confidence, atol=1e-4)
    assert there.program == here.program


def test_the_shipped_model_answers_alike_on_another_device(elsewhere):
    asked = cbns.generate("clevr-plus", images=3)["train"]
    here = cbns.CBNS.pretrained(device="cpu").predict(asked, draws=10)
    with elsewhere:
        model = cbns.CBNS.pretrained(device=DEVICE)
        there, scores = model.predict(asked, draws=10), model.evaluate(asked, draws=2, gold_scenes=True)
    assert (there.answer, there.steps) == (here.answer, here.steps) and scores.accuracy.value > 0.8


def test_sampling_and_execution_wait_no_more_for_a_long_program(elsewhere):
    domain, waits = cbns.CLEVR, []
    with elsewhere:
        predictive = cbns.CBNS.pretrained(device=DEVICE)._predictive(draws=3)
        scene = Scene(*(torch.ones(shape, device=DEVICE) for shape in ((4,), (4, 15), (4, 4, 4))))
        words = predictive.model.vocabulary.encode([("count", "the", "cubes")])
        weights = predictive.weights(predictive.rounds[0][0])["parser"]
        for hops in (0, 5):
            ids = domain.encode(["scene" + ".unique.relate[left]" * hops + ".count"]).to(DEVICE)
            elsewhere.waits.clear()
            SequenceDistribution(predictive.model.parser, words.to(DEVICE), weights).sample()
            execute(domain, ids, scene)
            execute_exactly(domain, ids, PackedScenes.of(domain, scene), ids.new_zeros(1))
            waits.append(+elsewhere.waits)
    assert waits[0] == waits[1] and waits[0].total() < domain.max_steps


def test_the_parser_trains_without_waiting_at_each_step(elsewhere, shapes):
    waits = []
    for steps in (2, 9):
        elsewhere.waits.clear()
        with elsewhere:
            model = cbns.MLE(shapes.domain, guide="variational-dropout", device=DEVICE)
            model.fit(shapes["train"][::128], parser_steps=steps, perception_steps=1)
        del elsewhere.waits["cpu"]  # torch's own clipping sees through the stand-in, and moves a number
        waits.append(+elsewhere.waits)
    assert waits[0] == waits[1]


@pytest.mark.gpu
def test_the_shipped_model_agrees_on_a_gpu():
    asked = cbns.generate("clevr-plus", images=8)["train"]
    there, here = (
        cbns.CBNS.pretrained(device=device).predict(asked, draws=400) for device in ("cuda", "cpu")
    )
    np.testing.assert_allclose(there.confidence, here.confidence, atol=0.15)
    assert np.mean(np.array(there.answer) == here.answer) > 0.97
