"""An operation, a network and a method from outside the package."""

import ast
import copy
import re
import runpy
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from new_method import BagOfWords, BagOfWordsModel
from new_operation import domain as with_without
from new_operation import without
from new_parser import GRUParser
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from random_cases import random_scene
from torch import nn

import cbns
from cbns import InputError
from cbns.domains.data.batch import Objects
from cbns.executors.bitmask import DrawnRuns
from cbns.executors.grammar import Grammar
from cbns.executors.interpreter import execute
from cbns.executors.scenes import Scene
from cbns.models.perception.slots import Slots
from cbns.models.perception.user_networks import in_order_of

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
BRIEFLY = {"programs": 8, "parser_steps": 2, "perception_steps": 2, "joint_steps": 2}


def said(result):
    return [prediction.to_dict() for prediction in result]


def reopened_and_compared(model, val, folder, missing, **code):
    """Gives the accuracy of the run as it opens again."""
    model.save(folder)
    if missing:
        with pytest.raises(InputError, match=missing):
            type(model).load(folder)
    result = type(model).load(folder, **code).predict(val, draws=20)
    assert said(result) == said(model.predict(val, draws=20))
    comparison = cbns.compare({"new": result, "means": model.with_mean_weights().predict(val, draws=20)})
    return comparison.to_frame().accuracy["new"]


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_uses_only_public_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imported += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names = [node for node in nodes if isinstance(node, ast.Attribute)]
    assert len(path.read_text().splitlines()) <= 40 and [name for name in imported if "cbns" in name] == [
        "cbns"
    ]
    assert {node.attr for node in names if getattr(node.value, "id", "") == "cbns"} <= set(cbns.__all__)
    assert not [node.attr for node in names if node.attr.startswith("_") and node.attr != "__init__"]


