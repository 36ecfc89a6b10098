"""Accuracy and time of the learned bridges at their default settings.

coupling: two Gaussians in the plane, against the closed-form joint distribution.
marginals: N(-0.1, I) to N(0.1, I) in 5, 20 and 50 dimensions, by the mean KL of the marginals.
plan: a pair that is not Gaussian, whose true plan is known and is not a Gaussian mixture.
moons: two moons to eight Gaussians, by Wasserstein distance and path energy.
drifts: references with a drift, against a closed form and a grid.
density: the log density of each flow path.
conditioned: bridges between two points, against exact ones.

Times are process CPU seconds with compilation, so pin the script to one core (`taskset -c 0`).
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import linalg, special, stats

from numpyro_sb import bridges

KEY = jax.random.key(1)
SIZE = 10_000
SOLVERS = ["mixture", "dsbm", "dsb", "fbsde"]
MEANS = np.array([[-1.0, 0.5], [1.5, -0.5]])
COVARIANCES = np.array([[[1.0, 0.6], [0.6, 0.8]], [[0.5, -0.4], [-0.4, 1.5]]])


def measure_training(solver, *points, seed=0, **options):
    jax.clear_caches()
    start = time.process_time()
    bridge = solver(jax.random.key(seed), *points, progress_bar=False, **options)
    return bridge, time.process_time() - start


def print_row(*cells):
    print("| " + " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells) + " |")


def fit_gaussian_baseline(source, target, **problem):
    moments = [(end.mean(axis=0), np.cov(end.T)) for end in (source, target)]
    return bridges.gaussian(*moments[0], *moments[1], **problem)


def draw_gaussians(rng, size):
    return [
        rng.multivariate_normal(*distribution, size)
        for distribution in zip(MEANS, COVARIANCES, strict=True)
    ]


def compute_joint_errors(bridge, exact):
    """The largest error in the means and the joint covariance, forward and reversed."""
    starts = draw_gaussians(np.random.default_rng(1), 50_000)
    for start, actual, truth in zip(
        starts, (bridge, bridge.reverse()), (exact, exact.reverse()), strict=True
    ):
        pairs = np.hstack([start, actual.transport(KEY, start)])
        cross = np.asarray(truth.cross_covariance)
        joint = np.block([[truth.source.covariance, cross], [cross.T, truth.target.covariance]])
        means = np.concatenate([truth.source.mean, truth.target.mean])
        yield float(max(np.abs(pairs.mean(0) - means).max(), np.abs(np.cov(pairs.T) - joint).max()))


def make_exact_bridge(**problem):
    return bridges.gaussian(MEANS[0], COVARIANCES[0], MEANS[1], COVARIANCES[1], **problem)


def run_coupling(methods):
    print_row("method", "σ²T", "forward error", "reversed error", "seconds")
    for method in methods or SOLVERS:
        for variance in (0.05, 10.0):
            samples, sigma = draw_gaussians(np.random.default_rng(0), SIZE), variance**0.5
            bridge, seconds = measure_training(bridges.learn, *samples, method=method, sigma=sigma)
            print_row(
                method,
                variance,
                *compute_joint_errors(bridge, make_exact_bridge(sigma=sigma)),
                seconds,
            )


def compute_marginal_kls(bridge, dim, rng, num_batches):
    """Mean KL × 1e3 over 21 times, of Gaussians fitted to the paths: coordinate by coordinate on
    one batch of paths and on all of them, and with full covariances on all."""
    times = np.linspace(0, 1, 21, dtype=np.float32)[:, None, None]
    means, variances = 0.2 * times - 0.1, 1 + (5**0.5 - 2) * times * (1 - times)
    moments = []
    for batch in range(num_batches):
        paths = bridge.paths(jax.random.key(batch), rng.normal(-0.1, 1, (SIZE, dim)), times.ravel())
        white = (np.swapaxes(np.asarray(paths), 0, 1).copy() - means) / np.sqrt(variances)
        moments.append((white.mean(axis=1, dtype=float), (white.mT @ white).astype(float) / SIZE))

    def compute_divergences(mean, squares):
        covariance = squares - mean[:, :, None] * mean[:, None]
        diagonal = np.diagonal(covariance, axis1=1, axis2=2)
        shared = np.sum(mean**2 + diagonal - 1, axis=1)
        log_volumes = np.log(diagonal).sum(axis=1), np.linalg.slogdet(covariance)[1]
        return [1e3 * np.mean(shared - log_volume) / 2 for log_volume in log_volumes]

    pooled = (np.mean(part, axis=0) for part in zip(*moments, strict=True))
    return compute_divergences(*moments[0])[0], *compute_divergences(*pooled)


def run_marginals(methods, dims=(5, 20, 50)):
    print_row("method", "dimension", "by coordinate, 10,000 paths", "all paths", "full", "seconds")
    for method in methods or ["exact", *SOLVERS]:
        for dim in dims:
            results = []
            for seed in range(3 if method == "mixture" else 1):
                rng = np.random.default_rng(seed)
                samples = [rng.normal(mean, 1, (SIZE, dim)) for mean in (-0.1, 0.1)]
                if method == "exact":
                    bridge, seconds = bridges.gaussian([-0.1] * dim, 1, [0.1] * dim, 1), 0
                else:
                    bridge, seconds = measure_training(
                        bridges.learn, *samples, method=method, seed=seed
                    )
                num_batches = 40 if method in ("exact", "mixture") else 5
                results.append([*compute_marginal_kls(bridge, dim, rng, num_batches), seconds])
            print_row(method, dim, *np.mean(results, axis=0))


class KnownPlan:
    """A uniform source, and the end that the potential exp(−Σ wells(yᵢ)) gives it, both rotated.

    Any potential's h-transform is the bridge between its own ends. This one is a product, so the
    end given the start is a product of distributions on the line, which a grid resolves.
    """

    nodes = np.linspace(-4, 4, 801)

    def __init__(self, dim, sigma):
        self.dim, self.sigma = dim, sigma
        self.rotation = stats.ortho_group.rvs(dim, random_state=0)

    def draw_source(self, rng, size):
        return rng.uniform(-2, 2, (size, self.dim)) @ self.rotation

    def compute_end_probabilities(self, starts, t=0.0):
        wells = np.abs(np.abs(self.nodes - 0.3) - 1.5) * np.where(self.nodes > 0.3, 5, 3)
        steps = self.nodes - (starts @ self.rotation.T)[..., None]
        return special.softmax(-wells - steps**2 / (2 * self.sigma**2 * (1 - t)), axis=-1)

    def transport(self, rng, starts):
        below = self.compute_end_probabilities(starts).cumsum(axis=-1)[..., :-1] < rng.random(
            (*starts.shape, 1)
        )
        return self.nodes[below.sum(axis=-1)] @ self.rotation

    def compute_drift_error(self, bridge):
        """The mean squared error of the drift along true paths, in percent of its mean square."""
        rng, sums = np.random.default_rng(2), 0
        starts = self.draw_source(rng, 500)
        ends = self.transport(rng, starts)
        for t in np.linspace(0.1, 0.9, 5):
            x = rng.normal((1 - t) * starts + t * ends, self.sigma * np.sqrt(t * (1 - t)))
            exact = (self.compute_end_probabilities(x, t) @ self.nodes @ self.rotation - x) / (
                1 - t
            )
            sums = sums + np.sum(np.square([bridge.drift(x, t) - exact, exact]), axis=(1, 2))
        return float(100 * sums[0] / sums[1])

    def compute_plan_error(self, transport, target):
        """The mean squared 2-Wasserstein distance between the Gaussians that have the moments of
        the true and the found end given the start, in percent of the target's variance."""
        starts = self.draw_source(np.random.default_rng(1), 100)
        ends = np.asarray(transport(np.repeat(starts[:, None], 1000, axis=1))) @ self.rotation.T
        distribution = self.compute_end_probabilities(starts)
        means = distribution @ self.nodes
        gaps = []
        for actual, mean, variance in zip(
            ends, means, distribution @ self.nodes**2 - means**2, strict=True
        ):
            covariance = np.cov(actual.T)
            shared = np.sqrt(np.linalg.eigvalsh(covariance * np.sqrt(np.outer(variance, variance))))
            spread = np.trace(covariance) + variance.sum() - 2 * shared.sum()
            gaps.append(np.sum((actual.mean(axis=0) - mean) ** 2) + spread)
        return float(100 * np.mean(gaps) / target.var(axis=0).sum())


