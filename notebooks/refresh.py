"""Runs the notebooks that are named, or else all, and keeps their outputs for readers of the repository."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def executed(path: Path) -> nbformat.NotebookNode:
    """Without the standard error, whose progress bars and warnings hold one machine's times and paths."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        resources = {"metadata": {"path": folder}}
        NotebookClient(notebook, resources=resources, record_timing=False, store_widget_state=False).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = [shown for shown in cell.outputs if not _is_progress(shown)]
    return notebook


def _is_progress(shown: nbformat.NotebookNode) -> bool:
    return shown.get("name") == "stderr" or "application/vnd.jupyter.widget-view+json" in shown.get(
        "data", ()
    )


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        print(path.name, flush=True)
        nbformat.write(executed(path), path)