@pytest.mark.slow
@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_runs_as_a_script(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    # With less of everything: the tests below show that each extension learns.
    shortened = re.sub(r"images=\d+", "images=128", re.sub(r'(s": )\d+', r"\g<1>3", path.read_text()))
    (script := tmp_path / path.name).write_text(shortened)
    runpy.run_path(str(script), run_name="__main__")
    assert "question-only" in capsys.readouterr().out


@pytest.mark.slow
def test_a_new_operation_is_generated_learned_and_stored(tmp_path, refusal):
    cbns.generate(with_without, images=1024, out=tmp_path / "data")
    data = cbns.load(tmp_path / "data")
    val = data["val"][["without" in str(question.program) for question in data["val"]]]
    assert val and all("anything but" in question.text for question in val)
    model = cbns.CBNS(with_without, guide="variational-dropout").fit(
        data["train"], parser_steps=300, perception_steps=200, joint_steps=1
    )
    missing = r"made with the operation without; pass it as operations=\[without\]"
    assert reopened_and_compared(model, val, tmp_path / "run", missing, operations=[without]) > 0.9
    assert "has no function" in refusal("train", "cbns", tmp_path / "data", "--out", tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize("method", [cbns.CBNS, cbns.NMN])
def test_a_new_parser_learns_and_is_stored(method, shapes, tmp_path):
    steps = {"parser_steps": 300, "perception_steps": 200, "joint_steps": 2}
    model = method(shapes.domain, parser=GRUParser, guide="variational-dropout").fit(shapes["train"], **steps)
    missing = "made with the parser GRUParser; pass it as parser="
    assert reopened_and_compared(model, shapes["val"], tmp_path, missing, parser=GRUParser) > 0.85


def test_a_new_method_learns_resumes_and_is_stored(clevr, tmp_path, interrupt_at, refusal, clevr_original):
    train = clevr["train"]
    model = BagOfWords(train.domain, device="cpu").fit(train, perception_steps=300)
    assert model.layers()["noise_rms"]["classifier"] > 0
    majority = max(Counter(question.answer for question in train).values()) / len(train)
    assert reopened_and_compared(model, train, tmp_path / "run", None) > majority + 0.1
    assert "Pareto k" in repr(cbns.diagnose(model.predict(train[:8])))
    assert "not built in" in refusal(
        "evaluate", clevr_original, "--split", "val", "--model", tmp_path / "run"
    )

    interrupt_at(7)
    with pytest.raises(KeyboardInterrupt):
        BagOfWords(train.domain, device="cpu").fit(train, perception_steps=300, out=tmp_path / "broken")
    resumed = BagOfWords(train.domain, device="cpu").fit(train, out=tmp_path / "broken", resume=True)
    assert said(resumed.predict(train[:4])) == said(model.predict(train[:4]))


class Sized(cbns.Config):
    hidden: int = 16


class Configured(BagOfWords):
    name, config_class = "configured", Sized


def test_a_methods_own_settings_are_checked_stored_and_compared(shapes, tmp_path):
    few = shapes["train"][::64]
    Configured(few.domain, hidden=np.int64(8), prior="normal").fit(few, perception_steps=1, out=tmp_path)
    model = Configured.load(tmp_path)
    assert model.config == Sized(cbns.priors.Normal(), cbns.guides.VariationalDropout(), hidden=8)
    assert cbns.compare({"ours": model.predict(few)}).conditions().loc["hidden"].tolist() == ["8"]
    with pytest.raises(AttributeError):
        model.config.hidden = 9
    for settings, cause in [
        ({"hidden": "big"}, "Expected `int`, got `str`"),
        ({"hiden": 8}, r"known: hidden"),
    ]:
        with pytest.raises(InputError, match=cause):
            Configured(few.domain, **settings)


class Cells(nn.Module):
    def __init__(self, domain):
        super().__init__()
        self.filters = nn.Conv2d(3, 8, domain.layout.cell_pixels, stride=domain.layout.cell_pixels)

    def forward(self, images):
        return self.filters(images).relu().flatten(2).mT


class Proposals(nn.Module):
    """A fixed lattice of six, on an image of any size."""

    def __init__(self, domain):
        super().__init__()
        self.colours = nn.Conv2d(3, 8, 1)

    def forward(self, images):
        features = self.colours(nn.functional.adaptive_avg_pool2d(images, (2, 3))).flatten(2).mT
        places = (torch.cartesian_prod(torch.arange(2), torch.arange(3)).flip(-1) + 0.5) / torch.tensor(
            [3, 2]
        )
        centres = (places * torch.tensor(images.shape[:1:-1])).expand(len(images), -1, -1)
        return features, centres, features.new_zeros(len(images), 6)


@pytest.mark.parametrize(
    ("method", "name", "network"),
    [
        (cbns.CBNS, "shapes", Cells),
        (cbns.CBNS, "clevr", Proposals),
        (cbns.CBNSCL, "clevr", Proposals),
        (cbns.NMN, "shapes", nn.Conv2d(3, 8, 10, stride=10)),
    ],
)
def test_a_new_perception_is_trained_refitted_and_stored(request, tmp_path, method, name, network):
    train = request.getfixturevalue(name)["train"][:: 32 if name == "shapes" else 3]
    given = copy.deepcopy(network)
    model = method(train.domain, perception=network, device="cpu")
    model.batch(train[:1])
    [before] = (
        tensor.clone() for tensor in model._networks["model"].perception.parameters() if tensor.dim() == 4
    )
    model.fit(train, **BRIEFLY)
    [after] = (tensor for tensor in model._networks["model"].perception.parameters() if tensor.dim() == 4)
    assert not torch.equal(before, after)
    assert network is given or torch.equal(network.weight, given.weight)
    refitted = model.refit(train, prior="normal", steps=2, examples=4)
    reopened_and_compared(refitted, train[:4], tmp_path, "pass it as perception=", perception=network)


@pytest.mark.parametrize("proposals", [2, 4])
def test_each_labelled_object_gets_the_proposal_that_is_nearest(proposals):
    anchors = torch.tensor([[[90.0, 0], [10, 0], [50, 0], [200, 0]]])[:, :proposals]
    centres = torch.tensor([[[12.0, 0], [torch.nan] * 2, [80, 0]]])
    exists = torch.tensor([[True, False, True]])
    labels = Objects(exists, torch.zeros(1, 3, 1).long(), centres, torch.zeros(1, 0, 3, 3).bool())
    slots = in_order_of(labels, Slots(anchors, anchors[..., 0], anchors))
    assert slots.log_odds[slots.labels.exists].tolist() == [10, 90]
    assert slots.features[slots.labels.exists].tolist() == [[10, 0], [90, 0]]


@cbns.operation(inputs=["object"], output="value", takes="attribute")
def tell(scene, thing, argument):
    of_attribute = torch.tensor([0] * 2 + [1] * 8 + [2] * 2 + [3] * 3) == argument[:, None]
    return (thing[..., None] * scene.attributes).sum(1) * of_attribute


@cbns.operation(inputs=["set"], output="object")
def only(scene, members):
    return torch.where(members.sum(-1, keepdim=True) > 0, members, 1.0) / members.sum(-1, keepdim=True).clamp(
        min=1
    ), (members.sum(-1) == 1)


@cbns.operation(inputs=["set"], output="integer")
def tally(scene, members):
    return nn.functional.one_hot(members.sum(-1).long(), members.shape[-1] + 1)


@cbns.operation(inputs=["integer", "set"], output="boolean")
def as_many(scene, number, members):
    return (number * tally.function(scene, members)).sum(-1)


@cbns.operation(inputs=["set"], output="set", needs=["centres"])
def first_in_picture(scene, members):
    across = scene.centres[..., 0].masked_fill(members == 0, torch.inf)
    return members * (across == across.amin(-1, keepdim=True))


@pytest.mark.parametrize(
    ("declared", "built_in"),
    [
        ("scene.filter_size[small].only.tell_color", "scene.filter_size[small].unique.query_color"),
        ("scene.filter_shape[cube].tally", "scene.filter_shape[cube].count"),
        (
            "as_many(scene.filter_size[small].count, scene.filter_material[metal])",
            "equal_integer(scene.filter_size[small].count, scene.filter_material[metal].count)",
        ),
        ("scene.first_in_picture.exist", "scene.exist"),
    ],
)
def test_declared_operations_of_every_type_give_what_their_built_in_twins_do(declared, built_in):
    domain = cbns.CLEVR.with_operations(tell, only, tally, as_many, first_in_picture)
    rng = np.random.default_rng(0)
    fields = zip(*(list(vars(random_scene(domain, rng, 4)[0]).values())[:4] for _ in range(40)), strict=True)
    scene = Scene(*(torch.stack(field)[:, None] for field in fields))
    ids = domain.encode([declared, built_in])
    image_of = torch.zeros(2).long()
    on_masks = DrawnRuns.of(domain, ids.expand(40, -1, -1), scene, image_of).execution(domain)
    for execution in (execute(domain, ids, scene, image_of), on_masks):
        ours, theirs = (execution.result * execution.p_valid[..., None]).unbind(1)
        assert torch.equal(ours, theirs) and ours.any()
        assert len(ours.unique(dim=0)) > 1 or built_in == "scene.exist"


def test_an_operation_on_two_types_keeps_the_grammar_small_and_its_model_takes_the_plain_data(clevr):
    domain = cbns.CLEVR.with_operations(as_many)
    assert len(Grammar(domain).successor) < 5003
    programs = list(map(domain.decode, Grammar(domain).simulate(100)))
    assert all(program.well_typed for program in programs) and "as_many" in str(programs)
    assert cbns.CBNS(domain).batch(clevr["val"][:2]).questions == 2
    for method in (cbns.ProbNMN, cbns.NMN):
        with pytest.raises(InputError, match="has no module for the operation 'as_many'"):
            method(domain)


def declared(function, **signature):
    function.__name__ = "mine"
    return cbns.CBNS(
        cbns.SHAPES.with_operations(
            cbns.operation(**{"inputs": ["set"], "output": "set"} | signature)(function)
        )
    )


class Forgetful(GRUParser):
    def decode(self, memory, padding, state, previous):
        return super().decode(memory, padding, state, previous)[0], state


class Flat(GRUParser):
    def encode(self, words):
        return super().encode(words)[::-1]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda: declared(lambda scene, members: members.sum(-1)),
            r"shape \(3, 9\), not one of the shape \(3,\)",
        ),
        (lambda: declared(lambda scene, members: [1]), r"shape \(3, 9\), not list"),
        (lambda: declared(lambda members: members), r"TypeError.*called with \(scene, set\)"),
        (lambda: declared(lambda scene, members: members + 1), "probabilities, but gave numbers from"),
        (lambda: declared(lambda: 0, inputs=["sets"]), "unknown type 'sets'"),
        (lambda: declared(lambda: 0, inputs=["set"] * 3), "at most 2 inputs, but got 3"),
        (lambda: declared(lambda: 0, output="integer"), "needs 'count'"),
        (lambda: declared(lambda: 0, needs=["centres"]), "which a grid has not"),
        (lambda: declared(lambda: 0, wording="{1} or {0.real}"), "its wording may hold only"),
        (lambda: cbns.SHAPES.with_operations(len), "what cbns.operation gives, not <built-in"),
        (lambda: cbns.CBNS(cbns.SHAPES, parser=nn.GRU(1, 1)), "a class or a function.*an instance of GRU"),
        (lambda: cbns.CBNS(cbns.SHAPES, parser=lambda *_: nn.GRU(1, 1)), "with encode and decode, not GRU"),
        (lambda: cbns.CBNS(cbns.SHAPES, parser=Cells), r"made from \(domain, vocabulary\)"),
        (lambda: cbns.NMN(cbns.SHAPES, parser=Flat), r"memory must be a tensor of the shape \(3, 5, size\)"),
        (lambda: cbns.CBNS(cbns.SHAPES, parser=Forgetful), "same features step by step"),
        (lambda: cbns.CBNSCL(cbns.SHAPES, parser=GRUParser), "'agreement': False"),
        (
            lambda: cbns.CBNS(cbns.SHAPES, perception=nn.Identity()),
            r"\(2, 9, features\), not.*\(2, 3, 30, 30\)",
        ),
        (
            lambda: cbns.CBNS(cbns.CLEVR, perception=nn.Identity()),
            r"\(features, centres, log_odds\), not Tensor",
        ),
        (lambda: cbns.ProbNMN(cbns.SHAPES, perception=Cells), r"\(2, channels, 3, 3\), not.*\(2, 9, 8\)"),
        (lambda: cbns.CBNS(cbns.SHAPES, perception="resnet"), "a torch module, or make one, not str"),
        *(
            (
                lambda kind=kind: kind(cbns.CLEVR, backbone=nn.Identity()),
                "not Identity; give a network.*perception=",
            )
            for kind in (cbns.CBNS, cbns.ProbNMN, cbns.MAC)
        ),
        (lambda: cbns.Estimator(cbns.SHAPES), "Estimator has no build"),
    ],
)
def test_what_breaks_its_protocol_is_refused_when_it_is_given(make, cause):
    with pytest.raises(InputError, match=cause):
        make()


