"""The loss, of which every script with the method has a copy, against SciPy and independently derived values."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import integrate, optimize, special, stats

import sac_ggd_biev as sac

DELTA = torch.tensor(
    [[0.5, -2, 0.1, 4], [0.3, -1, 0.1, -3], [0.6, -1.5, 0.2, 1], [0.4, -2.5, 0, 0], [1.2, -1, 0.1, 9]],
    dtype=torch.float64,
)
BETA = torch.tensor([1.5, 1, 2, 0.5], dtype=torch.float64).expand(5, 4)


def to_raw_heads(*heads):
    """The outputs (..., K, H, B) that softplus + 1e-3 turns into these heads."""
    return (torch.stack(heads, -2) - 1e-3).expm1().log()


def draw_uniform(*shape, low=0.3, high=3):
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def compute_effective_batch(weights):
    return weights.sum(-1) ** 2 / (weights**2).sum(-1)


def compute_scipy_mbbe(delta):
    k = delta.shape[-2]
    return delta.var(-2, ddof=1) / (stats.kurtosis(delta, axis=-2, bias=False) / k + (k + 1) / (k - 1))


def test_likelihoods_match_scipy():
    delta, beta, alpha = draw_uniform(2, 5, 30, low=-5), draw_uniform(2, 5, 30), draw_uniform(2, 5, 30)
    exact = -stats.gennorm.logpdf(delta, beta, scale=alpha) - math.log(2)
    np.testing.assert_allclose(sac.ggd_nll(delta, beta, alpha, exact=True), exact, rtol=1e-10)
    magnitude = (delta.abs() / alpha).numpy()
    np.testing.assert_allclose(
        sac.ggd_nll(delta, beta, alpha), exact - magnitude ** beta.numpy() + magnitude * beta.numpy()
    )
    gaussian = -2 * stats.norm.logpdf(delta, scale=alpha.sqrt()) - math.log(2 * math.pi)
    np.testing.assert_allclose(sac.gaussian_nll(delta, alpha), gaussian, rtol=1e-10)


@pytest.mark.parametrize("members", [4, 5, 11])
def test_mbbe_variance_matches_scipy(members):
    delta = torch.randn(2, members, 50, dtype=torch.float64)
    np.testing.assert_allclose(sac.mbbe_variance(delta), compute_scipy_mbbe(delta.numpy()), rtol=1e-9)


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1e-2, 1e3)])
def test_mbbe_variance_is_accurate_in_float32(scale, offset):
    delta = offset + scale * torch.randn(5, 200)
    np.testing.assert_allclose(sac.mbbe_variance(delta), compute_scipy_mbbe(delta.double().numpy()), rtol=1e-4)


def test_mbbe_variance_is_zero_for_equal_members_and_needs_four_members():
    assert sac.mbbe_variance(torch.full((5, 3), 0.1)).tolist() == [0, 0, 0]
    with pytest.raises(ValueError, match="at least 4 members"):
        sac.mbbe_variance(torch.randn(3, 8))


@pytest.mark.parametrize("batch", [64, 128, 256])
def test_min_effective_batch_under_one_is_fraction_of_batch(batch):
    variance = torch.randn(batch, dtype=torch.float64).mul(3).exp()
    xi = optimize.brentq(lambda xi: compute_effective_batch(1 / (variance.numpy() + xi)) - 0.9 * batch, 0, 1e9)
    exact = 1 / (variance + xi)
    np.testing.assert_allclose(sac.inverse_variance_weights(variance, 0.9), exact / exact.sum(), rtol=0.02)


def test_worked_example():
    np.testing.assert_allclose(sac.ggd_nll(DELTA, BETA)[0], [0.64769, 2, 0.07922, 2.69315], atol=1e-5)
    np.testing.assert_allclose(sac.ggd_nll(DELTA, BETA, exact=True)[0], [0.25124, 2, -0.11078, 2.69315], atol=1e-5)
    variance = sac.mbbe_variance(DELTA)
    np.testing.assert_allclose(variance, [0.05867, 0.35345, 0.00263, 12.97742], atol=1e-5)
    weights = sac.inverse_variance_weights(variance, 2)
    np.testing.assert_allclose(weights, [0.28209, 0.07128, 0.64447, 0.00216], atol=2e-3)

    def compute_loss(**flags):
        loss = sac.CriticLoss(reduction="paper", min_effective_batch=2, **flags)
        return loss(DELTA, 0 * DELTA, to_raw_heads(BETA), 0.99)[0].item()

    assert compute_loss(regularizer="none") == pytest.approx(0.830307, abs=1e-6)
    assert 0.869479 <= compute_loss() <= 0.8788
    assert compute_loss(reg_loss="mae", reg_lambda=1) - 0.830307 == pytest.approx(0.355093, rel=0.01)


def test_every_variant_matches_numpy():
    target, value, head = draw_uniform(2, 5, 12, low=-3), draw_uniform(2, 5, 12), draw_uniform(2, 5, 12)
    delta, h = (target - value).numpy(), head.numpy()
    terms = {
        "ggd": h * abs(delta) - np.log(h) + special.gammaln(1 / h),
        "gaussian": delta**2 / h + np.log(h),
        "mse": delta**2,
        "mae": abs(delta),
    }
    variances = {"biev": compute_scipy_mbbe(delta), "biv": 0.81 * value.numpy().var(1, ddof=1), "none": None}
    risks = {"averse": h, "seeking": 1 / h, "none": np.ones_like(h)}
    for flags in itertools.product(terms, risks, variances, ["mse", "mae"], ["paper", "released"]):
        critic_loss, risk, regularizer, reg_loss, reduction = flags
        r = risks[risk if critic_loss == "ggd" else "none"]
        if reduction == "paper":
            expected = (r / r.sum(2, keepdims=True) * terms[critic_loss]).sum() / 10
        elif critic_loss == "ggd":
            expected = (r / r.sum(1, keepdims=True) * terms[critic_loss]).sum() / 24
        else:
            expected = terms[critic_loss].sum() / 24 / (2 if critic_loss == "gaussian" else 1)
        if regularizer != "none":
            w = 1 / variances[regularizer][:, None]
            expected += 0.3 * (w / w.sum(2, keepdims=True) * terms[reg_loss]).sum() / (10, 24)[reduction == "released"]
        loss = sac.CriticLoss(critic_loss, risk, False, False, regularizer, reg_loss, 0.3, 0, reduction)
        heads = to_raw_heads(head)[:, :, : len(loss.head_names)]
        assert loss(target, value, heads, 0.9)[0].item() == pytest.approx(expected, rel=1e-9), flags


def test_alpha_head_with_exact_nll_is_the_true_likelihood():
    delta, heads = draw_uniform(5, 12, low=-3), draw_uniform(5, 2, 12, low=-2)
    beta, alpha = 0.1 + 3.9 * special.expit(heads[:, 0].numpy()), np.logaddexp(0, heads[:, 1].numpy()) + 1e-3
    loss = sac.CriticLoss("ggd", "none", alpha_head=True, exact_nll=True, regularizer="none", reduction="paper")
    expected = -stats.gennorm.logpdf(delta, beta, scale=alpha).mean() - math.log(2)
    assert loss(delta, 0 * delta, heads, 0.99)[0].item() == pytest.approx(expected, rel=1e-9)


def test_targets_and_weights_carry_no_gradient():
    target, value, heads = (
        x.requires_grad_() for x in (draw_uniform(5, 40, low=-3), draw_uniform(5, 40), draw_uniform(5, 1, 40))
    )
    sac.CriticLoss(reduction="paper")(target, value, heads, 0.99)[0].backward()
    delta, beta = (target - value).detach(), torch.nn.functional.softplus(heads.detach()[:, 0]) + 1e-3
    r, w = beta / beta.sum(1, keepdim=True), sac.inverse_variance_weights(sac.mbbe_variance(delta), 16)
    assert target.grad is None
    torch.testing.assert_close(value.grad, -(r * beta * delta.sign() + 0.2 * w * delta) / 5)
    grad = delta.abs() - 1 / beta - torch.digamma(1 / beta) / beta**2
    torch.testing.assert_close(heads.grad[:, 0], r * grad * heads.detach()[:, 0].sigmoid() / 5)


def test_released_risk_weights_carry_a_gradient():
    loss = sac.CriticLoss(reduction="released", regularizer="none")
    assert torch.autograd.gradcheck(
        lambda heads: loss(DELTA, 0 * DELTA, heads, 0.99)[0], to_raw_heads(BETA).requires_grad_()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_weights_reach_min_effective_batch_at_any_scale(dtype):
    for scale, log_std, batch, min_batch in itertools.product(
        [1e-9, 1e-3, 1, 1e25], [0.1, 3, 15], [2, 17, 256], [16, 192]
    ):
        variance = (scale * (log_std * torch.randn(4, batch, dtype=torch.float64)).exp()).clamp(max=1e38).to(dtype)
        weights = sac.inverse_variance_weights(variance, min_batch).double()
        required_batch, batch_without_xi = (
            min(min_batch, batch - 1),
            compute_effective_batch(1 / variance.double().clamp(min=1e-6)),
        )
        np.testing.assert_allclose(weights.sum(-1), 1, rtol=1e-5)
        assert (compute_effective_batch(weights) >= required_batch * (1 - 1e-5)).all()
        assert (
            compute_effective_batch(weights) <= (batch_without_xi * (1 + 1e-4)).clamp(min=1.1 * required_batch)
        ).all()


def test_xi_matches_scipy_root():
    variance = (3 * torch.randn(256, dtype=torch.float64)).exp().numpy()
    xi = optimize.brentq(lambda xi: compute_effective_batch(1 / (variance + xi)) - 64, 0, 1e6)
    weights = sac.inverse_variance_weights(torch.tensor(variance), 64)
    np.testing.assert_allclose(weights, 1 / (variance + xi) / (1 / (variance + xi)).sum(), rtol=0.02)


@pytest.mark.parametrize(
    "flags", [{}, {"alpha_head": True}, {"exact_nll": True}, {"critic_loss": "gaussian", "regularizer": "biv"}], ids=str
)
def test_gradients_stay_finite(flags):
    loss = sac.CriticLoss(**flags)
    errors = [torch.zeros(5, 32), 1e7 * torch.randn(5, 32), torch.randn(32).expand(5, 32), torch.randn(5, 1)]
    for delta, output in itertools.product(errors, [-100.0, -1.0, 100.0]):
        value = torch.zeros_like(delta, requires_grad=True)
        heads = torch.full((5, len(loss.head_names), delta.shape[1]), output, requires_grad=True)
        total, _ = loss(delta, value, heads, 0.99)
        assert all(x.isfinite().all() for x in (total, *torch.autograd.grad(total, [value, heads])))


def compute_stable_loss(target, value, beta, loc, critic_loss, regularizer, min_batch):
    """One twin's loss with lambda = 0.3 and gamma = 0.9, and its gradients, derived analytically."""
    delta, (members, batch) = target - value, value.shape
    s = abs(delta).mean() if critic_loss in ("ggd", "gaussian") else 1.0
    z, r = (delta - loc) / s, beta / beta.sum(1, keepdims=True) if critic_loss == "ggd" else 1 / batch
    nll, grad, head_grad = {
        "ggd": (
            beta * abs(z) - np.log(beta) + special.gammaln(1 / beta),
            beta * np.sign(z),
            abs(z) - 1 / beta - special.digamma(1 / beta) / beta**2,
        ),
        "gaussian": (z**2 / beta + np.log(beta), 2 * z / beta, 1 / beta - z**2 / beta**2),
        "mse": (z**2, 2 * z, 0 * z),
    }[critic_loss]
    if regularizer == "biev":
        v = np.minimum(compute_scipy_mbbe(delta), compute_scipy_mbbe(target))
    else:
        v = np.minimum(0.81 * value.var(0, ddof=1), target.var(0, ddof=1))
    xi = (delta**2).mean()
    if min_batch:
        xi = optimize.brentq(lambda xi: compute_effective_batch(1 / (v + xi)) - min_batch, 0, 1e6, xtol=1e-14)
    w = 1 / (v + xi) / (1 / (v + xi)).sum()
    loss = (s**2 * r * nll + 0.3 * w * delta**2).sum()
    return [x / members for x in (loss, -s * r * grad, -0.6 * w * delta, s * r * head_grad)]


