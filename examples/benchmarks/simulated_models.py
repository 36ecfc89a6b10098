"""Models with simulated data: three with many latents, and six of other kinds."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy.special import expit

Model = Callable[[], None]


def volatility(days: int = 3000) -> Model:
    """Student-t returns whose log scale is a random walk, centred."""
    rng = np.random.default_rng(0)
    level = np.zeros(days)
    for day in range(1, days):
        level[day] = 0.99 * level[day - 1] + 0.07 * rng.normal()
    returns = np.exp(level - 4) * rng.standard_t(10, days)

    def model() -> None:
        step = numpyro.sample("step", dist.Exponential(50.0))
        level = numpyro.sample("level", dist.GaussianRandomWalk(step, days))
        dof = numpyro.sample("dof", dist.Exponential(0.1))
        numpyro.sample("returns", dist.StudentT(dof, 0.0, jnp.exp(level - 4)), obs=returns)

    return model


def horseshoe(columns: int = 250, rows: int = 100) -> Model:
    """A sparse regression with the regularised horseshoe prior, non-centred."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    y = x[:, :4] @ np.array([3, -2, 1.5, 1]) + rng.normal(size=rows)

    def model() -> None:
        noise = numpyro.sample("noise", dist.HalfNormal(2.0))
        overall = numpyro.sample("overall", dist.HalfCauchy(0.01))
        slab = numpyro.sample("slab", dist.InverseGamma(2.0, 8.0))
        with numpyro.plate("columns", columns):
            scale = overall * numpyro.sample("local", dist.HalfCauchy(1.0))
            z = numpyro.sample("z", dist.Normal())
        weights = z * scale * jnp.sqrt(slab / (slab + scale**2))
        numpyro.sample("y", dist.Normal(x @ weights, noise), obs=y)

    return model


def cox_process(side: int = 40) -> Model:
    """Counts on a grid, with a log intensity that is a Gaussian field."""
    rng, cells = np.random.default_rng(0), side * side
    grid = np.indices((side, side)).reshape(2, -1).T / side
    root = np.linalg.cholesky(1.91 * np.exp(-33 * np.linalg.norm(grid[:, None] - grid, axis=2)))
    mean = np.log(126 / cells) - 1.91 / 2
    counts = rng.poisson(np.exp(mean + root @ rng.normal(size=cells)))

    def model() -> None:
        z = numpyro.sample("z", dist.Normal().expand([cells]).to_event(1))
        numpyro.sample("counts", dist.Poisson(jnp.exp(mean + root @ z)), obs=counts)

    return model


