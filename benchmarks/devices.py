"""A device's agreement with the CPU, and the throughput of both. It needs no data."""

from dataclasses import replace
from functools import partial

import click
import measure
import numpy as np

import cbns
from cbns.domains.data.images import GivenImages


@click.command()
@click.option("--device", default="cuda")
@click.option("--images", default=200)
@click.option("--steps", default=100, help="Of the parser, and of perception.")
def main(device: str, images: int, steps: int) -> None:
    models = [cbns.CBNS.pretrained(device=name) for name in (device, "cpu")]
    asked = cbns.generate("clevr", images=images, seed=100)["train"]
    asked = replace(asked, images=GivenImages({q.image: asked.picture(q.image).pixels for q in asked[::10]}))
    there, here = (model.predict(asked) for model in models)
    same = np.mean(np.array(there.answer) == here.answer)
    click.echo(
        f"{measure.machine()}\nequal answers {same:.2%}, total variation {there.distance_from(here):.4f}"
    )
    for model in models:
        rate = len(asked) / measure.seconds(partial(model.predict, asked))
        fresh = cbns.CBNS(asked.domain, parts={"answer_loss": False}, device=model.device)
        fit = measure.seconds(partial(fresh.fit, asked, parser_steps=steps, perception_steps=steps))
        click.echo(
            f"{model.device}: {rate:,.0f} questions a second; a fit of twice {steps} steps in {fit:.1f} s"
        )
    if same < 0.99:
        raise click.ClickException("the two devices disagree")


if __name__ == "__main__":
    try:
        main()
    except cbns.InputError as error:
        raise SystemExit(str(error)) from None
