"""What the commands make of ordinary files, with the shipped model on gold scenes."""

import json
import resource
import subprocess
import sys
from dataclasses import replace

import msgspec
import pytest
import toys
from PIL import Image

import cbns
from cbns import InputError
from cbns.analysis.comparison_scores import Row, Scored
from cbns.analysis.comparison_views import _difference
from cbns.domains.data.files import write_domain
from cbns.inference.scoring.metrics import Estimate

ASKED = toys.asked(("How many cubes are there?", 2), ("What color is the sphere?", "cyan"))
FEW = {"draws": 2, "gold_scenes": True}


@pytest.fixture(scope="module")
def model():
    return cbns.CBNS.pretrained(device="cpu")


def generated(root, rows, things=toys.THINGS):
    toys.write(root / "CLEVR_questions.json", rows)
    toys.write(root / "CLEVR_scenes.json", [toys.SCENE | {"objects": things}])
    return root


def test_the_generators_folder_is_scored_and_what_cannot_be_is_counted(cli, tmp_path):
    rows = toys.asked(
        ("How many cubes are there?", "two"),
        ("What color is the large cube?", "grey"),
        ("What is the gray cube made of?", "metallic"),
        ("What shape is the cyan thing?", "ball"),
        ("Is there a red cube?", 1),
        ("Is there a cylinder?", 0),
        ("How many spheres are there?", -1),
        ("What color is the sphere?", "<b>cyan</b>"),
        ("Is there a sphere?", None),
    )
    rows[0]["program"] = [{"function": "scene"}, {"function": "tally", "inputs": [0]}]
    rows[4]["program"] = "scene.filter_color[red].filter_shape[cube].exist"
    command = ("evaluate", generated(tmp_path, rows), "--split", "val", "--gold-scenes", "--draws", 2)
    scores = json.loads(cli(*command, "--json"))
    assert [scores[name] for name in ("scored", "errors", "without_answer", "skipped_programs")] == [
        6,
        0,
        1,
        1,
    ]
    assert scores["unusable_answers"] == {"-1": 1, "<b>cyan</b>": 1}
    assert scores["program_exact_match"]["count"] == 1
    printed = cli(*command)
    assert "2 have an unusable answer, and are not scored: '-1', '<b>cyan</b>'" in printed
    assert "Skipped 1 programs" in printed and "unknown operation 'tally'" in printed


def test_with_no_usable_answer_the_refusal_names_them(model, tmp_path):
    with pytest.raises(InputError, match="no answers to score against; 'many' cannot be used"):
        model.evaluate(cbns.load(generated(tmp_path, toys.asked(("How many?", "many"))))["train"], **FEW)


def test_a_scene_with_only_positions_is_answered(model, tmp_path):
    things = [t | {"pixel_coords": None, "position": [n, -n, 0.5]} for n, t in enumerate(toys.THINGS)]
    rows = [*ASKED, *toys.asked(("How many things are behind the gray cube?", 2))]
    assert model.predict(cbns.load(generated(tmp_path, rows, things))["train"], **FEW).answer == [
        "2",
        "cyan",
        "2",
    ]


def test_tables_from_a_european_spreadsheet_are_scored(model, tmp_path):
    write_domain(cbns.CLEVR, tmp_path / "domain.json")
    (tmp_path / "questions.csv").write_text(
        "sep=;\nToys \u2013 day 1;;\nimage;question;answer;notes, remarks\n"
        "toys.png;How many cubes are there?;02\ntoys.png;What\u2019s the color of the sphere?;Cyan\n",
        encoding="cp1252",
    )
    (tmp_path / "objects.csv").write_text(
        "image;x;y;size;color;material;shape\ntoys.png;90,5;210;big;grey;shiny;block\n"
        "toys.png;220;90,25;small;red;rubber;cube\ntoys.png;390;160;small;cyan;rubber;ball\nTotal;700,5;460,25\n"
    )
    split = cbns.load(tmp_path)["train"]
    assert {name: scene.centres.tolist() for name, scene in split.scenes.items()} == {
        "toys.png": [[90.5, 210], [220, 90.25], [390, 160]]
    }
    scores = model.evaluate(split, **FEW)
    assert (scores.scored, scores.errors) == (2, 0)


def test_ask_refuses_a_question_that_is_no_text(model):
    with pytest.raises(InputError, match="a question is text, not NoneType"):
        model.ask(Image.new("RGB", (48, 32)), None)


