"""Maximum-likelihood fits to TD errors, and the calibration of an uncertainty head.

Errors are (K members, N samples). Members share their samples, so BIC and the bootstrap count N, not K * N.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import optimize, special, stats

from ggd_td.errors import InputError
from ggd_td.heads import compute_expected_error, get_error_distribution

FAMILIES = {
    "gaussian": stats.norm,
    "laplace": stats.laplace,
    "ggd": stats.gennorm,
    "gumbel_right": stats.gumbel_r,
    "gumbel_left": stats.gumbel_l,
}
BETA_RANGE = (0.1, 20.0)
COVERAGE_LEVELS = (0.5, 0.9, 0.99)
MAX_BOOTSTRAP_BLOCKS = 8192


class FitError(InputError):
    """No GGD can be fitted to the errors. The message names the cause."""


@dataclass(frozen=True)
class Fit:
    parameters: dict[str, float]  # SciPy's: loc, scale and, for the GGD, beta
    bic: float
    ks: float  # the Kolmogorov-Smirnov statistic


def compute_profile_likelihood(beta: Any, mean_power: Any) -> Any:
    """Mean log-likelihood of a GGD at its optimal scale, given the mean of |x - loc| ** beta."""
    return np.log(beta / 2) - special.gammaln(1 / beta) - (np.log(beta * mean_power) + 1) / beta


def fit_ggd(x: np.ndarray) -> dict[str, float]:
    """For standardized values (n,). The scale has a closed form, so only loc and beta are optimized."""

    def compute_nll(point: np.ndarray) -> float:
        loc, beta = point[0], np.exp(point[1])
        return -compute_profile_likelihood(beta, np.mean(np.abs(x - loc) ** beta))

    # Derivative-free: below beta = 1 the likelihood has a cusp at every value.
    options = {"initial_simplex": [[0, 0], [0.05, 0], [0, 0.5]], "xatol": 1e-4, "fatol": 1e-7}
    bounds = [(None, None), tuple(np.log(BETA_RANGE))]
    loc, log_beta = optimize.minimize(compute_nll, [0, 0], method="Nelder-Mead", bounds=bounds, options=options).x
    beta = np.exp(log_beta)
    return {"beta": beta, "loc": loc, "scale": (beta * np.mean(np.abs(x - loc) ** beta)) ** (1 / beta)}


def fit_families(errors: np.ndarray) -> dict[str, Fit]:
    values = np.sort(errors, axis=None)
    sample_count = errors.shape[1]
    # Standardizing makes every tolerance independent of the errors' scale.
    center = np.median(values)
    scale = np.median(np.abs(values - center)[values != center])
    x = (values - center) / scale
    fits = {}
    for name, family in FAMILIES.items():
        params = fit_ggd(x) if name == "ggd" else dict(zip(("loc", "scale"), family.fit(x), strict=True))
        # SciPy's Laplace takes the log of a density that underflows in the tails. It is the GGD with beta = 1.
        log_density = stats.gennorm.logpdf(x, 1, **params) if name == "laplace" else family.logpdf(x, **params)
        bic = len(params) * np.log(sample_count) - 2 * sample_count * (log_density.mean() - np.log(scale))
        cdf_difference = family.cdf(x, **params) - np.arange(len(x)) / len(x)
        ks = max(cdf_difference.max(), 1 / len(x) - cdf_difference.min())
        params |= {"loc": center + scale * params["loc"], "scale": scale * params["scale"]}
        fits[name] = Fit({key: float(value) for key, value in params.items()}, float(bic), float(ks))
    return fits


def bootstrap_beta(errors: np.ndarray, loc: float, beta: float, resample_count: int = 400) -> tuple[float, float]:
    """A 95% percentile-bootstrap interval for the GGD's shape, resampling whole samples at the fitted location."""
    rng = np.random.default_rng(0)
    sample_count = errors.shape[1]
    distance = np.abs(errors - loc)
    distance /= distance.mean()
    grid = np.geomspace(max(beta / 3, BETA_RANGE[0]), min(beta * 3, BETA_RANGE[1]), 41)  # (G,)

    # Sums of distance ** beta are computed once for each random block of samples, and the blocks are resampled.
    block_count = min(sample_count, MAX_BOOTSTRAP_BLOCKS)
    block_index = rng.permutation(sample_count) % block_count
    block_sums = np.stack([np.bincount(block_index, (distance**b).mean(0)) for b in grid], 1)  # (blocks, G)
    resamples = (rng.integers(block_count, size=block_count) for _ in range(resample_count))
    counts = np.stack([np.bincount(resample, minlength=block_count) for resample in resamples])  # (resamples, blocks)
    mean_power = counts @ block_sums / (counts @ np.bincount(block_index))[:, None]
    likelihood = compute_profile_likelihood(grid, mean_power)  # (resamples, G)

    # Each maximum is the vertex of the parabola through the three grid points around it.
    peak = likelihood.argmax(1).clip(1, len(grid) - 2)
    left, middle, right = (likelihood[np.arange(resample_count), peak + shift] for shift in (-1, 0, 1))
    offset = ((right - left) / (2 * np.maximum(2 * middle - left - right, 1e-300))).clip(-1, 1)
    log_beta = np.log(grid[peak]) + offset * np.log(grid[1] / grid[0])
    low, high = np.exp(np.quantile(log_beta, [0.025, 0.975]))
    return float(low), float(high)


