"""When ELBOs can be compared: only as bounds on one and the same evidence."""

from collections.abc import Mapping, Sequence

import pandas as pd

from cbns.executors.errors import InputError
from cbns.runs.record import Run


def elbo_table(methods: Mapping[str, Sequence[Run]]) -> pd.DataFrame:
    every = [(name, run) for name, runs in methods.items() for run in runs]
    first_name, first = every[0]
    for name, run in every:
        if run.options.prior != first.options.prior:
            raise _refusal(
                f"{first_name!r} has the prior {first.options.prior or 'flat'}, and {name!r} has "
                f"{run.options.prior or 'flat'}. An improper prior's is defined only up to a constant, and "
                "under proper ones each is a bound of unknown slack on another evidence"
            )
        if not run.same_own_priors(first.own_priors):
            raise _refusal(
                f"{first_name!r} and {name!r} have different priors of the name {run.options.prior}"
            )
        if run.options.kl_weight != first.options.kl_weight:
            raise _refusal(f"{first_name!r} and {name!r} have different KL weights")
    for name, run in every:
        if not run.refit or run.refit.elbo is None or any(map(run.is_point, run.layers)):
            raise _refusal(f"{name!r} has none, which needs a refit under a variational guide with noise")
    for name, runs in methods.items():
        if sorted(map(_target, runs)) != sorted(map(_target, methods[first_name])):
            raise _refusal(f"{first_name!r} and {name!r} are not refits of one model, with one seed and data")
    values = pd.Series([run.refit and run.refit.elbo for _, run in every], [name for name, _ in every])
    table = values.groupby(level=0, sort=False).agg(["mean", "std", "count"])
    return table.set_axis(["elbo", "sd", "seeds"], axis=1).rename_axis("method")


def _target(run: Run) -> str:
    assert run.refit and run.training
    examples = [layer.examples for layer in run.training.random_layers.values()]
    fit = (run.method, run.settings, run.training.options, run.training.supervision.fingerprint)
    return repr((fit, run.refit.fitted_with, run.refit.seed, examples))


def _refusal(why: str) -> InputError:
    return InputError(f"the ELBOs cannot be compared: {why}. Compare held-out log scores instead")