@pytest.mark.parametrize("critic_loss", ["ggd", "gaussian", "mse"])
@pytest.mark.parametrize("regularizer", ["biev", "biv"])
@pytest.mark.parametrize(("min_batch", "tolerance"), [(None, 1e-9), (36, 3e-3)])
def test_stable_loss_matches_numpy(critic_loss, regularizer, min_batch, tolerance):
    target, beta = draw_uniform(5, 40, low=-3) * draw_uniform(40) ** 2, draw_uniform(2, 5, 40)
    loc = draw_uniform(2, 5, 40, low=-3) * (critic_loss == "ggd")
    value = (
        draw_uniform(2, 5, 40) * draw_uniform(40) * torch.tensor([1, 9])[:, None, None]
    ).requires_grad_()  # the twins differ
    loss = sac.CriticLoss(critic_loss, regularizer=regularizer, reg_lambda=0.3, min_effective_batch=min_batch)
    heads = torch.cat([to_raw_heads(beta), loc[:, :, None]], 2).requires_grad_()
    total, diagnostics = loss(target, value, heads[:, :, : len(loss.head_names)], 0.9, diagnose=True)
    value_grad, head_grad = torch.autograd.grad(total, [value, heads], materialize_grads=True)

    twins = zip(value.detach().numpy(), beta.numpy(), loc.numpy(), strict=True)
    expected = [compute_stable_loss(target.numpy(), *twin, critic_loss, regularizer, min_batch) for twin in twins]
    losses, nll_grad, regularizer_grad, beta_grad = map(np.array, zip(*expected, strict=True))
    assert total.item() == pytest.approx(losses.mean(), rel=tolerance)
    np.testing.assert_allclose(
        value_grad, (nll_grad + regularizer_grad) / 2, atol=tolerance * abs(regularizer_grad).max()
    )
    np.testing.assert_allclose(
        head_grad[:, :, 0], beta_grad / 2 * to_raw_heads(beta)[:, :, 0].sigmoid().numpy(), rtol=1e-7
    )
    np.testing.assert_allclose(head_grad[:, :, 1], nll_grad / 2 * (critic_loss == "ggd"), rtol=1e-9)
    fraction = abs(regularizer_grad).sum() / (abs(nll_grad).sum() + abs(regularizer_grad).sum())
    assert diagnostics["second_term_share"].item() == pytest.approx(fraction, rel=tolerance)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"critic_loss": "gaussian", "regularizer": "biv"},
        {"alpha_head": True, "exact_nll": True},
        {"min_effective_batch": 16},
        {"loc_head": False, "reg_lambda": 0.1, "reg_loss": "mae"},
    ],
    ids=str,
)
def test_stable_gradient_is_proportional_to_reward_scale(flags):
    loss = sac.CriticLoss(**flags)
    target, value = torch.randn(2, 5, 128) * torch.rand(128) ** 2
    raw_heads = torch.randn(5, len(loss.head_names), 128)

    def compute_gradient(scale):
        units = torch.tensor([scale if name == "loc" else 1.0 for name in loss.head_names])[:, None]
        inputs = (scale * value).requires_grad_(), (units * raw_heads).requires_grad_()
        grads = torch.autograd.grad(loss(scale * target, *inputs, 0.99)[0], inputs)
        return torch.cat([grad.flatten() for grad in grads]) / scale

    for scale in (1e-4, 1e4):
        torch.testing.assert_close(compute_gradient(scale), compute_gradient(1.0), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(("flags", "expected_value"), [({}, 2), ({"loc_head": False, "reg_loss": "mae"}, 0)], ids=str)
def test_default_converges_to_mean_and_robust_setting_to_median(flags, expected_value):
    """The target is 10 with probability 0.2, and otherwise 0."""
    loss, target = sac.CriticLoss(**flags), (10.0 * (torch.arange(20) < 4)).expand(5, 20)
    outputs = torch.ones(5, 1 + len(loss.head_names), 1, requires_grad=True)
    optimizer = torch.optim.Adam([outputs])
    for learning_rate in np.linspace(0.1, 0, 400):
        optimizer.param_groups[0]["lr"] = learning_rate
        per_sample = outputs.expand(-1, -1, 20)
        sac.step_optimizer(optimizer, loss(target, per_sample[:, 0], per_sample[:, 1:], 0.99)[0])
    np.testing.assert_allclose(outputs.detach()[:, 0], expected_value, atol=0.1)


@pytest.mark.parametrize("reduction", ["stable", "paper", "released"])
def test_weights_multiply_per_sample_gradients(reduction):
    loss = sac.CriticLoss(reduction=reduction)
    target, weights = draw_uniform(5, 12, low=-3), draw_uniform(12)
    inputs = draw_uniform(2, 5, 12).requires_grad_(), draw_uniform(2, 5, len(loss.head_names), 12).requires_grad_()
    unweighted, weighted = (
        torch.autograd.grad(loss(target, *inputs, 0.9, weights=x)[0], inputs) for x in (None, weights)
    )
    torch.testing.assert_close(weighted, [weights * grad for grad in unweighted])
    with pytest.raises(ValueError, match="each sample needs one weight"):
        loss(target, *inputs, 0.9, weights=weights[:, None])


def test_min_effective_batch_of_one_is_whole_batch():
    variance = torch.randn(256, dtype=torch.float64).mul(3).exp()
    batch_sizes = [compute_effective_batch(sac.inverse_variance_weights(variance, fraction)) for fraction in (0.99, 1)]
    assert 253 < batch_sizes[0] < 255 <= batch_sizes[1]


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(["stable", "paper", "released"], 2)))
def test_replacing_reduction_replaces_its_defaults(old, new):
    loss = replace(sac.CriticLoss(reduction=old), reduction=new)
    settings = [loss.settings[name] for name in ("reg_lambda", "min_effective_batch", "loc_head")]
    assert settings == ([1, None, True] if new == "stable" else [0.1, 16, False])
    assert replace(sac.CriticLoss(reduction=old, reg_lambda=0), reduction=new).settings["reg_lambda"] == 0


