import numpy as np
import pytest
from scipy import special, stats

from ggd_td.td_errors.fits import (
    FAMILIES,
    FitError,
    bootstrap_beta,
    compute_calibration,
    fit_families,
    summarize_errors,
)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize("beta", [0.3, 0.7, 2, 4])
def test_fit_recovers_shape_and_scale(beta, scale):
    errors = stats.gennorm.rvs(beta, 3 * scale, scale, (1, 20_000), random_state=0)
    result = fit_families(errors)["ggd"].parameters
    assert result["beta"] == pytest.approx(beta, rel=0.06)
    assert result["loc"] == pytest.approx(3 * scale, abs=0.1 * scale)
    assert result["scale"] == pytest.approx(scale, rel=0.05 / min(beta, 1) ** 1.5)  # heavy tails widen the error
    true_likelihood = stats.gennorm.logpdf(errors, beta, 3 * scale, scale).sum()
    assert stats.gennorm.logpdf(errors, **result).sum() > true_likelihood - 1


def test_fits_match_scipy():
    x = stats.gennorm.rvs(1.4, 2, 3, 3000, random_state=0)
    result = summarize_errors(x[None])
    assert result["kurtosis"] == pytest.approx(stats.kurtosis(x))
    for name, family in FAMILIES.items():
        *parameters, bic, ks = result["fits"][name].values()
        assert parameters == pytest.approx(family.fit(x), rel=2e-3)
        assert bic == pytest.approx(len(parameters) * np.log(3000) - 2 * family.logpdf(x, *parameters).sum())
        assert ks == pytest.approx(stats.kstest(x, family(*parameters).cdf).statistic)


@pytest.mark.parametrize("name", FAMILIES)
def test_bic_selects_true_family(name):
    shape = [0.6] if name == "ggd" else []
    assert summarize_errors(FAMILIES[name].rvs(*shape, size=(1, 4000), random_state=0))["best"] == name


def test_duplicate_members_add_no_evidence():
    errors = stats.gennorm.rvs(1.3, size=(1, 1000), random_state=0)
    one, five = summarize_errors(errors), summarize_errors(errors.repeat(5, 0))
    assert five["beta_interval"] == pytest.approx(one["beta_interval"], rel=1e-3)
    assert five["fits"]["ggd"]["bic"] == pytest.approx(one["fits"]["ggd"]["bic"])


@pytest.mark.parametrize("beta", [0.6, 2])
def test_beta_interval_has_nominal_coverage(beta):
    rng, covered = np.random.default_rng(0), []
    for _ in range(120):
        errors = stats.gennorm.rvs(beta, size=(1, 600), random_state=rng)
        low, high = summarize_errors(errors)["beta_interval"]
        covered.append(low <= beta <= high)
    assert 0.87 <= np.mean(covered) < 1


def test_beta_interval_shrinks_with_square_root_of_sample_count():
    errors = np.sort(stats.laplace.rvs(size=(1, 64_000), random_state=0))
    assert np.ptp(bootstrap_beta(errors[:, 8::16], 0, 1)) / np.ptp(bootstrap_beta(errors, 0, 1)) == pytest.approx(
        4, 0.25
    )


def test_outlier_and_ties_give_finite_fits():
    errors = np.concatenate([np.zeros(6000), stats.norm.rvs(size=4000, random_state=0), [1e9]])
    assert all(np.isfinite([fit.bic, fit.ks]).all() for fit in fit_families(errors[None]).values())


@pytest.mark.parametrize("names", [["beta"], ["beta", "alpha"], ["variance"]])
def test_calibrated_head_has_nominal_coverage(names):
    rng = np.random.default_rng(0)
    heads = {name: rng.uniform(0.5, 3, (2, 10_000)) for name in names}
    if "variance" in heads:
        errors = rng.normal(0, np.sqrt(heads["variance"]))
    else:
        errors = stats.gennorm.rvs(heads["beta"], scale=heads.get("alpha", 1), random_state=rng)
    result = compute_calibration(errors, heads, exact_nll=True)
    assert list(result["coverage"].values()) == pytest.approx([0.5, 0.9, 0.99], abs=0.01)
    assert result["size_ratio"] == pytest.approx(1, rel=0.05)
    assert compute_calibration(2 * errors, heads, exact_nll=True)["coverage"]["90%"] < 0.8


def test_optimal_head_of_paper_loss_has_nominal_coverage_around_loc():
    rng = np.random.default_rng(0)
    magnitudes, loc = np.repeat([[0.1, 1, 20]], 8000, 1), rng.normal(0, 5, (1, 24_000))
    betas = np.geomspace(0.1, 3, 5000)[:, None]
    optimal_beta = betas[(betas * [0.1, 1, 20] - np.log(betas) + special.gammaln(1 / betas)).argmin(0), 0]
    heads = {"beta": np.repeat([optimal_beta], 8000, 1), "alpha": np.full_like(loc, 3), "loc": loc}
    result = compute_calibration(rng.laplace(loc, 3 * magnitudes), heads)
    assert list(result["coverage"].values()) == pytest.approx([0.5, 0.9, 0.99], abs=0.01)
    assert (result["size_ratio"], result["standardized"]["beta"]) == pytest.approx((1, 1), rel=0.05)


def test_standardizing_distinguishes_gaussian_mixture_from_heavy_tails():
    rng = np.random.default_rng(0)
    variance = np.exp(2 * rng.normal(size=(1, 8000)))
    mixed, heavy = (np.sqrt(variance) * draw(size=8000) for draw in (rng.normal, rng.laplace))
    assert summarize_errors(mixed)["beta"] < 1
    assert compute_calibration(mixed, {"variance": variance})["standardized"]["best"] == "gaussian"
    assert compute_calibration(heavy, {"variance": variance})["standardized"]["best"] == "laplace"


@pytest.mark.parametrize(("fraction", "value"), [(0.2, 0), (0.03, 0), (0.2, -1)])
def test_ties_are_rejected(fraction, value):
    errors = stats.norm.rvs(size=(1, 4000), random_state=0)
    errors[0, : int(4000 * fraction)] = value
    with pytest.raises(FitError, match=f"{fraction:.0%} of the errors are exactly {value}"):
        summarize_errors(errors)


def test_rounded_errors_are_accepted():
    assert summarize_errors(stats.norm.rvs(size=(1, 4000), random_state=0).round(1))["beta"] == pytest.approx(
        2, rel=0.1
    )


def test_fit_at_beta_bound_is_rejected():
    rng = np.random.default_rng(0)
    with pytest.raises(FitError, match=r"bound of beta = 20.*clipped"):
        summarize_errors(rng.uniform(size=(1, 2000)))
    with pytest.raises(FitError, match=r"bound of beta = 0\.1.*different scales"):
        summarize_errors(rng.normal(size=(1, 2000)) * np.exp(10 * rng.normal(size=2000)))
