"""`to_arviz` keeps every site, and its groups agree with closed forms."""

import itertools

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray
from checks import SIGMAS, assert_distribution, assert_mean
from hypothesis import example, given, strategies
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import special, stats
from workflow.conjugate import DESIGN, Y, compute_covariance, run_nuts

import numpyro_sb as sb
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.model import BoundModel
from numpyro_sb.infer.pointwise import compute_terms
from numpyro_sb.infer.predictive import trace_posterior
from numpyro_sb.infer.sites import is_discrete
from numpyro_sb.workflow.datasets import DatasetBuilder
from numpyro_sb.workflow.statistics import flatten_by_name

pytestmark = pytest.mark.filterwarnings("ignore:The discrete site:FutureWarning")

GROUPS = "prior", "prior_predictive", "posterior_predictive", "log_prior"


def test_data_round_trips_through_netcdf_and_works_with_arviz(line, tmp_path):
    data = sb.to_arviz(line, coords={"power": ["slope", "level"]}, evidence=True)
    data.to_netcdf(tmp_path / "run.nc")
    data = az.from_netcdf(tmp_path / "run.nc")
    weights = data.posterior["fit.weights"]
    assert weights.dims == ("chain", "draw", "power")
    np.testing.assert_array_equal(weights, line.get_samples(group_by_chain=True)["fit/weights"])
    np.testing.assert_allclose(
        data.log_likelihood["y"], stats.norm(weights.values @ DESIGN.T).logpdf(Y)
    )
    np.testing.assert_allclose(
        data.sample_stats["lp"],
        data.log_likelihood["y"].sum("row") + stats.norm.logpdf(weights).sum(-1),
    )
    assert data.sample_stats.attrs["log_evidence"] == sb.log_evidence(line).value
    assert list(az.summary(data).index) == ["fit.weights[slope]", "fit.weights[level]"]
    assert np.all(az.loo(data, pointwise=True).pareto_k < 0.7)
    assert az.plot_trace(data) is not None


def test_one_axis_may_be_named_by_a_string(line):
    data = sb.to_arviz(line, dims={"fit/weights": "term"}, log_likelihood=False, evidence=False)
    assert data.posterior["fit.weights"].dims == ("chain", "draw", "term")
    with pytest.raises(ValueError, match=r"axis 'power' labels of shape \(3,\)"):
        sb.to_arviz(line, coords={"power": [1, 2, 3]}, log_likelihood=False)


def test_prior_and_predictive_groups_have_their_closed_forms(line):
    data = sb.to_arviz(line, **dict.fromkeys(GROUPS, True), key=jax.random.key(1))
    covariance = compute_covariance(DESIGN)
    assert_distribution(data.prior["fit.weights"].values.ravel(), stats.norm())
    assert_distribution(
        data.prior_predictive["y"].values[..., 0].ravel(), stats.norm(0, covariance[0, 0] ** 0.5)
    )
    inverse = np.linalg.inv(np.eye(2) + DESIGN.T @ DESIGN)
    mean, variance = DESIGN[0] @ inverse @ DESIGN.T @ Y, 1 + DESIGN[0] @ inverse @ DESIGN[0]
    assert_distribution(
        data.posterior_predictive["y"].values[..., 0].ravel(), stats.norm(mean, variance**0.5)
    )
    np.testing.assert_allclose(
        data.log_prior["fit.weights"], stats.norm.logpdf(data.posterior["fit.weights"])
    )
    precision = np.linalg.inv(covariance)
    expected_pit = stats.norm.cdf(precision @ Y / np.sqrt(precision.diagonal()))
    np.testing.assert_allclose(az.loo_pit(data)["y"], expected_pit, atol=SIGMAS * 0.5 / 1500**0.5)
    summary = az.psense_summary(data)
    assert np.all(summary["likelihood"] > summary["prior"])


def censored_model(y, limit):
    unit = numpyro.sample("unit", dist.Normal())
    mean = numpyro.deterministic("draw", 2 * unit)
    numpyro.sample("x/y", dist.Normal(10.0).expand([2]).to_event(1), infer={"event_dims": ["side"]})
    numpyro.sample("x.y", dist.Normal(20.0))
    numpyro.factor("normaliser", np.log(2.0))
    numpyro.sample("y", dist.Normal(mean), obs=y[y < limit])
    tail = jax.scipy.stats.norm.logsf(limit, mean)
    numpyro.factor("censored", jnp.full(np.sum(y >= limit), tail))
    numpyro.sample("direct", dist.Normal(unit), obs=0.0)


