"""Small targets with known marginals, and chains on them that compile once per kernel."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm, t
from numpyro.diagnostics import effective_sample_size
from scipy import integrate, stats

import numpyro_sb as sb
from numpyro_sb.infer.run import SampleResult
from numpyro_sb.infer.state import FollmerState

NUM_WARMUP = 1000
# A run is biased if the fraction of draws below a quantile is this many standard errors off.
MAX_STANDARD_ERRORS = 5.0
_QUANTILE_LEVELS = np.array([0.025, 0.16, 0.5, 0.84, 0.975])


class SmallTarget(NamedTuple):
    """`compute_cdfs` maps draws, (draw, coordinate), to columns that are uniform under π."""

    log_density: Callable[[jax.Array], jax.Array]
    dim: int
    compute_cdfs: Callable[[np.ndarray], np.ndarray]


def make_funnel(dim: int) -> SmallTarget:
    """Neal's funnel. Coordinate 0 is the log variance of the others."""
    return SmallTarget(
        lambda x: norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum(),
        dim,
        lambda x: stats.norm.cdf(np.hstack([x[:, :1] / 3, x[:, 1:] * np.exp(-x[:, :1] / 2)])),
    )


def make_bananas(count: int, width: float) -> SmallTarget:
    """Independent pairs x ~ N(0, 1) and y ~ N(x², width²). All the x come first."""
    return SmallTarget(
        lambda x: (norm.logpdf(x[:count]) + norm.logpdf(x[count:], x[:count] ** 2, width)).sum(),
        2 * count,
        lambda x: stats.norm.cdf(
            np.hstack([x[:, :count], (x[:, count:] - x[:, :count] ** 2) / width])
        ),
    )


def make_log_gamma(dim: int, shape: float) -> SmallTarget:
    """Logarithms of independent gamma variables, which approach a Gaussian as `shape` grows."""
    return SmallTarget(lambda x: (shape * x - jnp.exp(x)).sum(), dim, stats.loggamma(shape).cdf)


def make_student_modes(dim: int, degrees: float, weights: tuple[float, ...]) -> SmallTarget:
    """Products of Student-t densities, 10 apart in every coordinate."""
    means = 10.0 * (np.arange(len(weights)) - (len(weights) - 1) / 2)
    return SmallTarget(
        lambda x: jax.nn.logsumexp(np.log(weights) + t.logpdf(x[:, None] - means, degrees).sum(0)),
        dim,
        lambda x: stats.t.cdf(x[..., None] - means, degrees) @ weights,
    )


def make_double_wells(dim: int, *, is_rotated: bool) -> SmallTarget:
    """2^dim modes, along the coordinate axes or along random orthogonal ones."""

    def compute_log_well(x: np.ndarray) -> np.ndarray:
        return -(x**4) + 6 * x**2 + 0.5 * x

    rotation = stats.ortho_group.rvs(dim, random_state=0) if is_rotated else np.eye(dim)
    grid = np.linspace(-4, 4, 4001)
    masses = integrate.cumulative_trapezoid(np.exp(compute_log_well(grid)), initial=0)
    return SmallTarget(
        lambda x: compute_log_well(x @ rotation).sum(),
        dim,
        lambda x: np.interp(x @ rotation, grid, masses / masses[-1]),
    )


def join_targets(first: SmallTarget, second: SmallTarget) -> SmallTarget:
    """The product of two targets."""
    size = first.dim
    return SmallTarget(
        lambda x: first.log_density(x[:size]) + second.log_density(x[size:]),
        size + second.dim,
        lambda x: np.hstack([first.compute_cdfs(x[:, :size]), second.compute_cdfs(x[:, size:])]),
    )


@functools.cache
def get_kernel(target: SmallTarget) -> sb.SchrodingerFollmer:
    """One kernel per target, which keeps its compiled programs."""
    return sb.SchrodingerFollmer(potential_fn=lambda x: -target.log_density(x))


def warm_up_chain(target: SmallTarget, seed: int) -> FollmerState:
    return get_kernel(target).init(jax.random.key(seed), NUM_WARMUP, np.zeros(target.dim))


@jax.jit(static_argnums=(0, 2))
def _run_steps(
    kernel: sb.SchrodingerFollmer, state: FollmerState, draw_count: int
) -> tuple[FollmerState, tuple[jax.Array, jax.Array]]:
    def take_step(state: FollmerState, _: None) -> tuple:
        state = kernel.sample(state, (), {})
        return state, (state.z[None], state.num_steps[None])

    state, records = jax.lax.scan(take_step, state, length=draw_count)
    return state, jax.tree.map(lambda x: x.swapaxes(0, 1), records)


def resume_chain(
    target: SmallTarget, state: FollmerState, seed: int, draw_count: int
) -> SampleResult:
    """Draw as `MCMC` does from a `post_warmup_state`, without compiling a loop for each run."""
    kernel, key = get_kernel(target), jax.random.fold_in(jax.random.key(seed), 1)
    state, (draws, steps) = _run_steps(kernel, state._replace(rng_key=key), draw_count)
    return SampleResult(draws, {"num_steps": steps}, state, kernel)


def measure_error(target: SmallTarget, run: SampleResult) -> float:
    """The largest error of a quantile's level, in standard errors at the run's own ESS."""
    cdfs = target.compute_cdfs(np.asarray(run.get_samples(), float))
    is_below = 1.0 * (cdfs[..., None] < _QUANTILE_LEVELS)
    with np.errstate(all="ignore"):
        ess = effective_sample_size(is_below[None])
    # A constant indicator has no ESS, and the run then claims to know its mean exactly.
    ess = np.minimum(np.nan_to_num(abs(ess), nan=len(cdfs)), len(cdfs))
    errors = np.sqrt(_QUANTILE_LEVELS * (1 - _QUANTILE_LEVELS) / ess)
    return float((abs(is_below.mean(0) - _QUANTILE_LEVELS) / errors).max())
