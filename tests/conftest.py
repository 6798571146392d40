import gc
import os
import shutil
import signal
from pathlib import Path

import flat_clevr
import pytest
import torch
from filelock import FileLock
from hypothesis import HealthCheck, settings
from shape_checks import check_package

import cbns
from cbns.cli import main
from cbns.inference.optimizer import Optimizer

settings.register_profile(
    "quick", max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
check_package(cbns)
SINGLE = "variational-dropout"  # a mixture would train several times as long

# Workers inherit this. A thread that spins while it waits starves the other worker's core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
SIDE_BY_SIDE = "PYTEST_XDIST_WORKER" in os.environ


def pytest_configure(config):
    """Before the workers start, because NumPy and SciPy read this only when they are imported."""
    if config.getoption("numprocesses", None):
        os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The long ones go first, so that no worker is left waiting at the end."""
    items.sort(key=lambda item: item.path.name != "test_notebooks.py")
    for item in items:
        if "clevr_run" in item.fixturenames:  # whose training alone would take a sixth of `make test`
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that torch and the rest have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory):
    """A folder that one worker fills, and all read. `.ci/run` shares it between the quick and slow tests."""
    root = tmp_path_factory.getbasetemp()
    root = Path(os.environ.get("CBNS_TEST_RUNS") or (root.parent if SIDE_BY_SIDE else root))

    def make(name, fill):
        with FileLock(root / f"{name}.lock"):
            if not (done := root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                fill(root / name)
                done.touch()
        return root / name

    return make


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("CBNS_TEST_DATA"):
        pytest.skip("CBNS_TEST_DATA is not set")
    return Path(os.environ["CBNS_TEST_DATA"])


@pytest.fixture(scope="session")
def shapes_folder(made_once):
    return made_once("shapes", lambda folder: cbns.generate("shapes", images=2048, out=folder))


@pytest.fixture(scope="session")
def shapes(shapes_folder):
    return cbns.load(shapes_folder)


@pytest.fixture(scope="session")
def shapes_run(shapes, made_once):
    model, steps = cbns.CBNS(shapes.domain, guide=SINGLE, device="cpu"), {"perception_steps": 300}
    return made_once("shapes_run", lambda out: model.fit(shapes["train"], programs=42, **steps, out=out))


@pytest.fixture
def shapes_model(shapes_run):
    return cbns.CBNS.load(shapes_run, device="cpu")


@pytest.fixture(scope="session")
def prob_nmn_run(shapes, made_once):
    model, steps = cbns.ProbNMN(shapes.domain, device="cpu"), {"parser_steps": 250, "joint_steps": 20}
    return made_once("prob_nmn_run", lambda out: model.fit(shapes["train"], programs=42, **steps, out=out))


@pytest.fixture
def prob_nmn(prob_nmn_run):
    return cbns.ProbNMN.load(prob_nmn_run, device="cpu")


@pytest.fixture(scope="session")
def clevr_original(made_once):
    def write(folder):
        flat_clevr.write(folder, "train", 24)
        flat_clevr.write(folder, "val", 4)

    return made_once("clevr", write)


@pytest.fixture
def clevr_folder(clevr_original, tmp_path):
    """A copy that a test may change."""
    return Path(shutil.copytree(clevr_original, tmp_path / "clevr"))


@pytest.fixture(scope="session")
def clevr(clevr_original):
    return cbns.load(clevr_original)


@pytest.fixture(scope="session")
def clevr_run(clevr, made_once):
    model, steps = (
        cbns.CBNS(clevr.domain, guide=SINGLE, device="cpu"),
        {"parser_steps": 150, "perception_steps": 150},
    )
    return made_once("clevr_run", lambda out: model.fit(clevr["train"], **steps, out=out))


@pytest.fixture
def clevr_model(clevr_run):
    return cbns.CBNS.load(clevr_run, device="cpu")


@pytest.fixture
def interrupt_at(monkeypatch):
    """Presses Ctrl-C during the given update, counted from 1."""

    def arm(update):
        step, updates = Optimizer.step, iter(range(1, 1000))

        def interrupted(self, pace):
            if next(updates) == update:
                signal.raise_signal(signal.SIGINT)
            step(self, pace)

        monkeypatch.setattr(Optimizer, "step", interrupted)

    # A shell's background jobs start with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield arm
    signal.signal(signal.SIGINT, previous)


@pytest.fixture
def cli(capsys):
    """Runs a command that must succeed, and gives its standard output."""

    def run(*arguments):
        status, printed = main([str(argument) for argument in arguments]), capsys.readouterr()
        assert status == 0, printed.err
        return printed.out

    return run


@pytest.fixture
def refusal(capsys):
    """Runs a command that must exit 2 with one line, and gives that line."""

    def run(*arguments):
        capsys.readouterr()  # on a slow machine, earlier work has shown its progress
        status, printed = main([str(argument) for argument in arguments]), capsys.readouterr()
        assert (status, printed.out, printed.err.count("\n")) == (2, "", 1), printed
        return printed.err

    return run