class Unobserved(BagOfWordsModel):
    def forward(self, batch):
        pyro.sample("reply", dist.Normal(self.draw("classifier")[1].sum(), 1.0))


class Undeclared(BagOfWordsModel):
    def forward(self, batch):
        classifier, weight = self.draw("classifier")
        with self.questions(batch):
            logits = classifier(self.embed(batch.words), weight)
            pyro.sample("answer", dist.Categorical(logits=logits), obs=batch.answers)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"build": lambda self, vocabulary: nn.Identity()}, "must return a cbns.Model, not Identity"),
        ({"layer_names": ("embed",)}, "'embed' must hold 1 RandomHead, but holds 0"),
        ({"layer_names": "classifier"}, "must be a tuple"),
        (
            {"build": lambda self, words: Unobserved(self.domain, words)},
            "the site 'answer'.*but it drew none",
        ),
        (
            {"build": lambda self, words: Undeclared(self.domain, words)},
            "embed.weight is no site.*cbns.module",
        ),
        ({"stages": lambda *_: [{"steps": 1}]}, "must yield cbns.Stage, not dict"),
    ],
)
def test_a_method_that_breaks_its_protocol_is_refused_before_it_learns(shapes, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        type("Broken", (BagOfWords,), changes)(shapes.domain).fit(shapes["train"][::64], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def listed(anything):
    guide = AutoGuideList(anything)
    guide.append(AutoNormal(pyro.poutine.block(anything, expose=["weight"])))
    return guide


@pytest.mark.parametrize(
    "guide",
    [
        lambda model: AutoNormal(model),
        lambda m: AutoNormal(m),
        listed,
        lambda model: dist.Normal(pyro.param("loc", model), 0.1).to_event(2),
    ],
)
def test_a_guide_is_known_by_what_it_makes_and_not_by_its_arguments_name(shapes, guide):
    model = BagOfWords(shapes.domain, prior="normal", guide=guide).fit(
        shapes["train"][::64], perception_steps=2
    )
    assert model.layers()["noise_rms"]["classifier"] == pytest.approx(0.1, rel=0.2)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        (lambda model, batch: pyro.param("offset", torch.zeros(2)), "'offset' is in Pyro's global store"),
        (lambda model, batch: pyro.module("embed", model.embed), "is in Pyro's global store"),
        (lambda model, batch: pyro.sample("heat", dist.LogNormal(0.0, 1.0)), "'heat' would not be inferred"),
        (lambda model, batch: vars(batch).update(answers=None), "'answer' would not be inferred"),
    ],
)
def test_a_model_that_svi_would_leave_partly_unlearned_is_refused(shapes, monkeypatch, before, message):
    forward = BagOfWordsModel.forward
    monkeypatch.setattr(BagOfWordsModel, "forward", lambda *given: (before(*given), forward(*given)))
    with pytest.raises(InputError, match=message):
        BagOfWords(shapes.domain).fit(shapes["train"][::64], perception_steps=2)
    assert not pyro.get_param_store()


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda stage: [stage, stage], "two are called 'all'"),
        (lambda stage: [], "at least one"),
        (lambda stage: stage, "it returned Stage"),
        (lambda stage: [replace(stage, batches=lambda rng: None)], "must give a Batch.*not NoneType"),
    ],
)
def test_stages_that_cannot_all_be_run_are_refused(shapes, monkeypatch, changed, message):
    stages = BagOfWords.stages
    monkeypatch.setattr(BagOfWords, "stages", lambda *given: changed(next(stages(*given))))
    with pytest.raises(InputError, match=message):
        BagOfWords(shapes.domain).fit(shapes["train"][::64], perception_steps=2)


