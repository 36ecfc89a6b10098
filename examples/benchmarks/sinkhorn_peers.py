"""Time `bridges.sinkhorn` beside ott-jax and POT, at an L1 marginal error of 1e-3.

solve: the potentials, beside both peers. They are told how many plain iterations reach the error,
    and whether float32 will do, so that they do not overshoot.
gradient: the entropic cost and its gradient in the source, under `jit`, beside ott-jax.
first-call: one solve in a new process, with all compilation.
memory: the peak memory (Linux) of a solve and the gradient of its cost.

The source is N(0, I) and the target a mixture of four Gaussians. ε = 2σ² is a fraction of the mean
squared distance between the centred samples. Times are process CPU seconds, so pin the script to
one core (`taskset -c 0`). `solve` and `gradient` exclude compilation.
"""

import argparse
import itertools
import resource
import time
from functools import partial

import jax
import numpy as np
from scipy import special, stats

from numpyro_sb import bridges

TOLERANCE = 1e-3
EPSILON_FRACTIONS = {"large": 0.1, "small": 0.005}


def make_problem(size, dim, noise):
    """The two samples, and ε."""
    rng = np.random.default_rng(2024)
    centres = rng.normal(size=(4, dim)) * (2 if dim == 2 else 1)
    target = centres[rng.integers(4, size=size)] + 0.5 * rng.normal(size=(size, dim))
    x, y = ((p - p.mean(axis=0)).astype(np.float32) for p in (rng.normal(size=(size, dim)), target))
    return x, y, float(EPSILON_FRACTIONS[noise] * (x.var(axis=0).sum() + y.var(axis=0).sum()))


def measure_time(function, repeat_count):
    """The least CPU time of `repeat_count` calls, and the result."""
    seconds = []
    for _ in range(repeat_count):
        start = time.process_time()
        result = jax.block_until_ready(function())
        seconds.append(time.process_time() - start)
    return min(seconds), result


def measure_compiled(function, x, y):
    compiled = jax.jit(function).lower(x, y).compile()
    return measure_time(partial(compiled, x, y), choose_repeat_count(x))


def choose_repeat_count(x):
    return 5 if len(x) <= 1000 else 1


def solve(x, y, epsilon):
    return bridges.sinkhorn(x, y, sigma=(epsilon / 2) ** 0.5, tolerance=TOLERANCE)


