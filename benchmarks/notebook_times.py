"""How long each notebook takes, and the five lines that refit and compare."""

import tempfile
import time
from pathlib import Path

import click
import nbformat
from measure import machine
from nbclient import NotebookClient

import cbns

PAIRS = (("laplace:scale=1", "low-rank"), ("normal:scale=1", "mean-field"))


@click.command()
@click.argument("data", type=click.Path(exists=True))
@click.option("--keep", type=click.Path(path_type=Path), help="Write the executed notebooks here.")
def main(data: str, keep: Path | None) -> None:
    """DATA is SHAPES, for the refit."""
    click.echo(f"{machine()}\n\n| what | seconds |\n| --- | --- |")
    shapes = cbns.load(data)
    model = cbns.CBNS(shapes.domain, device="cpu").fit(shapes["train"], programs=21)
    for prior, guide in PAIRS:
        start = time.perf_counter()
        other = model.refit(shapes["train"], prior=prior, guide=guide)
        repr(cbns.compare({"default": model.predict(shapes["val"]), prior: other.predict(shapes["val"])}))
        click.echo(f"| refit and compare: {prior}, {guide} | {time.perf_counter() - start:.0f} |")
    for path in sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb")):
        notebook, start = nbformat.read(path, as_version=4), time.perf_counter()
        with tempfile.TemporaryDirectory() as scratch:
            NotebookClient(notebook, resources={"metadata": {"path": scratch}}).execute()
        click.echo(f"| {path.name} | {time.perf_counter() - start:.0f} |")
        if keep:
            keep.mkdir(parents=True, exist_ok=True)
            nbformat.write(notebook, keep / path.name)


if __name__ == "__main__":
    main()
