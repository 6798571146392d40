"""What is computed from a result's model on request: labelled draws, leave-one-out and uncertainty."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cbns.analysis import arviz_export
from cbns.analysis.evaluation import question_type
from cbns.domains.data.splits import UNLABELLED, Split
from cbns.executors.errors import InputError
from cbns.guides.families import NUTS
from cbns.inference.predictive import marginals
from cbns.inference.predictive.cbns import CBNSPredictive, scene_values
from cbns.inference.predictive.prediction import INVALID, probability_of
from cbns.inference.predictive.programs import with_programs
from cbns.inference.predictive.replicates import joined, replicate
from cbns.inference.scoring import metrics
from cbns.models.bayesian import network_of, weight_site
from cbns.models.program_model import PERCEPTION
from cbns.runs.origin import Origin

if TYPE_CHECKING:
    from cbns.results import Result

MAX_EXPORTED_NUMBERS = 250_000_000
FEWEST_LOO_DRAWS = 100
_DRAWS = ("chain", "draw")


def to_arviz(result: "Result", weights: bool, programs: bool, scenes: bool) -> Any:
    rows = _answered(result)
    drawn = np.array([result[row].draws for row in rows], np.int16).T
    answers, sizes = result.domain.answers, result._weight_sizes
    truth = np.array(
        [answers.index(a) if (a := result._observed[row]) in answers else UNLABELLED for row in rows]
    )
    groups = {
        "posterior": xr.Dataset(
            {f"{s.replace('.', '_')}_rms": (_DRAWS, rms[None]) for s, rms in sizes.items()},
            attrs=_kind_of_draws(result._origin),
        ),
        "posterior_predictive": _answer_draws(result, rows, drawn),
        "constant_data": _of_the_fit(result._origin),
    }
    groups["posterior"].update(_accuracy(result._origin.split[rows], truth, drawn))
    if programs or scenes:
        groups["posterior_predictive"].update(_latents(result._origin, rows, programs, scenes))
    if (truth != UNLABELLED).any():
        labelled = xr.Variable("question", truth, {"labels": [*answers, INVALID]})
        groups["observed_data"] = xr.Dataset({"answer": labelled}, _questions(result, rows))
    if weights:
        groups["posterior"].update(_weights(result._origin))
    known = [row for row, answer in zip(rows, truth, strict=True) if answer != UNLABELLED]
    for name, group, some in (
        ("log_likelihood", _log_likelihood, known),
        ("prior_predictive", _prior_draws, rows),
    ):
        try:
            groups |= {name: group(result, some)} if some else {}
        except InputError as error:  # the prior cannot be sampled, or the images are gone
            groups["posterior"].attrs[f"no_{name}"] = str(error)
    numbered = {"chain": [0], "draw": np.arange(len(drawn))}
    return arviz_export.container(
        {
            name: group.assign_coords(numbered) if "draw" in group.dims else group
            for name, group in groups.items()
            if group or name == "posterior"
        }
    )


def _kind_of_draws(origin: Origin) -> dict[str, str]:
    guides = [origin.run.options.of_layer(layer)[1] for layer in origin.run.layers]
    if any(isinstance(guide, NUTS) for guide in guides):
        return {
            "inference": "resampled from NUTS",
            "note": "The order is not the chains'. Use diagnose for r-hat.",
        }
    note = "The draws are independent, so r-hat and the effective sample size say nothing of the fit."
    return {"inference": "variational", "note": note}


def _accuracy(split: Split, truth: np.ndarray, drawn: np.ndarray) -> xr.Dataset:
    """Of each draw, whose invalid answers count as wrong."""
    if not (known := truth != UNLABELLED).any():
        return xr.Dataset()
    asked, right = split[known].with_readable_programs()[0], drawn[:, known] == truth[known]
    types = np.array([question_type(split.domain, q.program, q.answer or "") for q in asked])
    by_type = np.stack([right[:, types == kind].mean(1) for kind in np.unique(types)], -1)
    variables = {
        "accuracy": (_DRAWS, right.mean(1)[None]),
        "accuracy_by_type": ((*_DRAWS, "type"), by_type[None]),
    }
    return xr.Dataset(variables, {"type": np.unique(types).astype(object)})


def _of_the_fit(origin: Origin) -> xr.Dataset:
    """Each stage's ELBO at each step, for one example, and the random layers' noise and scale."""
    found, losses = xr.Dataset(), origin.state.losses
    if losses:
        table = pd.DataFrame({stage: pd.Series(-history.numpy()) for stage, history in losses.items()})
        found["elbo"] = xr.DataArray(table.T.to_numpy(), {"stage": list(losses), "step": table.index + 1})
    if origin.snapshot and origin.run.layers:
        layers = origin.model().layers().loc[list(origin.run.layers)]
        for name in ("mean_rms", "noise_rms", "median_noise_ratio", "prior_scale"):
            found[name] = xr.DataArray(layers[name].to_numpy(float), {"layer": list(layers.index)})
    return found


def _latents(origin: Origin, rows: list[int], programs: bool, scenes: bool) -> dict[str, Any]:
    """Those behind the result's own answers, which the same seed draws again."""
    predictive, split = with_programs(origin.predictive()), origin.split[rows]
    domain, axes = predictive.model.domain, (*_DRAWS, "question")
    if scenes and not isinstance(predictive, CBNSPredictive):
        raise InputError(f"{origin.method} has no symbolic scene to export")
    each = programs * domain.max_steps + scenes * domain.layout.slots * len(domain.attributes)
    _require_room("the programs and scenes", origin.draws * len(rows) * each)
    columns = []
    for asked, batch in predictive.batches(split, origin.gold_scenes, 1, "drawing"):
        traces = map(predictive.traces(asked, batch), predictive.chunks)
        drawn = [
            (one["program"], scene_values(domain, one.__getitem__)[:, batch.image_of] if scenes else None)
            for one in traces
        ]
        columns.append(joined(drawn, 0))
    (tokens, values), found = joined(columns, 1), {}
    if programs and tokens is not None:
        labels = ["end", *(token.text for token in domain.tokens)]
        found["program"] = ((*axes, "step"), tokens.numpy()[None], {"labels": labels})
    if values is not None:
        for (name, known), column in zip(domain.attributes.items(), values.unbind(-1), strict=True):
            found[f"scene_{name}"] = ((*axes, "slot"), column.numpy()[None], {"labels": list(known)})
    return found