@pytest.mark.parametrize("flags", [{"regularizer": "none"}, {"reg_lambda": 0}, {"critic_loss": "gaussian"}], ids=str)
def test_loc_head_is_disabled_where_value_would_be_unidentifiable(flags):
    assert "loc" not in sac.CriticLoss(**flags).head_names
    with pytest.raises(ValueError, match="--loc-head needs"):
        sac.CriticLoss(**flags, loc_head=True)


@pytest.mark.parametrize(("batch", "termination_count"), [(128, 16), (256, 3), (1024, 1)])
def test_terminations_keep_their_fraction_of_w_when_members_differ_by_constants(batch, termination_count):
    value, terminated = (50 + draw_uniform(5, 1, low=-1)).expand(5, batch), torch.arange(batch) < termination_count
    target, heads = 1 + 0.9 * value * ~terminated, torch.zeros(5, 0, batch)

    def compute_weight_fraction(reduction):
        """With absolute errors, the magnitude of a sample's gradient is 1 / B + w."""
        loss = sac.CriticLoss("mae", reg_loss="mae", reg_lambda=1, reduction=reduction)
        leaf = value.clone().requires_grad_()
        loss(target, leaf, heads, 0.9)[0].backward()
        return (leaf.grad.abs().sum(0) - 1 / batch)[terminated].sum()

    assert compute_weight_fraction("stable") >= termination_count / batch > 50 * compute_weight_fraction("paper")


