"""The parser's random layers, the cap on their noise and the components, judged on held-out `train`."""

from dataclasses import replace
from pathlib import Path

import click
import torch
from kept_runs import load
from measure import machine
from small_clevr import PROGRAMS, of_components

import cbns
from cbns.domains.data.images import GivenImages
from cbns.guides import Mixture, VariationalDropout

_STEPS, _HELD_OUT = 600, 7500
_MORE = {"embeddings": "parser.embed_*", "LSTMs": "parser.*_l0"}


@click.command()
@click.argument("clevr", type=click.Path(exists=True, path_type=Path))
@click.option("--seed", default=0)
def main(clevr: Path, seed: int) -> None:
    torch.set_num_threads(1)
    train = load(clevr)["train"]
    rest, held_out = train[:-_HELD_OUT], train[-_HELD_OUT::5]
    rest = replace(rest, images=GivenImages({}))  # so that only the parser is trained
    rows = {("the head", 1): {"parser": Mixture(4, VariationalDropout())}}
    rows |= {("the head", cap): {"parser": Mixture(2, VariationalDropout(cap))} for cap in (0.25, 4)}
    rows |= {
        (f"the head and the {name}", 1): {
            "parser": Mixture(2, VariationalDropout()),
            pattern: VariationalDropout(),
        }
        for name, pattern in _MORE.items()
    }
    click.echo(
        f"{machine()}\n\n| random layers | cap | components | right | log score | wrong at 0.9 or more |"
    )
    click.echo("| --- " * 6 + "|")
    for (layers, cap), guide in rows.items():
        model = cbns.CBNS(train.domain, guide=guide, parts={"answer_loss": "off"}, device="cpu")
        model.fit(rest, programs=PROGRAMS, seed=seed, parser_steps=_STEPS)
        for count in (1, 2, 4) if guide["parser"].components == 4 else (2,):
            result = of_components(model.predict, *range(count))(held_out, gold_scenes=True)
            right = result.to_frame()["correct"].to_numpy(bool)
            sure = [one.probabilities.get(one.answer, 0) >= 0.9 for one in result]
            cells = (
                layers,
                cap,
                count,
                f"{right.mean():.1%}",
                f"{result.log_score():.3f}",
                (~right & sure).sum(),
            )
            click.echo(f"| {' | '.join(map(str, cells))} |")


if __name__ == "__main__":
    main()
