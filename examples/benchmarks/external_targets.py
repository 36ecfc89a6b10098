"""NumPy likelihoods under independent uniform priors, with known evidence and a known marginal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import integrate, special, stats


class ExternalTarget(NamedTuple):
    log_likelihood: Callable[[np.ndarray], float]
    low: np.ndarray
    high: np.ndarray
    log_evidence: float
    threshold: float  # the first coordinate is below this with probability `probability`
    probability: float


def make_in_box(log_density, half_width, dim, threshold, probability) -> ExternalTarget:
    """`log_density` is normalised, and has negligible mass outside the box."""
    high = np.broadcast_to(np.asarray(half_width, float), dim)
    return ExternalTarget(log_density, -high, high, -np.log(2 * high).sum(), threshold, probability)


def make_on_grid(log_likelihood, low, high, threshold, size) -> ExternalTarget:
    """Two dimensions, integrated by the midpoint rule."""
    axes = [a + (b - a) * (np.arange(size) + 0.5) / size for a, b in zip(low, high, strict=True)]
    values = log_likelihood(np.stack(np.meshgrid(*axes, indexing="ij")))
    probability = special.softmax(values)[axes[0] < threshold].sum()
    log_evidence = special.logsumexp(values) - np.log(values.size)
    return ExternalTarget(
        log_likelihood, *np.array([low, high]), log_evidence, threshold, probability
    )


def make_gaussian(dim: int) -> ExternalTarget:
    scales = np.geomspace(0.1, 0.5, dim)
    covariance = np.outer(scales, scales) * 0.9 ** abs(np.subtract.outer(*[np.arange(dim)] * 2))
    return make_in_box(stats.multivariate_normal(np.ones(dim), covariance).logpdf, 10, dim, 1, 0.5)


def compute_normal(x, mean, scale):
    return np.sum(-0.5 * ((x - mean) / scale) ** 2 - np.log(scale) - 0.5 * np.log(2 * np.pi))


def make_ridge() -> ExternalTarget:
    def compute_log_density(x):
        return compute_normal(x[::2], 0, 1.0) + compute_normal(x[1::2], x[::2] ** 2 - 1, 0.3)

    return make_in_box(compute_log_density, [6, 30] * 2, 4, -1, stats.norm.cdf(-1))


def make_funnel() -> ExternalTarget:
    def compute_log_density(x):
        return compute_normal(x[0], 0, 1.0) + compute_normal(x[1:], 0, np.exp(x[0]))

    return make_in_box(compute_log_density, [6] + [200] * 5, 6, -1, stats.norm.cdf(-1))


def make_modes() -> ExternalTarget:
    means = np.zeros((3, 8))
    means[:, :2] = [-5, 0], [4, 4], [4, -4]
    log_weights, scales = np.log([0.2, 0.5, 0.3]), [0.3, 0.5, 0.7]

    def compute_log_density(x):
        terms = [compute_normal(x, *each) for each in zip(means, scales, strict=True)]
        return np.logaddexp.reduce(log_weights + terms)

    return make_in_box(compute_log_density, 10, 8, 0, 0.2)


def make_egg_box() -> ExternalTarget:
    def compute_log_likelihood(x):
        return (2 + np.cos(x[0] / 2) * np.cos(x[1] / 2)) ** 5

    return make_on_grid(compute_log_likelihood, [0, 0], [10 * np.pi] * 2, 3 * np.pi, 3000)


def make_ode() -> ExternalTarget:
    """Logistic growth. Its closed form gives the truth, and the samplers get a SciPy solver."""
    times = np.linspace(1, 8, 8)

    def solve_exactly(x):
        rate, capacity = x[0][..., None], x[1][..., None]
        return capacity / (1 + (capacity / 0.5 - 1) * np.exp(-rate * times))

    data = solve_exactly(np.array([0.6, 8.0])) + np.random.default_rng(0).normal(0, 0.4, 8)

    def compute_log_likelihood(x):
        sizes = integrate.odeint(lambda n, _: x[0] * n * (1 - n / x[1]), 0.5, [0, *times])[1:, 0]
        return -0.5 * np.sum((data - sizes) ** 2) / 0.16

    exact = make_on_grid(
        lambda x: -0.5 * np.sum((data - solve_exactly(x)) ** 2, -1) / 0.16,
        [0, 1],
        [2, 30],
        0.6,
        1000,
    )
    return exact._replace(log_likelihood=compute_log_likelihood)


TARGETS = {
    "gaussian_10": lambda: make_gaussian(10),
    "gaussian_30": lambda: make_gaussian(30),
    "ridge_4": make_ridge,
    "funnel_6": make_funnel,
    "modes_8": make_modes,
    "egg_box_2": make_egg_box,
    "ode_2": make_ode,
}