def test_an_argument_that_a_run_cannot_store_is_named(shapes, tmp_path, caplog):
    class Wider(BagOfWords):
        def __init__(self, domain, hidden=4):
            super().__init__(domain)

    Wider(shapes.domain, hidden=9).fit(shapes["train"][::64], perception_steps=2, out=tmp_path)
    assert "'hidden' is no field of its config_class" in caplog.text and Wider.load(tmp_path).supervision


def test_a_frozen_perception_with_tied_weights_is_stored_as_it_was_given(shapes, tmp_path):
    tied = nn.Conv2d(8, 8, 1)
    cells = nn.Sequential(nn.Conv2d(3, 8, 10, stride=10), nn.BatchNorm2d(8), tied, tied).requires_grad_(False)
    cbns.NMN(shapes.domain, perception=cells).fit(shapes["train"][::64], **BRIEFLY, out=tmp_path)
    stored = cbns.NMN.load(tmp_path, perception=cells)._networks.state_dict()
    [mean] = (tensor for name, tensor in stored.items() if name.endswith("1.running_mean"))
    assert not mean.any()


@pytest.mark.parametrize("gives", [lambda members: members * torch.nan, lambda m: (m, 5 + m.sum(-1))])
def test_an_operation_must_give_probabilities(gives):
    @cbns.operation(inputs=["set"], output="set")
    def unsound(scene, members):
        return gives(members)

    with pytest.raises(InputError, match="must give probabilities"):
        cbns.CBNS(cbns.SHAPES.with_operations(unsound))