def compute_marginal_error(x, y, epsilon, potential):
    """The columns' L1 error, in float64, once the rows of exp(potential − cost / ε) are fitted."""
    y = y.astype(float)
    shifted = np.asarray(potential, float) - np.sum(y**2, axis=1) / epsilon
    columns = sum(
        special.softmax(block @ y.T * (2 / epsilon) + shifted, axis=1).sum(axis=0)
        for block in np.array_split(x.astype(float), -(-len(x) // 32))
    )
    return np.abs(columns / len(x) - 1 / len(y)).sum()


def count_plain_iterations(x, y, epsilon):
    """How many plain Sinkhorn iterations reach the tolerance, and in which dtype."""
    import ot

    for dtype in (np.float32, np.float64):
        kernel = ot.dist(x.astype(dtype), y.astype(dtype))
        np.exp(kernel / dtype(-epsilon), out=kernel)
        sums = kernel.mean(axis=0)
        for iteration in range(1, 10_000):
            scaling = 1 / (len(y) * sums)
            sums = (1 / (len(x) * (kernel @ scaling))) @ kernel
            error = np.abs(sums * scaling - 1 / len(y)).sum()
            if error <= TOLERANCE:
                return iteration, dtype
            if not np.isfinite(error):
                break
    raise RuntimeError(f"the kernel underflows in float64 at epsilon={epsilon}")


def run_pot(x, y, epsilon, iteration_count, dtype):
    """POT's default method, stopped at the first iteration that meets the tolerance."""
    import ot

    weights = np.full(len(x), 1 / len(x), dtype)

    def solve_with_pot():
        cost = ot.dist(x.astype(dtype), y.astype(dtype))
        options = {"numItermax": iteration_count, "stopThr": 0, "log": True, "warn": False}
        return ot.sinkhorn(weights, weights, cost, dtype(epsilon), **options)[1]

    return measure_time(solve_with_pot, choose_repeat_count(x))[0]


def solve_with_ott(x, y, epsilon, **settings):
    from ott.geometry import geometry, pointcloud
    from ott.solvers import linear

    cost = geometry.Geometry(pointcloud.PointCloud(x, y).cost_matrix, epsilon=epsilon)
    return linear.solve(cost, threshold=TOLERANCE, **settings)


def get_momentum_settings():
    from ott.solvers.linear.acceleration import Momentum

    return {"momentum": Momentum(start=10), "inner_iterations": 5}


def run_ott(x, y, epsilon, iteration_count, dtype):
    """The fastest of ott-jax's variants that reach the tolerance, with a stored cost matrix."""
    fixed = dict.fromkeys(("min_iterations", "max_iterations", "inner_iterations"), iteration_count)
    variants = [{"lse_mode": False, **fixed}] if dtype == np.float32 else []
    variants.append(fixed if iteration_count <= 20 else get_momentum_settings())
    results = [
        measure_compiled(lambda x, y, s=settings: solve_with_ott(x, y, epsilon, **s).g, x, y)
        for settings in variants
    ]
    errors = [compute_marginal_error(x, y, epsilon, g / epsilon) for _, g in results]
    return min(
        (r[0] for r, e in zip(results, errors, strict=True) if e <= TOLERANCE), default=np.inf
    )


def compare_solves(x, y, epsilon):
    """Our seconds, the faster peer's, and a description."""
    solve(x, y, epsilon)
    seconds, bridge = measure_time(partial(solve, x, y, epsilon), choose_repeat_count(x))
    squares = np.sum(np.asarray(bridge.target.offsets) ** 2, axis=1)
    error = compute_marginal_error(x, y, epsilon, bridge.solution.join().column + squares / epsilon)
    with np.errstate(all="ignore"):
        plain = count_plain_iterations(x, y, epsilon)
    pot, ott = (run(x, y, epsilon, *plain) for run in (run_pot, run_ott))
    return seconds, min(pot, ott), f"POT {pot:.3g} s, ott-jax {ott:.3g} s, our error {error:.1e}"


def compare_gradients(x, y, epsilon):
    """Our seconds, those of ott-jax's faster mode, and a description."""

    def compute_peer_cost(x, y, settings):
        output = solve_with_ott(x, y, epsilon, **settings)
        return output.reg_ot_cost, output.converged

    ours = jax.value_and_grad(lambda x, y: epsilon * solve(x, y, epsilon).entropic_cost)
    seconds, (value, gradient) = measure_compiled(ours, x, y)
    results = []
    modes = {"log": get_momentum_settings()}
    if epsilon > 0.01 * (x.var(axis=0).sum() + y.var(axis=0).sum()):
        # A sharper kernel underflows in float32.
        modes["kernel"] = {"lse_mode": False, "inner_iterations": 2, "max_iterations": 40}
    for mode, settings in modes.items():
        peer = jax.value_and_grad(partial(compute_peer_cost, settings=settings), has_aux=True)
        peer_seconds, ((peer_value, converged), peer_gradient) = measure_compiled(peer, x, y)
        if converged and np.isfinite(peer_gradient).all():
            gap = np.linalg.norm(gradient - peer_gradient) / np.linalg.norm(peer_gradient)
            note = f"{mode} mode; values differ by {abs(value / peer_value - 1):.0e}"
            results.append((peer_seconds, f"{note}, gradients by {gap:.0e}"))
    return seconds, *min(results)


def run_comparison(compare, sizes):
    ratios = []
    for size, dim, noise in itertools.product(sizes, (2, 50), EPSILON_FRACTIONS):
        ours, peer, note = compare(*make_problem(size, dim, noise))
        ratios.append(peer / ours)
        line = f"n={size} d={dim} {noise} sigma: ours {ours:.3g} s, peer {peer:.3g} s"
        print(f"{line}, ratio {ratios[-1]:.1f} ({note})", flush=True)
    print(f"geometric mean of the peer's time over ours: {stats.gmean(ratios):.2f}")


def measure_first_call(size, dim):
    seconds, bridge = measure_time(partial(solve, *make_problem(size, dim, "small")), 1)
    print(f"n={size} d={dim}: first call in {seconds:.2f} s, {bridge.num_iterations} iterations")


def measure_memory(size, dim):
    x, y, epsilon = make_problem(size, dim, "large")
    epsilon *= 100  # Memory does not depend on the iterations, and a flat kernel needs few.
    differentiate = jax.value_and_grad(lambda x: solve(x, y, epsilon).entropic_cost)
    seconds, (value, _) = measure_time(partial(differentiate, x), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"n={size} d={dim}: cost {value:.4f} and gradient in {seconds:.0f} s, peak {peak:.2f} GiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=["solve", "gradient", "first-call", "memory"])
    parser.add_argument("--sizes", type=int, nargs="+", help="points on each side")
    parser.add_argument("--dim", type=int, default=2, help="for first-call and memory")
    options = parser.parse_args()
    if options.study == "first-call":
        measure_first_call((options.sizes or [1000])[0], options.dim)
    elif options.study == "memory":
        measure_memory((options.sizes or [100_000])[0], options.dim)
    else:
        comparison = compare_solves if options.study == "solve" else compare_gradients
        run_comparison(comparison, options.sizes or [1000, 10_000])
