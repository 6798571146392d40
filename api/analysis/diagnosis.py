"""Says in plain words how far a fit and its confidences can be trusted."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from textwrap import fill
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from cbns.analysis import arviz_export, pages, posterior_draws
from cbns.analysis.conditions import apart_from_seed
from cbns.analysis.plots import Figure
from cbns.executors.errors import InputError
from cbns.guides.families import NUTS
from cbns.models.bayesian import network_of, weight_site
from cbns.results import Result
from cbns.runs.state import stage_in, stage_of_any

_FEWEST_STEPS = 50
_SETTLED_SHARE, _SETTLED_NATS = 0.1, 0.01
_AGREEMENT = 0.95
_LARGE_K, _LARGE_K_SHARE, _LOO_ROWS = 0.7, 0.05, 512
_LARGEST_ERROR = 0.05
_WATCHED_WEIGHTS, _LARGEST_R_HAT = 50, 1.1


class Finding(NamedTuple):
    """One thing that `diagnose` looked at.

    Attributes:
        topic: What it looked at.
        verdict: `"fine"`, `"doubtful"` or `"not judged"`.
        text: What it found, in plain words.
    """

    topic: str
    verdict: Literal["fine", "doubtful", "not judged"]
    text: str


@dataclass(frozen=True, repr=False, eq=False)
class Diagnosis:
    """What `diagnose` gives. It prints as a list of findings.

    Attributes:
        findings: A `Finding` for each topic.

    Example:
        ```python
        doubts = [found.text for found in cbns.diagnose(result).findings if found.verdict == "doubtful"]
        ```
    """

    findings: tuple[Finding, ...]
    _losses: Sequence[dict[str, Float[np.ndarray, "steps"]]]

    def to_dict(self) -> dict[str, Any]:
        """The findings, ready for JSON.

        Example:
            ```python
            print(json.dumps(cbns.diagnose(result).to_dict()))
            ```
        """
        return {"findings": [finding._asdict() for finding in self.findings]}

    def plot(self) -> Figure:
        """Draw each stage's loss over its steps, with a line for each run and each component.

        Example:
            ```python
            cbns.diagnose(result).plot().savefig("losses.png")
            ```
        """
        curves = defaultdict[str, list[np.ndarray]](list)
        for stage, losses in (pair for by_stage in self._losses for pair in by_stage.items()):
            curves[stage_of_any(stage)].append(losses)
        stages = list(curves)
        if not stages:
            raise InputError("the run holds no losses to plot")
        figure = Figure(3.6 * len(stages), 2.8)
        for axes, stage in zip(figure.subplots(1, len(stages), squeeze=False)[0], stages, strict=True):
            for losses in curves[stage]:
                axes.plot(losses, linewidth=0.8)
            axes.set(title=stage, xlabel="step", ylabel="loss for one example, nats")
        return figure

    def _repr_html_(self) -> str:
        return pages.render("diagnosis_cell", findings=self.findings)

    def __repr__(self) -> str:
        lines = (f"{finding.verdict:12}{finding.topic}: {finding.text}" for finding in self.findings)
        return "\n".join(fill(line, 100, subsequent_indent=" " * 12) for line in lines)


def diagnose(results: Result | Sequence[Result]) -> Diagnosis:
    """Say in plain words how far a fit and its confidences can be trusted.

    It looks at whether each stage's loss has settled, whether the chains of NUTS have mixed, whether
    leave-one-out is reliable, whether there were enough draws, and whether seeds agree.

    Args:
        results: What `predict` gave, or a list with one result for each seed of the fit.

    Example:
        ```python
        print(cbns.diagnose(model.predict(data["val"])))
        ```
    """
    runs: list[Any] = list(results) if isinstance(results, list | tuple) else [results]
    if not runs or not all(isinstance(run, Result) for run in runs):
        raise InputError(
            f"diagnose takes what predict returns, or a list of those, not {type(results).__name__}"
        )
    agreement = _seed_agreement(runs)
    losses = [{stage: history.numpy() for stage, history in run._origin.state.losses.items()} for run in runs]
    findings = []
    for number, (run, by_stage) in enumerate(zip(runs, losses, strict=True), 1):
        found = [*_worst(_fit(run, by_stage)), _pareto_k(run), _monte_carlo_error(run)]
        findings += [f._replace(topic=f"run {number}, {f.topic}") for f in found] if len(runs) > 1 else found
    return Diagnosis((*findings, agreement), losses)


def _worst(findings: Iterable[Finding]) -> list[Finding]:
    """One for each topic, however many components have it."""
    chosen: dict[str, Finding] = {}
    for found in findings:
        first = chosen.setdefault(topic := stage_of_any(found.topic), found)
        if found.verdict == "doubtful" and first.verdict != "doubtful":
            chosen[topic] = found
    return list(chosen.values())


def convergence(stage: str, losses: Float[np.ndarray, "steps"]) -> Finding:
    """Sets the last tenth of the steps against the tenth before it."""
    topic, tenth = f"ELBO of {stage}", len(losses) // 10
    if len(losses) < _FEWEST_STEPS:
        return Finding(
            topic, "not judged", f"Its steps ({len(losses)}) are too few to show whether it has settled."
        )
    before, last = losses[-2 * tenth : -tenth], losses[-tenth:]
    gain = before.mean() - last.mean()
    noise = np.sqrt((np.diff(before).var() + np.diff(last).var()) / 2 / tenth)
    change = f"Late in {len(losses):,} steps, the loss went from {before.mean():.4g} to {last.mean():.4g}"
    if abs(gain) <= max(_SETTLED_NATS, _SETTLED_SHARE * abs(last.mean())):
        return Finding(topic, "fine", f"{change}, so it has settled.")
    if abs(gain) <= 3 * noise:
        return Finding(topic, "fine", f"{change}, which is within the noise of its steps.")
    advice = "still falling. Train for more steps" if gain > 0 else "rising. Try another seed or guide"
    return Finding(topic, "doubtful", f"{change}, so it is {advice}.")


def _fit(result: Result, losses: dict[str, np.ndarray]) -> Iterator[Finding]:
    run, chains = result._origin.run, False
    refits = run.refit.layers if run.refit else {}
    for stage, history in losses.items():
        found, refit = convergence(stage, history), refits.get(weight_site(stage.split()[0]))
        # A refit is judged while its rate is still whole. After that, any curve is flat.
        if refit and refit.settled is not None:
            state = "had settled" if refit.settled else "was still rising. Refit with more steps"
            text = f"Before its learning rate fell, in {len(history):,} steps, the ELBO {state}."
            found = Finding(found.topic, "fine" if refit.settled else "doubtful", text)
        yield found
    for site, refit in refits.items():
        if overwhelmed := refit.overwhelmed(network_of(site)):
            yield Finding(f"prior of {network_of(site)}", "doubtful", overwhelmed)
    for layer in run.layers:
        refit = refits.get(weight_site(network_of(layer)))
        if refit and isinstance(run.options.of_layer(layer)[1], NUTS) and result._origin.snapshot:
            for guide in result._origin.model()._networks.owners_of(network_of(layer)):
                draws = guide.posterior(layer).draws.flatten(2).cpu().numpy()
                yield _mixing(stage_in(guide.component, layer), draws, refit.divergences or 0)
            chains = True
    if not losses and not chains:
        yield Finding("ELBO", "not judged", "The run holds no record of its losses.")
    if all(map(run.is_point, run.layers)) and not (run.training and run.training.components > 1):
        yield Finding(
            "weights", "not judged", "They are a point estimate, so no doubt about them is counted."
        )


def _mixing(part: str, chains: Float[np.ndarray, "chains draws weights"], divergences: int) -> Finding:
    topic, diverged = f"NUTS on {part}", f"{divergences:,} of {chains[..., 0].size:,} trajectories diverged."
    if len(chains) < 2 or chains.shape[1] < 4:
        return Finding(
            topic,
            "doubtful" if divergences else "not judged",
            f"r-hat needs two chains of four draws. {diverged}",
        )
    some = chains[..., :: chains.shape[-1] // _WATCHED_WEIGHTS + 1]
    r_hat, size = arviz_export.mixing(np.concatenate([some, chains.std(-1, keepdims=True)], -1))
    text = (
        f"Across {len(chains)} chains, over {some.shape[-1]} weights and the layer's size, r-hat is at most "
        f"{r_hat:.2f} and the effective sample size at least {size:.0f}. {diverged}"
    )
    return Finding(topic, "fine" if r_hat < _LARGEST_R_HAT and not divergences else "doubtful", text)


def _pareto_k(result: Result) -> Finding:
    rows = [row for row, answer in enumerate(result.answer) if answer is not None]
    origin, topic = result._origin, "Pareto k"
    if (
        origin.state.fitted
        and (fitted := np.array(rows, int)[origin.state.fitted.has_answer(origin.split[rows])]).size
    ):
        rows = fitted.tolist()
    some = result[rows[:: len(rows) // _LOO_ROWS + 1]]
    if why := posterior_draws.why_no_loo(origin, some._origin.split) if rows else "no question was answered":
        scored = any(answer and truth for answer, truth in zip(result.answer, result._observed, strict=True))
        score = f" The log score on these questions is {result.log_score().value:.3f}." if scored else ""
        return Finding(topic, "not judged", f"Leave-one-out does not apply: {why}.{score}")
    loo = some.loo()
    large = int((loo.pareto_k > _LARGE_K).sum())
    text = f"{large:,} of {len(some):,} fitted answers have k above {_LARGE_K}"
    if large > _LARGE_K_SHARE * len(some):
        return Finding(
            topic, "doubtful", f"{text}, so do not trust loo. Use the log score on held-out questions."
        )
    return Finding(topic, "fine", f"{text}. Even so, loo from a guide's draws may be biased.")


def _monte_carlo_error(result: Result) -> Finding:
    """That of independent draws, which is at least that of the stratified ones that `predict` makes."""
    topic, draws = "Monte Carlo error", result._origin.draws
    given = [
        prediction
        for prediction in result
        if prediction.answer and prediction.p_valid and not prediction.abstain
    ]
    if not given:
        return Finding(topic, "not judged", "The model abstained on every question.")
    chance = np.array([prediction.probabilities[prediction.answer or ""] for prediction in given])
    errors = np.sqrt(chance * (1 - chance) / [draws * (prediction.p_valid or 1) for prediction in given])
    typical, worst = np.median(errors), np.percentile(errors, 95)
    text = f"With {draws:,} draws, a confidence is off by about {typical:.3f}, and 1 in 20 by {worst:.3f}."
    if worst <= _LARGEST_ERROR:
        return Finding(topic, "fine", text)
    needed = int(np.ceil(draws * (worst / _LARGEST_ERROR) ** 2))
    return Finding(topic, "doubtful", f"{text} {needed:,} draws would bring that to {_LARGEST_ERROR}.")


def _seed_agreement(runs: Sequence[Result]) -> Finding:
    topic = "agreement between seeds"
    if len(runs) < 2:
        return Finding(
            topic, "not judged", "One fit cannot show it. Fit with other seeds, and give all their results."
        )
    pairs = list(combinations(runs, 2))
    distance = np.mean([first.distance_from(second) for first, second in pairs])
    seeds = {
        (record.training and record.training.options.seed, record.refit and record.refit.seed)
        for record in (run._origin.run for run in runs)
    }
    if len({apart_from_seed(run._origin) for run in runs}) > 1:
        return Finding(topic, "not judged", "The runs differ in more than their seed. compare says how.")
    if len(seeds) < 2:
        return Finding(topic, "not judged", "All the runs were fitted with the same seed.")
    same = np.mean(
        [a.answer == b.answer for pair in pairs for a, b in zip(*pair, strict=True) if a.answer and b.answer]
    )
    text = (
        f"On average, two runs give the same answer to {same:.1%} of the questions, and their "
        f"probabilities are {distance:.3f} apart in total variation."
    )
    if same >= _AGREEMENT:
        return Finding(topic, "fine", text)
    return Finding(topic, "doubtful", f"{text} One run's confidences know nothing of this.")