def test_diagnostics_are_in_environment_units():
    """The environment's rewards were divided by 7."""
    target, value, beta, alpha = (
        1e3 * draw_uniform(2, 5, 30, low=-3),
        draw_uniform(2, 5, 30),
        draw_uniform(2, 5, 30),
        draw_uniform(2, 5, 30),
    )
    unit = 7 * (target - value).abs().mean((1, 2), keepdim=True).expand(2, 5, 30)
    for flags, heads, expected in (
        ({}, to_raw_heads(beta, alpha), {"beta": beta, "alpha": unit, "loc": 7 * to_raw_heads(alpha)[:, :, 0]}),
        ({"alpha_head": True, "loc_head": False}, to_raw_heads(beta, alpha), {"beta": beta, "alpha": unit * alpha}),
        ({"critic_loss": "gaussian"}, to_raw_heads(alpha), {"variance": unit**2 * alpha}),
        ({"reduction": "paper"}, to_raw_heads(beta), {"beta": beta, "alpha": torch.full_like(beta, 7)}),
    ):
        _, diagnostics = sac.CriticLoss(**flags)(target, value, heads, 0.99, reward_scale=7)
        del diagnostics["effective_batch"]
        torch.testing.assert_close(diagnostics, {"td_error": 7 * (target - value), **expected})


