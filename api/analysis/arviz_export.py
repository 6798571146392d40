"""The only module that imports ArviZ, whose releases 0.23 and 1 differ."""

import io
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces release 1, which is supported too
    import arviz

_NUDGE = 1e-9
_RESOLUTION = 0.1  # nats


class Loo(NamedTuple):
    """PSIS leave-one-out, in nats.

    Attributes:
        elpd: The sum over the answers of the log probability that each would have if it were left out.
        se: The standard error of that sum.
        effective_parameters: How much better the answers score when they are fitted than when left out.
        pareto_k: For each answer, how unreliable its estimate is. Above 0.7, it cannot be trusted.
    """

    elpd: float
    se: float
    effective_parameters: float
    pareto_k: Float[np.ndarray, "questions"]

    def __repr__(self) -> str:
        return (
            f"<Loo of {len(self.pareto_k):,} answers: elpd {self.elpd:.4g} ± {self.se:.2g}, "
            f"{self.effective_parameters:.2g} effective parameters, "
            f"{(self.pareto_k > 0.7).sum():,} with k above 0.7>"
        )


def container(groups: Mapping[str, xr.Dataset]) -> Any:
    return arviz.InferenceData(**groups) if _before_one() else xr.DataTree.from_dict(dict(groups))


def as_netcdf(data: Any) -> bytes:
    """Made in memory, since HDF5 does not survive a full disk."""
    tree, file = data.to_datatree() if _before_one() else data, io.BytesIO()
    numbers = {
        group.path: {
            name: {"zlib": True} for name, values in group.data_vars.items() if values.dtype.kind in "biuf"
        }
        for group in tree.children.values()
    }
    tree.to_netcdf(file, engine="h5netcdf", encoding=numbers)
    return file.getvalue()


def without_ties(
    log_likelihood: Float[np.ndarray, "draws questions"], width: float = _NUDGE
) -> Float[np.ndarray, "draws questions"]:
    """ArviZ cannot fit a tail to equal values, as a sure answer has in every draw."""
    return log_likelihood + np.linspace(0, width, len(log_likelihood))[:, None]


def loo(log_likelihood: Float[np.ndarray, "draws questions"], floor: float) -> Loo:
    """A likelihood at the `floor` hides how heavy its tail is, so its k is infinite.

    k has no scale, and calls a tail heavy even if no draw's likelihood is a hundredth below another's. So it
    is taken of likelihoods that are spread a little.
    """
    exact, spread = (_psis(without_ties(log_likelihood, width)) for width in (_NUDGE, _RESOLUTION))
    elpd = np.asarray(exact.loo_i if _before_one() else exact.elpd_i)
    k = np.where(log_likelihood.min(0) <= np.log(floor) + _NUDGE, np.inf, spread.pareto_k)
    fitted = np.log(np.exp(log_likelihood).mean(0))
    return Loo(float(elpd.sum()), float(np.sqrt(len(elpd) * elpd.var())), float((fitted - elpd).sum()), k)


def _psis(log_likelihood: Float[np.ndarray, "draws questions"]) -> Any:
    answers = xr.Dataset({"answer": (("chain", "draw", "question"), log_likelihood[None])})
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # of large k, which the result holds
        return arviz.loo(container({"log_likelihood": answers}), pointwise=True, reff=1.0)


def mixing(chains: Float[np.ndarray, "chains draws quantities"]) -> tuple[float, float]:
    """The largest r-hat and the smallest effective sample size. Only for real Markov chains."""
    each = np.moveaxis(chains, -1, 0)
    return float(max(arviz.rhat(quantity) for quantity in each)), float(
        min(arviz.ess(quantity) for quantity in each)
    )


def _before_one() -> bool:
    return arviz.__version__.startswith("0.")
