import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, special, stats

from numpyro_sb import bridges

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(5)
COUNTS = np.array([[40, 30, 20, 10], [35, 50, 100, 75], [30, 80, 70, 120]])
ROWS, COLUMNS = np.array([150, 300, 400]), np.array([200, 300, 250, 100])
EXAMPLE = ([0, 0], np.eye(2), [1, 1], 0.25 * np.array([[1, -0.99], [-0.99, 1]]))


def test_contingency_table_keeps_its_odds_ratios(float32):
    fit = bridges.ipf(pd.DataFrame(COUNTS), ROWS.tolist(), pd.Series(COLUMNS))
    table = np.asarray(fit.coupling)
    np.testing.assert_allclose(table.sum(1), ROWS, rtol=1e-6)
    assert np.abs(table.sum(0) - COLUMNS).sum() < 1e-5 * 850
    change = np.log(table / COUNTS)
    np.testing.assert_allclose(np.diff(np.diff(change, axis=0), axis=1), 0, atol=1e-6)
    np.testing.assert_allclose(change, np.add.outer(*map(np.asarray, fit[1:3])), atol=1e-5)


def test_entries_beyond_the_range_of_float32_are_kept(float32):
    log_kernel = -30.0 * np.subtract.outer(np.arange(3), np.arange(4)) ** 2 + np.log(COUNTS)
    margins = [800, 30, 20], [10, 10, 30, 800]
    expected = bridges.ipf(log_kernel, *margins, log=True).coupling
    for factor in (1, 1e-100, 1e100):
        actual = bridges.ipf(factor * np.exp(log_kernel), *margins).coupling
        np.testing.assert_allclose(actual, expected, atol=850 * 2e-5)
    chain, _ = bridges.finite_chain([[1, 1e-60], [1e-60, 1]], [1, 0], [0, 1], num_steps=1)
    np.testing.assert_allclose(chain.log_transitions[0, 0, 1], -60 * np.log(10), rtol=1e-6)


def test_a_table_that_has_already_underflowed_is_refused(float32):
    kernel = np.float32([[1, 1e-36, 0, 0], [1e-36, 1, 1e-36, 0], [0, 1e-36, 1, 1e-36]])
    with pytest.raises(ValueError, match="underflows.*log=True"):
        bridges.ipf(kernel, [5, 4, 1], [1, 5, 3.5, 0.5])
    assert bridges.ipf(np.float64(kernel), [5, 4, 1], [1, 5, 3.5, 0.5]).converged


def test_pandas_margins_and_states_are_matched_by_label():
    table = pd.DataFrame(COUNTS, index=list("abc"), columns=list("wxyz"))
    rows, columns = pd.Series(ROWS, table.index), pd.Series(COLUMNS, table.columns)
    actual = bridges.ipf(table, rows.sort_values(ascending=False), columns.sort_values())
    np.testing.assert_array_equal(actual.coupling, bridges.ipf(COUNTS, ROWS, COLUMNS).coupling)
    with pytest.raises(ValueError, match=r"source has labels \['a', 'b', 'd'\]"):
        bridges.ipf(table, rows.rename({"c": "d"}), columns)

    moves = pd.DataFrame([[0.1, 0.9], [0.7, 0.3]], index=["a", "b"], columns=["b", "a"])
    distribution = pd.Series({"b": 0.2, "a": 0.8})
    chain, target = bridges.finite_chain(moves, distribution, distribution, num_steps=1)
    np.testing.assert_allclose(chain.transitions[0], [[0.9, 0.1], [0.3, 0.7]])
    np.testing.assert_allclose(np.exp([chain.initial, target]), [[0.8, 0.2]] * 2)


@pytest.mark.parametrize("betas", [(np.inf, 2), (0.5, np.inf), (3, 0.2), (0, 50), (np.inf, np.inf)])
def test_soft_margins_match_direct_minimisation(betas):
    fit = bridges.ipf(COUNTS, ROWS, COLUMNS, source_beta=betas[0], target_beta=betas[1])
    sides = [(1, ROWS / 850, betas[0]), (0, COLUMNS / 850, betas[1])]

    def objective(logits):
        p = special.softmax(logits).reshape(3, 4)
        soft = [beta * stats.entropy(p.sum(axis), m) for axis, m, beta in sides if beta < np.inf]
        return stats.entropy(p.ravel(), COUNTS.ravel()) + sum(soft)

    def compute_violations(logits):
        p = special.softmax(logits).reshape(3, 4)
        return np.hstack(
            [[]] + [(p.sum(axis) - m)[1:] for axis, m, beta in sides if beta == np.inf]
        )

    constraints = [{"type": "eq", "fun": compute_violations}] if np.inf in betas else []
    best = optimize.minimize(objective, np.zeros(12), constraints=constraints, tol=1e-13)
    np.testing.assert_allclose(fit.coupling.ravel() / 850, special.softmax(best.x), atol=1e-5)
    np.testing.assert_allclose(fit.cost, best.fun, atol=1e-8)


@given(st.integers(0, 10**6), st.sampled_from([1, 30, 3000]))
def test_margins_of_any_table_with_the_same_zeros_are_met(seed, sharpness):
    rng = np.random.default_rng(seed)
    witness = rng.random((3, 4)) * (rng.random((3, 4)) < 0.6)
    witness[0, 0] = 1
    log_kernel = np.where(witness > 0, sharpness * rng.normal(size=(3, 4)), -np.inf)
    table = np.asarray(bridges.ipf(log_kernel, witness.sum(1), witness.sum(0), log=True).coupling)
    np.testing.assert_allclose(table.sum(1), witness.sum(1), atol=1e-8)
    np.testing.assert_allclose(table.sum(0), witness.sum(0), atol=1e-8)
    assert np.all(table[witness == 0] == 0)


