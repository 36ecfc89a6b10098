"""Targets whose evidence and mode masses are known exactly."""

from collections.abc import Callable
from itertools import permutations
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.nn import logsumexp
from scipy import integrate, special, stats


class Target(NamedTuple):
    """``compute_memberships`` maps draws by site to (draw, mode) values with means ``masses``.

    ``reference_scale`` is the scale of a Gaussian that covers the mass. Only the peers receive it.
    """

    model: Callable[[], None]
    log_evidence: float
    compute_memberships: Callable[[dict], np.ndarray]
    masses: np.ndarray
    reference_scale: float | None = None


def make_model(log_density: Callable, dim: int) -> Callable[[], None]:
    def model() -> None:
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (dim,)))
        numpyro.factor("density", log_density(x))

    return model


def make_mixture(
    weights: np.ndarray, components: dist.Distribution, reference_scale: float
) -> Target:
    """A draw's memberships are the components' responsibilities for it."""

    def compute_log_terms(x: np.ndarray) -> jnp.ndarray:
        return np.log(weights) + components.log_prob(x[..., None, :])

    model = make_model(lambda x: logsumexp(compute_log_terms(x)), components.event_shape[0])
    return Target(
        model,
        0.0,
        lambda draws: special.softmax(compute_log_terms(draws["x"]), -1),
        weights,
        reference_scale,
    )


def make_two_modes() -> Target:
    components = dist.Normal(np.outer([3.0, -3.0], np.ones(10)), np.array([[0.6], [1.0]]))
    return make_mixture(np.array([0.7, 0.3]), components.to_event(1), 3.5)


def make_ring() -> Target:
    angles = np.arange(8) * np.pi / 4
    means = 8.0 * np.column_stack([np.cos(angles), np.sin(angles)])
    return make_mixture(np.full(8, 1 / 8), dist.Normal(means, np.sqrt(0.03)).to_event(1), 6.0)


def make_forty_modes(dim: int) -> Target:
    means = np.random.default_rng(0).uniform(-40.0, 40.0, (40, dim))
    return make_mixture(np.full(40, 1 / 40), dist.Normal(means).to_event(1), 25.0)


def make_student_mixture() -> Target:
    means = np.random.default_rng(0).uniform(-10.0, 10.0, (10, 10))
    return make_mixture(np.full(10, 0.1), dist.StudentT(2.0, means).to_event(1), 7.0)


def make_many_well(wells: int = 16) -> Target:
    """The masses are those of each well's deeper side."""

    def compute_log_well(x: np.ndarray) -> np.ndarray:
        return -(x**4) + 6 * x**2 + 0.5 * x

    total, right = (
        integrate.quad(lambda x: np.exp(compute_log_well(x)), low, 5)[0] for low in (-5, 0)
    )
    model = make_model(
        lambda x: compute_log_well(x[::2]).sum() - 0.5 * (x[1::2] ** 2).sum(), 2 * wells
    )
    log_evidence = wells * np.log(total * np.sqrt(2 * np.pi))
    return Target(
        model, log_evidence, lambda d: d["x"][:, ::2] > 0, np.full(wells, right / total), 1.5
    )


def make_label_switching() -> Target:
    clusters = np.random.default_rng(0).normal([[-15.0], [0.0], [15.0]], 1.0, (3, 30))
    orders = np.array(list(permutations(range(3))))

    def model() -> None:
        mu = numpyro.sample("mu", dist.Normal(0.0, 10.0).expand([3]).to_event(1))
        distribution = dist.MixtureSameFamily(dist.Categorical(jnp.full(3, 1 / 3)), dist.Normal(mu))
        numpyro.sample("y", distribution, obs=clusters.ravel())

    one_order = stats.multivariate_normal(cov=np.eye(30) + 100.0).logpdf(clusters).sum()
    log_evidence = one_order + np.log(6) - clusters.size * np.log(3)
    return Target(
        model,
        log_evidence,
        lambda d: (d["mu"].argsort(-1)[:, None] == orders).all(-1),
        np.full(6, 1 / 6),
    )


TARGETS: dict[str, Callable[[], Target]] = {
    "two_modes": make_two_modes,
    "ring": make_ring,
    "gmm40_2d": lambda: make_forty_modes(2),
    "gmm40_50d": lambda: make_forty_modes(50),
    "label_switching": make_label_switching,
    "student_mixture": make_student_mixture,
    "many_well": make_many_well,
}