@pytest.mark.usefixtures("fast_compilation")
def test_a_nuts_run_with_censoring_colliding_names_and_a_site_left_out(float32, monkeypatch):
    monkeypatch.setattr("numpyro_sb.workflow.conversion.log_evidence", None)  # must not be called
    y = Y.copy()
    mcmc = run_nuts(censored_model, y, 0.5, num_samples=200, extra_fields=("~z.unit",))
    with pytest.warns(UserWarning, match=r"omits \['direct'\].*did not collect.*'unit'"):
        data = sb.to_arviz(mcmc, prior_predictive=True, posterior_predictive=True)
    assert set(data.prior_predictive.data_vars) == {"y", "direct"}
    assert set(data.posterior_predictive.data_vars) == {"y"}
    posterior, terms = data.posterior, data.log_likelihood
    assert [round(float(posterior[name].mean())) for name in ("x.y", "x.y_1")] == [20, 10]
    assert posterior["x.y_1"].dims == ("chain", "draw", "side")
    mean = posterior["draw_1"].values
    np.testing.assert_array_equal(mean[0], mcmc.get_samples()["draw"])
    assert set(terms.data_vars) == {"y", "censored"}
    assert (terms["y"].shape[-1] + terms["censored"].shape[-1], terms["y"].dtype) == (25, "float32")
    np.testing.assert_allclose(terms["censored"][..., 0], stats.norm(mean).logsf(0.5), rtol=1e-5)
    y -= 30 * (y < 0.5)
    with pytest.raises(ValueError, match="model or its data has changed"):
        sb.to_arviz(mcmc)


@given(strategies.lists(strategies.text(max_size=3), min_size=1, max_size=5, unique=True))
@example(["draw", "chain", "draw_1", "a/b", "a.b", "a.b_dim_0"])
@example(["", " ", "_", "x" * 300, "x" * 301, "e\u0301", "\u00e9", "\0", "-a"])
def test_any_site_names_keep_their_values_through_netcdf(tmp_path_factory, names):
    arrays = {name: np.full((1, 2, 3, 3), index) for index, name in enumerate(names)}
    axes = {names[0]: [names[-1], names[-1]], names[-1]: ["draw", "chain"]}
    dataset = DatasetBuilder(names, {}).build_dataset(arrays, axes, has_sample_axes=True)
    path = tmp_path_factory.mktemp("names") / "run.nc"
    dataset.to_netcdf(path)
    loaded = xarray.load_dataset(path)
    found = {x.attrs.get("site", repr(name)): int(x.mean()) for name, x in loaded.items()}
    assert found == {repr(name): index for index, name in enumerate(names)}


def test_pytree_paths_with_the_same_name_stay_distinct():
    assert sorted(flatten_by_name({"a.b": 1, "a": {"b": 2}}).values()) == [1, 2]


@pytest.mark.usefixtures("fast_compilation")
def test_enumerated_sites_are_drawn_and_summed_out():
    y = np.array([-1.2, -0.3, 0.1, 0.8, 1.5])

    def model():
        weight = numpyro.sample("weight", dist.Beta(2.0, 2.0))
        with numpyro.plate("row", len(y)):
            side = numpyro.sample("side", dist.Bernoulli(weight), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(2.0 * side - 1), obs=y)

    mcmc = run_nuts(model)
    data = sb.to_arviz(mcmc, enumerated=True, posterior_predictive=True, prior_predictive=True)
    assert_mean(data.prior_predictive["y"].values[0] ** 2, 2)
    weight = data.posterior["weight"].values[0, :, None]
    right, left = weight * stats.norm(1).pdf(y), (1 - weight) * stats.norm(-1).pdf(y)
    assert data.log_likelihood["y"].dims == ("chain", "draw", "row")
    np.testing.assert_allclose(data.log_likelihood["y"][0], np.log(right + left))
    side = data.posterior["side"].values[0]
    assert_mean(side - right / (right + left), 0)
    assert_distribution(
        (data.posterior_predictive["y"].values[0] - 2 * side + 1).ravel(), stats.norm()
    )

    grid = np.linspace(0, 1, 2001)[:, None]
    rows = grid * stats.norm(1).pdf(y) + (1 - grid) * stats.norm(-1).pdf(y)
    joint = grid * (1 - grid) * rows.prod(1, keepdims=True)
    actual = sb.cross_validate(jax.random.key(0), mcmc).elpd_i
    np.testing.assert_allclose(actual, np.log(joint.sum() / (joint / rows).sum(0)), atol=0.06)


def compute_model_terms(model, **values):
    bound = BoundModel(model, (), {})
    structure = bound.read_structure()
    return jax.jit(lambda values: compute_terms(bound, structure, values, ()))(values)


