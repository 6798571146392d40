from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from pyro import poutine

import cbns
from cbns import InputError
from cbns.domains.data.images import ImageArray
from cbns.inference import optimizer as optimizers
from cbns.inference.config import FitOptions
from cbns.inference.stages.cbns import parser_stage
from cbns.runs.record import read_record

SINGLE = partial(cbns.CBNS, guide="variational-dropout")
SHORT = {"programs": 12, "parser_steps": 6, "perception_steps": 6}


def weights(folder):
    """The file is named after its contents."""
    return read_record(folder).weights


@pytest.mark.parametrize(("name", "update"), [("shapes", 3), ("shapes", 6), ("shapes", 9), ("clevr", 9)])
@pytest.mark.slow
def test_a_resumed_run_ends_as_an_unbroken_one(request, interrupt_at, tmp_path, name, update):
    train = request.getfixturevalue(name)["train"]
    SINGLE(train.domain, device="cpu").fit(train, **SHORT, out=tmp_path / "whole")
    interrupt_at(update)
    with pytest.raises(KeyboardInterrupt):
        SINGLE(train.domain, device="cpu").fit(train, **SHORT, out=tmp_path / "broken")
    layers = read_record(tmp_path / "broken").training.random_layers
    assert sum(layer.steps_done for layer in layers.values()) == update
    with pytest.raises(InputError, match="not finished"):
        cbns.CBNS.load(tmp_path / "broken").predict(train)
    SINGLE(train.domain, device="cpu").fit(train, **SHORT, out=tmp_path / "broken", resume=True)
    assert weights(tmp_path / "broken") == weights(tmp_path / "whole")


@pytest.mark.slow
def test_a_model_in_memory_resumes_too(shapes, interrupt_at, tmp_path):
    SINGLE(shapes.domain, device="cpu").fit(shapes["train"], **SHORT, out=tmp_path / "whole")
    interrupt_at(8)
    model = SINGLE(shapes.domain, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        model.fit(shapes["train"], **SHORT)
    model.fit(shapes["train"], **SHORT, resume=True).save(tmp_path / "resumed")
    assert weights(tmp_path / "resumed") == weights(tmp_path / "whole")


def test_resuming_with_other_options_or_data_is_refused(shapes, tmp_path):
    SINGLE(shapes.domain).fit(shapes["train"], **SHORT, out=tmp_path)
    with pytest.raises(InputError, match="seed=0, not 1"):
        SINGLE(shapes.domain).fit(shapes["train"], **SHORT, seed=1, out=tmp_path, resume=True)
    with pytest.raises(InputError, match="other data"):
        SINGLE(shapes.domain).fit(shapes["train"][:1000], **SHORT, out=tmp_path, resume=True)


def test_resuming_with_other_pixels_is_refused(shapes, tmp_path):
    train = shapes["train"][:64]
    SINGLE(shapes.domain).fit(train, parser_steps=1, perception_steps=1, out=tmp_path)
    darker = replace(train, images=ImageArray(train.images.rows // 2, "darker"))
    with pytest.raises(InputError, match="other data"):
        SINGLE(shapes.domain).fit(darker, parser_steps=1, perception_steps=1, out=tmp_path, resume=True)


def test_questions_that_were_not_parsed_count_as_unused(shapes):
    train = shapes["train"]
    given = SINGLE(shapes.domain).fit(train, **SHORT).supervision
    labelled = {train[row].words for row in given.program_rows}
    assert given.questions_unused == sum(question.words not in labelled for question in train)


@pytest.mark.parametrize("kl_weight", [1, 1e-6])
def test_a_fit_that_the_prior_cannot_touch_is_called_a_point_estimate(shapes, tmp_path, caplog, kl_weight):
    SINGLE(shapes.domain, kl_weight=kl_weight).fit(shapes["train"], **SHORT, out=tmp_path)
    layer = read_record(tmp_path).training.random_layers["parser.weight"]
    assert layer.point_estimate == ("point estimate" in caplog.text) == (kl_weight < 1)


def test_the_likelihood_is_scaled_to_the_programs_before_augmentation(shapes_model, shapes):
    data = shapes_model._training_data(shapes["train"], FitOptions(programs=42))
    batch = parser_stage((guide := shapes_model._guides()[0]).model, guide, data, "default").batches(
        np.random.default_rng(0)
    )
    nodes = poutine.trace(shapes_model.model).get_trace(batch).nodes
    assert (nodes["program"]["scale"] * batch.questions, nodes["parser.weight"]["scale"]) == (42, 1)


def test_an_orthogonalised_update_keeps_its_directions_and_evens_their_sizes():
    left, _, right = torch.linalg.svd(torch.randn(4, 9), full_matrices=False)
    sizes = left.T @ optimizers.orthogonalised(left @ torch.tensor([10, 3, 1, 0.3]).diag() @ right) @ right.T
    torch.testing.assert_close(sizes, sizes.diag().diag(), atol=1e-3, rtol=0)
    assert 0.6 < sizes.diag().min() <= sizes.diag().max() < 1.3


@pytest.mark.slow
def test_one_seed_gives_one_result_on_two_threads(shapes, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    steps = {"parser_steps": 3, "perception_steps": 3, "joint_steps": 3}
    first, second = (
        cbns.ProbNMN(shapes.domain, device="cpu").fit(shapes["train"][::8], **steps)._networks.state_dict()
        for _ in range(2)
    )
    assert all(torch.equal(first[name], second[name]) for name in first)
