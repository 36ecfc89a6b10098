import numpy as np
import pytest
from checks import SIGMAS

from numpyro_sb.adaptation.estimators import (
    Estimate,
    estimate_by_bridge,
    estimate_by_importance,
    estimate_pareto_k,
    pool_estimates,
)


@pytest.mark.parametrize("spread", [0.5, 3.0])
def test_stated_errors_match_the_scatter(spread):
    """Log weights N(∓s²/2, s²) under q and π are those of Z = 1."""
    rng, repeats = np.random.default_rng(0), 300
    noise = spread * rng.normal(size=(repeats, 2, 64, 16))
    estimates = [estimate_by_bridge(a - spread**2 / 2, b + spread**2 / 2) for a, b in noise]
    if spread < 1:
        estimates = [
            *estimates[::2],
            *(estimate_by_importance(a - spread**2 / 2) for a, _ in noise[1::2]),
        ]
    z = np.array([estimate.log_value / estimate.standard_error for estimate in estimates])
    assert abs(z.mean()) < SIGMAS / np.sqrt(repeats)
    assert abs(z.std() - 1) < SIGMAS / np.sqrt(2 * repeats)


@pytest.mark.parametrize("shape", [0.3, 0.9])
def test_pareto_k_finds_the_tail(shape):
    log_weights = shape * np.random.default_rng(0).exponential(size=40_000)
    assert abs(estimate_pareto_k(log_weights) - shape) < SIGMAS * (1 + shape) / np.sqrt(600)


def test_constant_weights_have_no_tail():
    assert estimate_pareto_k(np.zeros((64, 16))) == 0


def test_chains_pool_on_the_scale_of_z_and_disagreement_widens_the_error():
    value, error, agreement = pool_estimates(
        [Estimate(0.0, 0.01, 100), Estimate(np.log(3), 0.01, 100)]
    )
    assert value == pytest.approx(np.log(2))
    assert error == pytest.approx(np.log(3) / 2)
    assert agreement < 1e-9
    assert pool_estimates([Estimate(0.0, 0.02, 100)] * 4)[1] == pytest.approx(0.01)