def run_plan(methods):
    print_row("method", "dimension", "plan error, %", "drift error, %", "seconds")
    for dim in (2, 8):
        rng, truth = np.random.default_rng(0), KnownPlan(dim, sigma=0.7)
        source, target = (
            truth.draw_source(rng, SIZE),
            truth.transport(rng, truth.draw_source(rng, SIZE)),
        )
        baseline = fit_gaussian_baseline(source, target, sigma=0.7)
        controls = {
            "true plan": lambda x, t=truth, r=rng: np.stack([t.transport(r, one) for one in x]),
            "independent": lambda x, y=target, r=rng: r.choice(y, x.shape[:2]),
        }
        for name, transport in controls.items():
            print_row(name, dim, truth.compute_plan_error(transport, target), "", "")
        for method in ["Gaussian", *(methods or SOLVERS)]:
            if method == "Gaussian":
                bridge, seconds = baseline, ""
            else:
                bridge, seconds = measure_training(
                    bridges.learn, source, target, method=method, sigma=0.7
                )
            error = truth.compute_plan_error(lambda x, b=bridge: b.transport(KEY, x), target)
            print_row(method, dim, error, truth.compute_drift_error(bridge), seconds)


def draw_moons_and_gaussians(rng, size):
    angle, side = rng.uniform(0, np.pi, size), rng.choice([-1, 1], (size, 1))
    arcs = side * np.stack([np.cos(angle) - 0.5, np.sin(angle) - 0.25], axis=1)
    turn = np.arange(size) % 8 * np.pi / 4
    ring = 5 * np.stack([np.cos(turn), np.sin(turn)], axis=1)
    return rng.normal(2 * arcs, 0.2), rng.normal(ring, 0.5)