def check_ties(errors: np.ndarray) -> None:
    """A point mass is fitted as a sharp peak, and so as heavy tails. Rounding, which ties all values, is accepted."""
    values, counts = np.unique(errors, return_counts=True)
    padded = np.pad(counts, 1)
    spike_counts = np.where(counts > 3 * np.maximum(padded[:-2], padded[2:]), counts, 0)
    if spike_counts.max() >= max(10, errors.size / 100):
        fraction = spike_counts.max() / errors.size
        value = values[spike_counts.argmax()] + 0.0  # converts -0 to 0
        cause = f"{fraction:.0%} of the errors are exactly {value:g}, and such ties would be fitted as heavy tails"
        raise FitError(f"{cause}. If they are padding, remove them")


def check_beta_bounds(beta: float) -> None:
    low, high = BETA_RANGE
    if beta < 1.01 * low:
        raise FitError(f"the fit reached its bound of beta = {low}: the errors are tied, or mix very different scales")
    if beta > 0.99 * high:
        raise FitError(f"the fit reached its bound of beta = {high:g}: the errors are clipped, or multimodal")


def summarize_errors(errors: np.ndarray) -> dict[str, Any]:
    """Every family's fit, the best of them by BIC, and the GGD's parameters in the paper's notation."""
    check_ties(errors)
    fits = fit_families(errors)
    ggd = fits["ggd"].parameters
    check_beta_bounds(ggd["beta"])
    return {
        "beta": ggd["beta"],
        "beta_interval": bootstrap_beta(errors, ggd["loc"], ggd["beta"]),
        "alpha": ggd["scale"],
        "loc": ggd["loc"],
        "kurtosis": float(stats.kurtosis(errors / np.abs(errors).max(), axis=None)),
        "best": min(fits, key=lambda name: fits[name].bic),
        "fits": {name: {**fit.parameters, "bic": fit.bic, "ks": fit.ks} for name, fit in fits.items()},
    }


def compute_calibration(
    errors: np.ndarray, heads: dict[str, np.ndarray], exact_nll: bool = False
) -> dict[str, Any] | None:
    """Compares the errors with the magnitude that the heads predict: their mean, coverage and standardized shape."""
    expected_magnitude = compute_expected_error(heads, exact_nll)
    if expected_magnitude is None:
        return None
    family, beta = get_error_distribution(heads, exact_nll)
    errors = errors - heads.get("loc", 0.0)
    standardized = errors / expected_magnitude
    unit_magnitude = np.exp(special.gammaln(2 / beta) - special.gammaln(1 / beta))  # the mean |x| if alpha is 1
    with np.errstate(over="ignore"):  # an infinite power correctly lies outside every interval
        central_mass = special.gammainc(1 / beta, np.abs(standardized * unit_magnitude) ** beta)
    try:
        standardized_fit = summarize_errors(standardized) if np.ptp(standardized) else None
    except FitError:
        standardized_fit = None
    return {
        "distribution": family,
        "size_ratio": float(np.abs(errors).mean() / expected_magnitude.mean()),
        "coverage": {f"{level:.0%}": float(np.mean(central_mass <= level)) for level in COVERAGE_LEVELS},
        "standardized": standardized_fit,
    }
