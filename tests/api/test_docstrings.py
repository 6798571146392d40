"""Every public call has a docstring with its parameters and an example, and the examples run.

An example may use the modules in `MODULES`, and these names:

- `data`: generated SHAPES.
- `model`: a CBNS that was fitted on it, or a Prob-NMN in the docstrings of that method and of what it gives.
- `result`: that CBNS's predictions for `data["val"]`.
- `BagOfWordsModel` and `GRUParser`, from `examples/`.

It runs in a folder of its own, which holds `docs/scene.png` and `shapes.png`.
"""

import copy
import inspect
import json
import re
import shutil
import textwrap
from functools import cached_property
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from msgspec.structs import replace
from new_method import BagOfWords, BagOfWordsModel
from new_parser import GRUParser
from PIL import Image

import cbns
from cbns.analysis.arviz_export import Loo
from cbns.analysis.checks import Check, Checks
from cbns.analysis.comparison import Comparison
from cbns.analysis.curves import Curves
from cbns.analysis.data_sets import DataSet
from cbns.analysis.diagnosis import Diagnosis, Finding
from cbns.analysis.evaluation import Evaluation
from cbns.domains.data.splits import Dataset, Question, Split
from cbns.domains.tables.reader import TableDataset
from cbns.executors.programs import Program
from cbns.inference.predictive.calibration import CalibrationRecord
from cbns.inference.predictive.coherence import Coherence, SampledProgram, Sensitivity
from cbns.inference.predictive.prediction import PaperScores, Prediction, SeenObject, Step
from cbns.inference.scoring.coding import Coding
from cbns.inference.scoring.metrics import Discrimination, Estimate, Number
from cbns.inference.scoring.scene_accuracy import SceneAccuracy
from cbns.inference.stages.data import TrainingData
from cbns.inference.stages.supervision import Supervision
from cbns.models.parts import Parts
from cbns.ranking import Ranking

MODULES = {"cbns": cbns, "dist": pyro.distributions, "json": json, "np": np, "pd": pd}
MODULES |= {"pyro": pyro, "torch": torch}
SCENE = Path(__file__).parents[2] / "docs" / "scene.png"
STEPS, IMAGES, VAL_QUESTIONS = 2, 42 * 32, 16  # the examples ask for 42 programs, and each has 32 images

EXPORTED = [
    exported
    for module in (cbns, cbns.priors, cbns.guides)
    for name in module.__all__
    if callable(exported := getattr(module, name))
]
# What the package makes and hands to the user. These have `Attributes:` in place of `Args:`.
RETURNED = [
    *(Dataset, TableDataset, Split, Question, Program, cbns.Batch, cbns.Config, Parts, Supervision),
    *(cbns.Result, Prediction, Step, SeenObject, PaperScores, Curves, Loo, Number, CalibrationRecord),
    *(Evaluation, Estimate, Discrimination, SceneAccuracy, Coding, Coherence, SampledProgram, Sensitivity),
    *(Checks, Check, Comparison, Diagnosis, Finding, TrainingData, DataSet, Ranking),
]
NO_CONSTRUCTOR = (cbns.Parser, cbns.Perception, cbns.FeatureMap, cbns.InputError)
# Methods that the package calls, and users do not. One line is enough for them.
INNER = {
    "Estimator": "fit_arguments",
    "CBNS": "build stages",
    "ProbNMN": "build stages",
    "MAC": "build stages refit",
    "Config": "of_layer is_point",
    "Domain": "token as_data matches covers",
    "Model": "plate require_heads with_priors inner_layers with_weights draw_weight prior_of template "
    "initial_weight random_head follows_features copies kl_scale layers_in",
    "RandomHead": "weight_template paired",
    "Split": "check_programs with_readable_programs",
    "Program": "inputs check chains",
    "Parts": "changed",
    "Prediction": "from_dict",
    "CalibrationRecord": "misfit",
    "Coding": "named",
    "Discrimination": "line",
}
PARTLY_PUBLIC = {TrainingData: ["answer_batches"]}  # as its docstring says


def members(kind):
    """The public methods and properties that the class itself defines."""
    for name in PARTLY_PUBLIC.get(kind, vars(kind)):
        member = getattr(vars(kind)[name], "__func__", vars(kind)[name])
        if name[0] != "_" and (inspect.isfunction(member) or isinstance(member, property | cached_property)):
            yield name, member


PUBLIC = {one.__name__: one for one in (*EXPORTED, *RETURNED)}
PUBLIC |= {
    f"{kind.__name__}.{name}": member
    for kind in filter(inspect.isclass, PUBLIC.values())
    for name, member in members(kind)
}
INNER_NAMES = {f"{kind}.{name}" for kind, names in INNER.items() for name in names.split()}
CALLS = [
    name for name, one in PUBLIC.items() if callable(one) and one not in RETURNED and name not in INNER_NAMES
]


def section(name, title):
    """The indented text under a heading of the object's own docstring."""
    found = re.search(rf"^{title}:\n((?:(?: {{4}}.*)?\n)+)", inspect.cleandoc(docstring(name)) + "\n", re.M)
    return textwrap.dedent(found[1]) if found else ""