def test_rows_that_share_an_enumerated_site_have_one_joint_term():
    y, z = np.arange(6.0).reshape(3, 2) / 4, np.array([[0.5], [-1.0], [2.0]])

    def model():
        shift = numpyro.sample("shift", dist.Normal())
        with numpyro.plate("group", 3, dim=-2):
            kind = numpyro.sample("kind", dist.Bernoulli(0.3))
            numpyro.sample("z", dist.Normal(kind * 1.0), obs=z)
            with numpyro.plate("row", 2):
                numpyro.sample("y", dist.Normal(shift * kind), obs=y)

    terms = compute_model_terms(model, shift=2.0)
    by_kind = [
        np.log(prior) + stats.norm(kind).logpdf(z[:, 0]) + stats.norm(2 * kind).logpdf(y).sum(1)
        for kind, prior in enumerate([0.7, 0.3])
    ]
    assert terms.blocks == (("z+y", ("z", "y"), (3, 1), ("group",)),)
    np.testing.assert_allclose(terms.likelihood["z+y"], special.logsumexp(by_kind, 0))


def change_point():
    start = numpyro.sample("start", dist.Categorical(np.full(4, 0.25)))
    with numpyro.plate("time", 4):
        numpyro.sample("y", dist.Normal(1.0 * (jnp.arange(4) >= start)), obs=np.ones(4))


def hidden_markov():
    def step(state, y):
        state = numpyro.sample("state", dist.Bernoulli(0.2 + 0.6 * state))
        numpyro.sample("y", dist.Normal(1.0 * state), obs=y)
        return state, None

    scan(step, 0, np.ones(4))


@pytest.mark.parametrize("model", [change_point, hidden_markov])
def test_dependent_rows_have_no_pointwise_term(model):
    terms = compute_model_terms(model)
    assert (terms.likelihood, terms.dependent_sites) == ({}, ("y",))


def nested_plates():
    means = numpyro.sample("means", dist.Normal().expand([2]).to_event(1))
    regime = numpyro.sample("regime", dist.Bernoulli(0.4))
    with numpyro.plate("group", 2, dim=-2):
        kind = numpyro.sample("kind", dist.Bernoulli(0.2 + 0.5 * regime))
        with numpyro.plate("row", 2):
            side = numpyro.sample("side", dist.Bernoulli(0.3 + 0.4 * kind))
            numpyro.sample("y", dist.Normal(means[side] + kind), obs=np.array([[0, 1], [2, -1.0]]))


def coupled_chains():
    means = numpyro.sample("means", dist.Normal().expand([2]).to_event(1))
    regime = numpyro.sample("regime", dist.Bernoulli(0.4))

    def step(state, y):
        first = numpyro.sample("first", dist.Bernoulli(0.1 + 0.6 * state[0] + 0.2 * regime))
        second = numpyro.sample("second", dist.Bernoulli(0.2 + 0.3 * state[1] + 0.4 * first))
        outlier = numpyro.sample("outlier", dist.Bernoulli(0.3))
        numpyro.sample("y", dist.Normal(means[first] + second, 1.0 + outlier), obs=y)
        return (first, second), None

    scan(step, (0, 1), np.array([0.5, -1.0, 2.0]))


@pytest.mark.parametrize("model", [nested_plates, coupled_chains])
@pytest.mark.usefixtures("fast_compilation")
def test_enumerated_sites_are_drawn_from_their_joint_distribution(model):
    bound, values = BoundModel(model, (), {}), {"means": jnp.array([-1.0, 1.0])}
    structure = bound.read_structure()

    def draw(key):
        trace = trace_posterior(bound, structure, values, key)
        return {name: site["value"] for name, site in trace.items() if is_discrete(site)}

    draws = jax.jit(jax.vmap(draw))(jax.random.split(jax.random.key(0), 4000))
    layout = Layout.from_position({name: x[0] for name, x in draws.items()})
    states = np.array(list(itertools.product([0, 1], repeat=layout.dim)))
    compute = jax.vmap(lambda x: log_density(model, (), {}, values | layout.unflatten(x))[0])
    probabilities = special.softmax(jax.jit(compute)(states))
    actual = np.hstack([x.reshape(len(x), -1) for x in draws.values()])
    expected = states.T * probabilities @ states
    errors = np.sqrt(expected * (1 - expected) / len(actual))
    assert np.all(abs(actual.T @ actual / len(actual) - expected) < SIGMAS * errors)


def test_a_latent_vector_may_be_indexed_by_an_enumerated_site():
    target = sb.SchrodingerFollmer(nested_plates).trace_target(((), {}))
    assert target.structure.layout.dim == 2