@pytest.mark.parametrize("critic_loss", ["mse", "mae"])
def test_mse_and_mae_are_equal_under_stable_and_paper(critic_loss):
    inputs = draw_uniform(5, 30), draw_uniform(5, 30), torch.zeros(5, 0, 30), 0.99
    stable, paper = (
        sac.CriticLoss(critic_loss, regularizer="none", reduction=x)(*inputs)[0] for x in ("stable", "paper")
    )
    assert stable == paper


@pytest.mark.parametrize("name", ["critic_loss", "risk_weighting", "regularizer", "reg_loss", "reduction"])
def test_misspelled_choice_is_rejected(name):
    with pytest.raises(ValueError, match=f"{name} must be one of"):
        sac.CriticLoss(**{name: getattr(sac.CriticLoss(), name).upper()})


@pytest.mark.parametrize(
    ("target", "value", "heads", "message"),
    [
        ((8,), (5, 8), (5, 1, 8), "its own target"),
        ((1, 8), (5, 8), (5, 1, 8), "its own target"),
        ((5, 8, 1), (5, 8), (5, 1, 8), "its own target"),
        ((2, 5, 8), (5, 8), (5, 1, 8), "its own target"),
        ((5, 8), (5, 8), (5, 8), "does not fit the heads"),
        ((5, 8), (5, 8), (5, 1, 8), "does not fit the heads"),
        ((5, 8), (2, 5, 8), (5, 2, 8), "does not fit the heads"),
    ],
)
def test_shapes_that_would_broadcast_incorrectly_are_rejected(target, value, heads, message):
    with pytest.raises(ValueError, match=message):
        sac.CriticLoss()(torch.randn(target), torch.randn(value), torch.randn(heads), 0.99)