def docstring(name):
    return PUBLIC[name].__doc__ or ""


def entries(name, title):
    return re.findall(r"^(\w+): \S", section(name, title), re.M)


def example(name):
    return "\n".join(re.findall(r"^```python\n(.*?)^```$", section(name, "Example"), re.M | re.S))


def test_everything_public_has_a_docstring():
    # A dataclass or a named tuple with none is given its signature for one.
    assert [name for name in PUBLIC if not docstring(name) or docstring(name).startswith(f"{name}(")] == []
    assert set(PUBLIC) >= INNER_NAMES


@pytest.mark.parametrize("name", CALLS)
def test_a_call_names_its_parameters_and_has_an_example(name):
    parameters = () if PUBLIC[name] in NO_CONSTRUCTOR else inspect.signature(PUBLIC[name]).parameters
    parameters = [one for one in parameters if one not in ("self", "cls")]
    if parent := re.search(
        r"It takes the arguments of `(\w+)`(, without [^.]*)?", PUBLIC[name].__doc__ or ""
    ):
        assert [
            one for one in entries(parent[1], "Args") if f"`{one}`" not in (parent[2] or "")
        ] == parameters
    else:
        assert entries(name, "Args") == parameters
    assert example(name)
    compile(example(name), name, "exec")


@pytest.mark.parametrize("kind", [kind for kind in RETURNED if kind not in (cbns.Batch, TrainingData)])
def test_what_is_returned_names_its_fields(kind):
    if fields := [name for name in inspect.get_annotations(kind) if name[0] != "_"]:
        assert entries(kind.__name__, "Attributes") == fields


@pytest.fixture(scope="module")
def few_steps():
    """Examples are written with real sizes. Here every stage and every chain is cut short."""

    check, generate, nuts = cbns.Stage.__post_init__, cbns.generate, cbns.guides.NUTS

    def shorten(stage):
        check(stage)
        object.__setattr__(stage, "steps", min(stage.steps, STEPS))

    def small(*domain, images=IMAGES, **options):
        return with_short_val(generate(*domain, images=min(images, IMAGES), **options))

    def short_chain(**given):
        return replace(nuts(**given), draws=2, warmup=1, chains=1, max_tree_depth=1)

    with pytest.MonkeyPatch.context() as patch, joblib.parallel_config("sequential"):
        patch.setattr(cbns.Stage, "__post_init__", shorten)
        patch.setattr(cbns.guides, "NUTS", short_chain)
        patch.setitem(vars(cbns), "generate", small)
        yield


def with_short_val(data):
    splits = {**data, "val": data["val"][:VAL_QUESTIONS]}
    return Dataset(data.domain, data.source, {name: lambda name=name: splits[name] for name in splits})


@pytest.fixture(scope="module")
def fitted(few_steps):
    data = cbns.generate("shapes")
    model, prob_nmn = (
        method(data.domain, guide=guide, device="cpu").fit(data["train"], programs=42)
        for method, guide in ((cbns.CBNS, "variational-dropout"), (cbns.ProbNMN, None))
    )
    return data, model, prob_nmn, model.predict(data["val"])


def try_out(defined, data):
    """An example that only defines a class or one of its methods has not yet run, so it is trained with."""

    def with_defined(base, *names):
        return type(base.__name__, (base,), {name: defined[name] for name in names if name in defined})

    def method_of(network):
        layers = () if network.__name__ != "BagOfWordsModel" else BagOfWords.layer_names
        build = {"build": lambda self, vocabulary: network(self.domain, vocabulary), "layer_names": layers}
        return type("Method", (BagOfWords,), build)

    classes = list(filter(inspect.isclass, defined.values()))
    methods = [kind for kind in classes if issubclass(kind, cbns.Estimator) and hasattr(kind, "name")]
    methods += [method_of(kind) for kind in classes if issubclass(kind, cbns.Model)]
    if "forward" in defined:
        methods.append(method_of(with_defined(BagOfWordsModel, "forward")))
    if {"build", "stages"} & set(defined):
        methods.append(with_defined(BagOfWords, "build", "stages"))
    for method in methods:
        method(data.domain).fit(data["train"]).predict(data["val"])
    if {"encode", "decode"} & set(defined):
        cbns.CBNS(data.domain, parser=with_defined(GRUParser, "encode", "decode"))  # which tries it out


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PUBLIC if example(name)])
def test_an_example_runs(name, fitted, tmp_path, monkeypatch):
    data, model, prob_nmn, result = fitted
    monkeypatch.chdir(tmp_path)
    Path("docs").mkdir()
    shutil.copy(SCENE, "docs")
    Image.fromarray(data["val"].picture(data["val"][0].image).pixels.permute(1, 2, 0).numpy()).save(
        "shapes.png"
    )

    model = prob_nmn if name.partition(".")[0] in ("ProbNMN", "Coding", "Coherence") else model
    given = MODULES | {"BagOfWordsModel": BagOfWordsModel, "GRUParser": GRUParser}
    given |= {"data": data, "model": copy.deepcopy(model), "result": result}
    names = dict(given)
    exec(compile(example(name), f"<the example of {name}>", "exec"), names)
    try_out({key: value for key, value in names.items() if key not in given}, data)