def run_moons(methods):
    import ot

    def compute_distance(first, second):
        cost = ot.dist(np.asarray(first, float), second)
        return float(np.sqrt(ot.emd2([], [], cost, numItermax=10**7)))

    rng = np.random.default_rng(0)
    samples, (starts, ends) = (
        draw_moons_and_gaussians(rng, SIZE),
        draw_moons_and_gaussians(rng, 4000),
    )
    print_row("method", "W₂ to the target", "path energy", "seconds")
    print_row(
        "independent draws", compute_distance(rng.choice(samples[1], len(ends)), ends), "", ""
    )
    print_row("optimal transport", "", compute_distance(starts, ends) ** 2, "")
    baseline = fit_gaussian_baseline(*samples)
    options = {name: {"method": name} for name in SOLVERS}
    options |= {f"flow, {p}": {"method": "flow", "pairs": p} for p in ("sinkhorn", "independent")}
    for name in methods or ["Gaussian", *options]:
        if name == "Gaussian":
            bridge, seconds = baseline, ""
        else:
            bridge, seconds = measure_training(bridges.learn, *samples, **options[name])
        times = (np.arange(100) + 0.5) / 100
        paths = np.asarray(bridge.paths(KEY, starts, times))
        drifts = [bridge.drift(paths[:, i], t) for i, t in enumerate(times)]
        energy = float(np.mean(np.sum(np.square(drifts), axis=-1)))
        print_row(name, compute_distance(bridge.transport(KEY, starts), ends), energy, seconds)


def compute_well_drift(x, t):
    return 2 * x * (1 - x**2)


def compute_well_kernel(nodes, sigma, duration):
    """The double well's transition probabilities, from a reversible jump process on a grid."""
    energy, size = (nodes**2 - 1) ** 2 / sigma**2, nodes[1] - nodes[0]
    rise = np.diff(energy) / 2
    rates = (np.diag(np.exp(-rise), 1) + np.diag(np.exp(rise), -1)) * sigma**2 / (2 * size**2)
    return np.maximum(linalg.expm(duration * (rates - np.diag(rates.sum(axis=1)))), 0)


def run_drifts(methods):
    print_row(
        "method", "reference", "forward error", "reversed error", "Brownian's error", "seconds"
    )
    rng, nodes = np.random.default_rng(0), np.linspace(-3, 3, 301)
    problem = {"sigma": lambda t: 0.7 + t, "reference": bridges.OrnsteinUhlenbeck(1.5, 0.5)}
    exact = make_exact_bridge(**problem)
    wrong = next(compute_joint_errors(make_exact_bridge(sigma=problem["sigma"]), exact))
    distributions = stats.norm(-0.5, 0.5), stats.norm(0.3, 0.6)
    masses = [
        distribution.pdf(nodes) / distribution.pdf(nodes).sum() for distribution in distributions
    ]
    half = compute_well_kernel(nodes, 1.0, 0.5)
    fit = bridges.ipf(half @ half, *masses)
    ends = [np.exp(np.asarray(p, float)) for p in (fit.row_potential, fit.column_potential)]
    middle = np.cumsum((ends[0] @ half) * (half @ ends[1]))

    def compute_midpoint_error(bridge, distribution):
        """The Kolmogorov distance from the true distribution of the midpoint."""
        actual = bridge.paths(KEY, distribution.rvs(50_000, random_state=1), [0.5])[:, 0]
        cdf = lambda x: np.interp(x, nodes + 0.01, middle / middle[-1])  # noqa: E731
        return float(stats.kstest(np.asarray(actual), cdf).statistic)

    plain = compute_midpoint_error(bridges.gaussian(-0.5, 0.25, 0.3, 0.36), distributions[0])
    for method in methods or ["dsb", "fbsde"]:
        bridge, seconds = measure_training(
            bridges.learn, *draw_gaussians(rng, SIZE), method=method, **problem
        )
        print_row(
            method, "Ornstein–Uhlenbeck", *compute_joint_errors(bridge, exact), wrong, seconds
        )
        samples = [distribution.rvs(SIZE, random_state=rng) for distribution in distributions]
        bridge, seconds = measure_training(
            bridges.learn, *samples, method=method, reference=compute_well_drift
        )
        errors = (
            compute_midpoint_error(bridge, distributions[0]),
            compute_midpoint_error(bridge.reverse(), distributions[1]),
        )
        print_row(method, "double well", *errors, plain, seconds)