def test_expected_abs_error_of_gaussian_head_matches_scipy():
    variance = torch.tensor([0.01, 1, 30], dtype=torch.float64)
    expected = stats.halfnorm.mean(scale=variance.sqrt())
    np.testing.assert_allclose(sac.CriticLoss("gaussian").expected_abs_error({"variance": variance}), expected)


@pytest.mark.parametrize("beta", [0.5, 1, 2, 4])
def test_expected_abs_error_of_exact_nll_matches_numerical_integral(beta):
    expected, _ = integrate.quad(lambda x: 2 * x * stats.gennorm.pdf(x, beta, scale=3), 0, np.inf)
    params = {"beta": torch.tensor(float(beta)), "alpha": torch.tensor(3.0)}
    actual = sac.CriticLoss(alpha_head=True, exact_nll=True).expected_abs_error(params)
    assert actual.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("alpha", [None, 3.0])
@pytest.mark.parametrize("scale", [0.1, 1, 20])
def test_expected_abs_error_recovers_mean_magnitude_from_fitted_beta(scale, alpha):
    magnitudes = scale * abs(np.random.default_rng(0).standard_t(5, 1000))

    def compute_nll(beta):
        return np.mean(beta * magnitudes / (alpha or 1) - np.log(beta) + special.gammaln(1 / beta))

    beta = optimize.minimize_scalar(compute_nll, bounds=(0.01, 5), options={"xatol": 1e-9}).x
    params = {"beta": torch.tensor(beta)} | ({"alpha": torch.tensor(alpha)} if alpha else {})
    actual = sac.CriticLoss(alpha_head=bool(alpha)).expected_abs_error(params)
    assert actual.item() == pytest.approx(magnitudes.mean(), rel=1e-4)


def test_expected_abs_error_is_positive_where_closed_form_is_negative():
    actual = sac.CriticLoss().expected_abs_error({"beta": torch.tensor([2.2, 5, 100])})
    assert ((actual > 0) & (actual <= 1e-3)).all()


@pytest.mark.parametrize("critic_loss", ["mse", "mae"])
def test_expected_abs_error_needs_head(critic_loss):
    with pytest.raises(ValueError, match=f"--critic-loss {critic_loss} has no head"):
        sac.CriticLoss(critic_loss).expected_abs_error({})