def _require_room(what: str, numbers: int) -> None:
    if numbers > MAX_EXPORTED_NUMBERS:
        raise InputError(
            f"{what} would be {numbers:,} numbers, and the limit is {MAX_EXPORTED_NUMBERS:,}; use fewer draws"
        )


def loo(result: "Result") -> arviz_export.Loo:
    origin, rows = result._origin, _answered(result)
    if why := why_no_loo(origin, origin.split[rows]):
        raise InputError(f"loo does not apply: {why}; use log_score on held-out questions")
    values = marginals.log_likelihood(
        with_programs(origin.predictive()), origin.split[rows], origin.gold_scenes
    )
    return arviz_export.loo(values, marginals.LIKELIHOOD_FLOOR)


def log_score(result: "Result") -> metrics.Number:
    split = result._origin.split
    if not (
        rows := [row for row, answer in enumerate(result.answer) if answer and split[row].answer is not None]
    ):
        raise InputError(f"{split.source}: the split has no answers to score against")
    chances = [
        probability_of(split[row].answer or "", result[row], len(split.domain.answers)) for row in rows
    ]
    return metrics.Number(metrics.mean(np.log(chances), metrics.clusters_of(split.domain, split[rows])))


def why_no_loo(origin: Origin, split: Split) -> str | None:
    options = origin.run.options
    seeing = [layer for layer in origin.run.layers if network_of(layer) == PERCEPTION] or [PERCEPTION]
    if all(map(origin.run.is_point, seeing)):
        return "the weights that learned from answers are a point estimate"
    if PERCEPTION not in origin.run.layers or origin.snapshot is None:
        return "it needs the model, and one with programs"
    if origin.state.fitted is None:
        return "the run does not record which answers it was fitted on"
    if origin.gold_scenes or not len(origin.state.fitted.answers):
        return (
            "the answers were not what perception was fitted on"
            if not origin.gold_scenes
            else "it used gold scenes"
        )
    if not (fitted := origin.state.fitted.has_answer(split)).all():
        return f"{(~fitted).sum():,} of the {len(split):,} answers were not fitted"
    if options.kl_weight != 1:
        return f"with a KL weight of {options.kl_weight:g}, the guide does not aim at the posterior"
    return (
        f"it needs {FEWEST_LOO_DRAWS} draws, not {origin.draws}" if origin.draws < FEWEST_LOO_DRAWS else None
    )