def run_density(paths):
    print_row("path", "target", "mean absolute error", "KL", "seconds")
    rng, distribution = (
        np.random.default_rng(0),
        stats.multivariate_normal(MEANS[1], COVARIANCES[1]),
    )

    def bend_points(x, sign):  # It keeps volumes, so the bent distribution's density is known.
        return x + sign * np.outer((x[:, 0] - MEANS[1, 0]) ** 2, [0, 2])

    for path in paths or ["ot", "ve", "vp"]:
        for name, sign in (("Gaussian", 0), ("banana", 1)):
            target, held_out = (
                bend_points(distribution.rvs(SIZE, rng), sign),
                distribution.rvs(2000, rng),
            )
            flow, seconds = measure_training(bridges.learn, None, target, method="flow", path=path)
            gaps = distribution.logpdf(held_out) - np.asarray(
                flow.log_density(bend_points(held_out, sign))
            )
            print_row(path, name, np.abs(gaps).mean(), gaps.mean(), seconds)


def run_conditioned(_):
    print_row("diffusion", "forward error", "reversed error", "seconds")
    times, nodes = np.array([0.25, 0.5, 0.75]), np.linspace(-3, 3, 301)
    reference = bridges.OrnsteinUhlenbeck(2.0)

    def draw_exact(end):
        return (
            bridges.conditioned(1.0, end, reference=reference).paths(KEY, np.ones(10**5), times).T
        )

    def draw_from_grid(t):
        distribution = (
            compute_well_kernel(nodes, 0.5, 2 * t)[100]
            * compute_well_kernel(nodes, 0.5, 2 - 2 * t)[:, 200]
        )
        return np.interp(
            np.linspace(0, 1, 10**5), np.cumsum(distribution) / distribution.sum(), nodes + 0.01
        )

    logs = bridges.conditioned(0.0, np.log(2), sigma=0.5).paths(KEY, np.zeros(10**5), times).T
    linear = {"reference": lambda x, t: -2 * x}
    geometric = {
        "reference": lambda x, t: 0.3 * x,
        "diffusion": lambda x, t: jnp.abs(x),
        "sigma": 0.5,
    }
    slow = {"reference": compute_well_drift, "sigma": 0.5, "horizon": 2.0}
    cases = {
        "Ornstein–Uhlenbeck, 1 to 1": (1.0, 1.0, linear, draw_exact(1.0)),
        "Ornstein–Uhlenbeck, 1 to −3": (1.0, -3.0, linear, draw_exact(-3.0)),
        "geometric Brownian, 1 to 2": (1.0, 2.0, geometric, np.exp(logs)),
        "double well, −1 to 1": (-1.0, 1.0, slow, [draw_from_grid(t) for t in times]),
    }
    for name, (start, end, options, truth) in cases.items():
        bridge, seconds = measure_training(bridges.learn_conditioned, start, end, **options)
        errors = []
        for actual, origin, distributions in (
            (bridge, start, truth),
            (bridge.reverse(), end, truth[::-1]),
        ):
            paths = actual.paths(KEY, np.full(20_000, origin), times * float(bridge.horizon))
            errors.append(
                max(
                    map(
                        lambda a, b: stats.ks_2samp(a, b)[0],
                        np.asarray(paths).T,
                        distributions,
                        strict=False,
                    )
                )
            )
        print_row(name, *map(float, errors), seconds)


if __name__ == "__main__":
    functions = (
        run_coupling,
        run_marginals,
        run_plan,
        run_moons,
        run_drifts,
        run_density,
        run_conditioned,
    )
    studies = {function.__name__.removeprefix("run_"): function for function in functions}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("methods", nargs="*", help="only these methods, or these flow paths")
    chosen = parser.parse_args()
    studies[chosen.study](chosen.methods)