def test_a_soft_margin_gives_up_what_it_cannot_reach():
    table = COUNTS * [1, 1, 1, 0]
    fit = bridges.ipf(table, ROWS, COLUMNS, target_beta=1e6)
    np.testing.assert_allclose(fit.coupling.sum(0), COLUMNS * [1, 1, 1, 0] * 850 / 750, rtol=1e-5)


def test_finite_chain_is_static_ipf_on_its_ends():
    rng = np.random.default_rng(0)
    moves = rng.dirichlet(np.ones(4), (3, 4)) * (np.abs(np.subtract.outer(*[range(4)] * 2)) < 2)
    moves /= moves.sum(-1, keepdims=True)
    source, target = np.array([0.6, 0.3, 0.1, 0]), np.array([0, 0.2, 0.3, 0.5])
    problem = bridges.finite_chain(moves, source, target)

    table = source[:, None] * np.linalg.multi_dot(moves)
    for index, iterate in enumerate(problem.iterates(4)):
        np.testing.assert_allclose(iterate.coupling, table, atol=1e-12)
        margin, axis = (source[:, None], 1) if index % 2 else (target[None], 0)
        table = table * margin / np.maximum(table.sum(axis, keepdims=True), 1e-300)

    chain = problem.solve().chain
    static = bridges.ipf(np.linalg.multi_dot(moves), source, target).coupling
    np.testing.assert_allclose(chain.coupling, static, atol=1e-8)
    np.testing.assert_allclose(chain.reverse().marginals, chain.marginals[::-1], atol=1e-12)
    paths = chain.paths(KEY, rng.choice(4, 5000, p=source))
    assert np.abs(np.eye(4)[paths].mean(0) - chain.marginals).max() < 4 * 0.5 / np.sqrt(5000)


def test_gaussian_chain_converges_to_the_gaussian_bridge():
    problem = bridges.gaussian_chain(*EXAMPLE, noise=0.05, num_steps=3)
    chain, exact = problem.solve().chain, bridges.gaussian(*EXAMPLE, sigma=0.05**0.5, horizon=3)
    np.testing.assert_allclose(chain.cross_covariance, exact.cross_covariance, atol=1e-8)
    for step, (mean, covariance) in enumerate(zip(*chain.marginals, strict=True)):
        np.testing.assert_allclose(mean, exact.marginal(step).mean, atol=1e-8)
        np.testing.assert_allclose(covariance, exact.marginal(step).covariance, atol=1e-8)

    free, compute_reference_drift = (iterate.marginals for iterate in problem.iterates(2))
    np.testing.assert_allclose(free.covariance[-1], 1.15 * np.eye(2))
    np.testing.assert_allclose(compute_reference_drift.covariance[-1], EXAMPLE[3])
    np.testing.assert_allclose(compute_reference_drift.mean[0], np.ones(2) / 1.15)

    ends = np.asarray(chain.transport(KEY, np.random.default_rng(0).normal(size=(5000, 2)))) - 1
    products = ends[:, :, None] * ends[:, None, :]
    assert np.all(np.abs(products.mean(0) - EXAMPLE[3]) < 4 * stats.sem(products))


@pytest.mark.slow
def test_gaussian_chain_with_a_drift_is_the_ornstein_uhlenbeck_bridge(float32):
    rate, centre = np.array([0.3, 0.1]), np.array([1001.0, 999.0])
    ends = ([1000, 1000], EXAMPLE[1], [1001, 1001], EXAMPLE[3])
    problem = bridges.gaussian_chain(
        *ends,
        matrix=np.diag(np.exp(-rate)),
        offset=-np.expm1(-rate) * centre,
        noise=-np.expm1(-2 * rate) / (2 * rate),
        num_steps=3,
    )
    exact = bridges.gaussian(*ends, horizon=3, reference=bridges.OrnsteinUhlenbeck(rate, centre))
    actual = problem.solve().chain.cross_covariance
    np.testing.assert_allclose(actual, exact.cross_covariance, atol=1e-5)


def test_unfinished_solves_raise_or_under_jit_give_nan():
    problem = bridges.gaussian_chain(*EXAMPLE, noise=0.05, num_steps=3)
    with pytest.raises(bridges.ConvergenceError):
        problem.solve(max_iterations=2)
    with pytest.raises(bridges.ConvergenceError):
        bridges.ipf(COUNTS, ROWS, COLUMNS, max_iterations=2)
    fit = jax.jit(lambda table: bridges.ipf(table, [2, 1], [1, 2], max_iterations=50))(np.eye(2))
    assert not fit.converged
    assert np.isnan(fit.coupling).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bridges.ipf(COUNTS, ROWS, 2 * COLUMNS), "sums to 850 and target to 1700"),
        (lambda: bridges.ipf([[1, 1], [0, 0]], [1, 1], [1, 1]), "source state 1"),
        (lambda: bridges.ipf([[1, 1], [0, 1]], [1, 3], [2, 2]), "leave 0.25 of the mass"),
        (lambda: bridges.ipf(-COUNTS, ROWS, COLUMNS), "must not be negative"),
        (lambda: bridges.ipf(COUNTS, COLUMNS, ROWS), "source must have shape"),
        (lambda: bridges.ipf([[np.nan]], [1], [1]), "NaN"),
        (lambda: bridges.finite_chain(np.eye(2), [1, 0], [0, 1], num_steps=2), "infeasible"),
        (lambda: bridges.finite_chain(np.ones((1, 2, 2)), [1, 0], [0, 1]), "sum to one"),
        (lambda: bridges.finite_chain(np.eye(2), [1, 0], [1, 0]), "num_steps"),
        (lambda: bridges.gaussian_chain(*EXAMPLE, noise=0, num_steps=3), "noise is not positive"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
