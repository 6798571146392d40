import re

import nbformat
import pytest
from refresh import NOTEBOOKS, executed

# Each notebook runs here with less of everything. `make notebooks` runs them whole.
SHORTER = {
    r'(steps(=|\\": ))\d+': r"\g<1>5",
    r"(refit\(train|rank\(train, candidates)(?!.*steps=)": r"\g<0>, steps=5",
    r"images=\d{4}": "images=256",
    r'(by_image\(|calibration_images\\": )400': r"\g<1>64",
    r"programs=21": "programs=10",
    r"programs=42": "programs=None",
    r"draws=100, warmup=30": "draws=8, warmup=4",
}
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def shows_a_table(notebook):
    return any(
        "text/html" in shown.get("data", {}) for cell in notebook.cells for shown in cell.get("outputs", ())
    )


@each_notebook
def test_a_notebook_keeps_the_outputs_of_one_run_from_the_top(path):
    notebook = nbformat.read(path, as_version=4)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1)) and shows_a_table(notebook), "run make notebooks"


@pytest.mark.slow
@each_notebook
def test_a_notebook_runs_and_shows_its_results(path, tmp_path):
    shortened = path.read_text(encoding="utf-8")
    for pattern, shorter in SHORTER.items():
        shortened = re.sub(pattern, shorter, shortened)
    (path := tmp_path / path.name).write_text(shortened, encoding="utf-8")
    assert shows_a_table(executed(path))