def test_one_image_gives_no_verdict_and_unusable_answers_are_named(model, tmp_path):
    split = cbns.load(generated(tmp_path, [*ASKED, *toys.asked(("How many?", "lots"))]))["train"]
    scene = split.scenes["toys.png"]
    mislabelled = replace(
        split, read_scenes=lambda: {"toys.png": replace(scene, attributes=0 * scene.attributes)}
    )
    comparison = cbns.compare({"a": model.predict(mislabelled, **FEW), "b": model.predict(split, **FEW)})
    assert comparison.to_frame().accuracy_difference_low["b"] > 0
    text = repr(comparison)
    verdicts = text.replace("Which knows better when it is wrong", "")
    assert "better" not in verdicts and "worse" not in verdicts
    assert "fewer than 10 images lie behind it" in text
    assert "Left out 1 questions whose answer is unusable: 'lots'" in text and "have no answer" not in text


@pytest.mark.parametrize(
    ("clusters", "interval", "text", "verdict"),
    [
        (10, (0.01, 0.03), "+0.0200", "better"),
        (9, (0.01, 0.03), "+0.0200 †", ""),
        (500, (1e-6, 3e-6), "+0.0000 †", ""),
        (500, (-0.04, -1e-6), "-0.0200 †", ""),
        (500, (-0.01, 0.05), "+0.0200", ""),
    ],
)
def test_a_verdict_needs_enough_clusters_and_a_difference_that_shows(clusters, interval, text, verdict):
    difference = Estimate(sum(interval) / 2, *interval, 1000)
    row = Row(1, clusters, 100, 0, 0.1, {"log_score": Scored(difference, 0, difference)})
    cell = _difference(row, row, "log_score")
    assert (cell.text, cell.verdict) == (text, verdict)


@pytest.mark.parametrize(("name", "file"), [("shapes", "train.large.input.npy"), ("clevr", "000000.png")])
def test_generate_names_the_file_on_a_full_disk_and_can_be_run_again(cli, refusal, tmp_path, name, file):
    command = ("generate", name, "--images", 1, "--out", tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    (tmp_path / ".unfinished").mkdir()  # as a killed one leaves
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        line = refusal(*command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert str(tmp_path) in line and f"{file}: File too large" in line and "unfinished" not in line
    assert not any(tmp_path.iterdir())
    cli(*command)
    assert all(split[0].image in split.images for split in cbns.load(tmp_path).values())


CAPPED = """
import resource, sys
from cbns import InputError, load
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 100_000_000, -1))
for file in sys.argv[2:]:
    try:
        load(sys.argv[1], domain=file)
    except InputError as error:
        print(error)
print([name for name in ("pandas", "scipy", "sklearn", "python_calamine") if name in sys.modules])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the cap is Linux's")
@pytest.mark.slow
def test_every_number_of_a_domain_has_a_limit_that_holds_under_a_cap_on_memory(tmp_path):
    huge, grid = 10**12, {"type": "grid", "rows": 2, "columns": 2}
    changes = [
        ("image_size", {"layout": {"type": "free", "image_size": [100_000, 100_000]}}),
        ("image_size", {"layout": grid | {"cell_pixels": 4000}}),
        ("slots", {"layout": {"type": "free", "slots": huge}}),
        ("rows", {"layout": grid | {"rows": -2, "columns": -2, "cell_pixels": -2}}),
        ("columns", {"layout": grid | {"columns": huge}}),
        ("cell_pixels", {"layout": grid | {"cell_pixels": huge}}),
        ("max_steps", {"max_steps": huge}),
        ("relation 'left'", {"relations": {"left": [-1e300, 0]}}),
        ("relations", {"relations": {f"r{n}": [1, 0] for n in range(101)}}),
        ("attributes", {"attributes": {f"a{n}": [f"v{n}"] for n in range(101)}}),
        ("values", {"attributes": {"a": [f"v{n}" for n in range(10_001)]}}),
    ]
    files = [tmp_path / f"{number}.json" for number in range(len(changes))]
    for file, (_, change) in zip(files, changes, strict=True):
        file.write_text(json.dumps(msgspec.to_builtins(cbns.CLEVR) | change))
    done = subprocess.run([sys.executable, "-c", CAPPED, tmp_path, *files], capture_output=True, text=True)
    *lines, imported = done.stdout.splitlines()
    assert imported == "[]", done.stderr
    for (name, _), line in zip(changes, lines, strict=True):
        assert f"{name} must be from" in line and "the limit of" in line