def uncertainty(result: "Result") -> pd.DataFrame:
    origin, rows = result._origin, _answered(result)
    if origin.draws == 1:
        raise InputError("one draw cannot show how the weights vary; predict with more")
    shares = marginals.uncertainty(with_programs(origin.predictive()), origin.split[rows], origin.gold_scenes)
    frame = pd.DataFrame(shares, rows, marginals.SOURCES).assign(total=shares.sum(-1))
    return frame.reindex(range(len(result)))


def _answered(result: "Result") -> list[int]:
    if not (rows := [row for row, prediction in enumerate(result) if prediction.draws is not None]):
        raise InputError("no question was answered by drawing from a model, so there are no draws")
    return rows


def _questions(result: "Result", rows: Sequence[int]) -> dict[str, Any]:
    """netCDF cannot hold a NUL, or half of a surrogate pair."""

    def text(field: str) -> tuple[str, np.ndarray]:
        given = (getattr(result[row], field).replace("\0", " ") for row in rows)
        return "question", np.array([cell.encode(errors="replace").decode() for cell in given], object)

    return {"question": list(rows), "text": text("question"), "image": text("image")}


def _answer_draws(result: "Result", rows: Sequence[int], drawn: np.ndarray) -> xr.Dataset:
    labels, axes = [*result.domain.answers, INVALID], (*_DRAWS, "question")
    valid = (drawn[None] < len(labels) - 1).astype(np.int8)
    variables = {"answer": (axes, drawn[None], {"labels": labels}), "valid": (axes, valid)}
    return xr.Dataset(variables, _questions(result, rows))


def _prior_draws(result: "Result", rows: list[int]) -> xr.Dataset:
    origin = result._origin
    made = replicate(origin.predictive(), origin.split[rows], origin.gold_scenes, from_prior=True)
    return _answer_draws(result, rows, made.answers)


def _log_likelihood(result: "Result", rows: list[int]) -> xr.Dataset:
    origin, split = result._origin, result._origin.split[rows]
    values = arviz_export.without_ties(
        marginals.log_likelihood(with_programs(origin.predictive()), split, origin.gold_scenes)
    )
    notes: dict[str, object] = {
        "floor": marginals.LIKELIHOOD_FLOOR,
        "programs_in_the_beam": marginals.PROGRAMS,
    }
    if why := why_no_loo(origin, split):
        notes["not_for_loo"] = why
    return xr.Dataset({"answer": ((*_DRAWS, "question"), values[None])}, _questions(result, rows), notes)


def _weights(origin: Origin) -> dict[str, Any]:
    predictive = origin.predictive()
    layers = predictive.layers(origin.gold_scenes)
    _require_room("the weights", origin.draws * sum(predictive.model.template(one).numel() for one in layers))
    chunks = [
        {one: predictive.weights(chunk)[one].cpu().expand(chunk.size, -1, -1, -1) for one in layers}
        for chunk in predictive.chunks
    ]
    found = {}
    for layer in layers:
        name, draws = weight_site(layer).replace(".", "_"), torch.cat([chunk[layer] for chunk in chunks])
        axes = (f"{name.removesuffix('_weight')}_{side}" for side in ("output", "input"))
        found[name] = ((*_DRAWS, *axes), draws.transpose(0, 1).numpy())
    return found