def ordinal(rows: int = 1500, columns: int = 8) -> Model:
    """Ratings on a five-point scale, with ordered cut points."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(rows, columns)) + 0.7 * rng.normal(size=(rows, 1))
    rating = np.digitize(x @ rng.normal(0, 0.5, columns) + rng.logistic(size=rows), [-2, -1, 1, 3])

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal(0, 2).expand([columns]))
        ordered = dist.transforms.OrderedTransform()
        cuts = numpyro.sample(
            "cuts", dist.TransformedDistribution(dist.Normal(0, 2).expand([4]), ordered)
        )
        numpyro.sample("rating", dist.OrderedLogistic(x @ weights, cuts), obs=rating)

    return model


def frailty(rows: int = 600, clinics: int = 30) -> Model:
    """Censored Weibull lifetimes, with a centred effect for each clinic."""
    rng = np.random.default_rng(2)
    clinic, x = rng.integers(clinics, size=rows), rng.normal(size=(rows, 3))
    log_rate = x @ np.array([0.5, -0.3, 0.1]) + rng.normal(-1, 0.4, clinics)[clinic]
    lifetime = (rng.exponential(size=rows) / np.exp(log_rate)) ** (1 / 1.4)
    died, log_time = lifetime < 3, np.log(np.minimum(lifetime, 3))

    def model() -> None:
        shape = numpyro.sample("shape", dist.Gamma(2.0, 1.0))
        weights = numpyro.sample("weights", dist.Normal().expand([3]))
        mean = numpyro.sample("mean", dist.Normal(0, 3))
        spread = numpyro.sample("spread", dist.HalfNormal())
        effect = numpyro.sample("effect", dist.Normal(mean, spread).expand([clinics]))
        log_hazard = x @ weights + effect[clinic] + shape * log_time
        numpyro.factor("lifetimes", died * (log_hazard + jnp.log(shape)) - jnp.exp(log_hazard))

    return model


def correlated_slopes(rows: int = 800, groups: int = 25) -> Model:
    """A logistic regression whose intercepts and slopes vary together, non-centred."""
    rng = np.random.default_rng(3)
    group, x = rng.integers(groups, size=rows), rng.normal(size=(rows, 3))
    x[:, 0] = 1
    truth = rng.multivariate_normal([0.3, 1, -0.5], 0.15 + np.diag([0.5, 0.1, 0.02]), groups)
    y = 1 * (rng.random(rows) < expit((x * truth[group]).sum(1)))

    def model() -> None:
        mean = numpyro.sample("mean", dist.Normal(0, 2).expand([3]))
        spread = numpyro.sample("spread", dist.Exponential().expand([3]))
        root = numpyro.sample("root", dist.LKJCholesky(3, 2.0))
        z = numpyro.sample("z", dist.Normal().expand([groups, 3]))
        weights = mean + spread * (z @ root.T)
        numpyro.sample("y", dist.Bernoulli(logits=(x * weights[group]).sum(1)), obs=y)

    return model


def crossed_effects(rows: int = 1000) -> Model:
    """A linear model with three crossed grouping factors, non-centred."""
    rng, sizes = np.random.default_rng(6), (7, 15, 40)
    groups, x = [rng.integers(size, size=rows) for size in sizes], rng.normal(size=(rows, 2))
    y = 2 + x @ np.array([0.5, -0.2]) + rng.normal(size=rows)
    for size, group, spread in zip(sizes, groups, (0.4, 0.15, 0.3), strict=True):
        y += rng.normal(0, spread, size)[group]

    def model() -> None:
        mean = numpyro.sample("intercept", dist.Normal(0, 5))
        mean += x @ numpyro.sample("weights", dist.Normal().expand([2]))
        for index, (size, group) in enumerate(zip(sizes, groups, strict=True)):
            spread = numpyro.sample(f"spread_{index}", dist.HalfNormal())
            mean += spread * numpyro.sample(f"z_{index}", dist.Normal().expand([size]))[group]
        numpyro.sample("y", dist.Normal(mean, numpyro.sample("noise", dist.HalfNormal())), obs=y)

    return model


def epidemic(days: int = 40) -> Model:
    """Overdispersed case counts from an SIR equation, solved by the midpoint rule."""

    def cases(contact: jax.Array, recovery: jax.Array, seeded: jax.Array) -> jax.Array:
        def change(state: jax.Array) -> jax.Array:
            infections = contact * state[0] * state[1]
            return jnp.stack([-infections, infections - recovery * state[1]])

        def day(state: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
            return state + change(state + change(state) / 2), state[1]

        return 5000 * jax.lax.scan(day, jnp.stack([1 - seeded, seeded]), length=days)[1]

    expected = np.asarray(cases(0.6, 0.2, 0.002), float).round(2)
    counts = np.random.default_rng(4).negative_binomial(8, 8 / (8 + 0.4 * expected))

    def model() -> None:
        contact = numpyro.sample("contact", dist.LogNormal(-0.5, 0.5))
        recovery = numpyro.sample("recovery", dist.LogNormal(-1.5, 0.5))
        seeded = numpyro.sample("seeded", dist.Beta(1.0, 200.0))
        reported = numpyro.sample("reported", dist.Beta(2.0, 2.0))
        dispersion = numpyro.sample("dispersion", dist.Exponential(0.1))
        mean = reported * cases(contact, recovery, seeded)
        numpyro.sample("counts", dist.NegativeBinomial2(mean, dispersion), obs=counts)

    return model


def smooth_trend(rows: int = 300, terms: int = 20) -> Model:
    """A Gaussian process in a sine basis, with unknown amplitude and length."""
    rng = np.random.default_rng(5)
    x = rng.uniform(-1, 1, rows)
    y = np.sin(5 * x) + x**2 + 0.3 * rng.normal(size=rows)
    frequency = np.pi * np.arange(1, terms + 1) / 3
    basis = np.sin(frequency * (x[:, None] + 1.5)) / np.sqrt(1.5)

    def model() -> None:
        amplitude = numpyro.sample("amplitude", dist.HalfNormal(2.0))
        length = numpyro.sample("length", dist.InverseGamma(4.0, 1.5))
        noise = numpyro.sample("noise", dist.HalfNormal())
        z = numpyro.sample("z", dist.Normal().expand([terms]))
        root = amplitude * jnp.sqrt(2.5 * length) * jnp.exp(-((length * frequency) ** 2) / 4)
        numpyro.sample("y", dist.Normal(basis @ (root * z), noise), obs=y)

    return model


LARGE = {make.__name__: make for make in (volatility, horseshoe, cox_process)}
VARIED = {
    make.__name__: make
    for make in (ordinal, frailty, correlated_slopes, crossed_effects, epidemic, smooth_trend)
}
