"""`log_evidence` and `compare_models` agree with closed forms, and refuse what has no meaning."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS, run_mcmc
from hypothesis import given, strategies
from scipy import special, stats
from workflow.conjugate import DESIGN, Y, compute_log_evidence, regression, run_one_step

import numpyro_sb as sb
from numpyro_sb.infer.evidence import estimate_evidence
from numpyro_sb.infer.run import Run
from numpyro_sb.workflow.observations import Observations, describe_difference


def test_evidence_reaches_its_tolerance_and_shows_progress(line, capsys, monkeypatch):
    monkeypatch.setattr("numpyro_sb.infer.progress._DELAY_SECONDS", 0)
    tolerance = sb.log_evidence(line, progress_bar=False).standard_error / 2
    assert not capsys.readouterr().err
    evidence = sb.log_evidence(line, tolerance=tolerance)
    assert "log_evidence: 100%" in capsys.readouterr().err
    assert evidence.standard_error <= tolerance
    assert abs(evidence.value - compute_log_evidence(DESIGN, Y)) < SIGMAS * tolerance
    assert sb.to_arviz(line).sample_stats.attrs["log_evidence"] == evidence.value
    for invalid, message in (1e-7, "tolerance=1e-07 is out of reach"), (0, "tolerance must be"):
        with pytest.raises(ValueError, match=message):
            sb.log_evidence(line, tolerance=invalid)


def test_annealed_evidence_reaches_its_tolerance(line):
    """The draws are right, but q is shifted until it hardly overlaps them.

    The first batch of annealed draws has an error of about 0.056, so more must be drawn.
    """
    run = Run.from_result(line)
    chain = run.chains[0]
    components = chain.reference.mixture.components
    components.mean[:] += 7 * components.scale
    run = dataclasses.replace(run, chains=[chain])
    evidence = estimate_evidence(run, tolerance=0.04)
    assert evidence.method == "annealed bridge sampling"
    assert evidence.standard_error <= 0.04
    assert abs(evidence.value - compute_log_evidence(DESIGN, Y)) < SIGMAS * evidence.standard_error


def test_runs_of_any_kernel_are_ranked_by_evidence_and_prior_odds(line, level):
    runs = {"level": level, "line": line}
    expected = compute_log_evidence(DESIGN, Y) - compute_log_evidence(DESIGN * [0, 1], Y)
    for log_odds in -20, 0, 20:
        table = sb.compare_models(runs, prior_odds={"level": 3, "line": 3 * np.exp(log_odds)})
        row = table.loc["line"]
        assert table.index[0] == ("line" if expected + log_odds > 0 else "level")
        assert (
            abs(row["log_bayes_factor"] - table.loc["level", "log_bayes_factor"] - expected)
            < SIGMAS * table["log_bayes_factor_se"].max()
        )
        error = abs(row["probability"] - special.expit(expected + log_odds))
        assert error < SIGMAS * row["probability_se"] + 1e-12
    for invalid in {"line": 1}, {"line": 1, "level": -1}, [1, 2]:
        with pytest.raises(ValueError, match="prior_odds"):
            sb.compare_models(runs, prior_odds=invalid)


@pytest.mark.usefixtures("fast_compilation")
def test_a_masked_row_or_a_scaled_likelihood_is_refused(line):
    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.sample("obs", dist.Normal(mean).mask(np.arange(25) > 0), obs=Y)

    with pytest.raises(ValueError, match="site 'y' has 25 values.*site 'obs' has 24 values"):
        sb.compare_models({"line": line, "masked": run_one_step(model)})
    scaled = run_one_step(numpyro.handlers.scale(regression, 0.5), DESIGN, Y)
    with pytest.raises(ValueError, match="'scaled' has no meaning as evidence.*'y' is scaled"):
        sb.compare_models({"scaled": scaled, "line": line})


def make_observations(factor_sizes=None, **values):
    return Observations({name: np.sort(x) for name, x in values.items()}, factor_sizes or {})


@given(strategies.integers(0, 2**32), strategies.integers(1, 19))
def test_data_is_the_same_under_any_order_split_name_or_precision_and_nothing_else(seed, split):
    y = np.random.default_rng(seed).lognormal(size=20)
    whole, head, tail = make_observations(y=y), y[:split], y[split:]
    assert not describe_difference(whole, make_observations(a=tail, b=head.astype(np.float32)))
    assert not describe_difference(whole, make_observations({"censored": len(tail)}, y=head))
    assert not describe_difference(whole, make_observations({"likelihood": 1}))
    for other in (
        make_observations(y=head),
        make_observations(y=np.log(y)),
        make_observations({"penalty": 1}, y=np.log(y)),
        make_observations({"censored": len(tail) + 1}, y=head),
    ):
        assert "site 'y'" in describe_difference(whole, other)
    assert "site 'rows'" in describe_difference(
        make_observations({"rows": 20}), make_observations({"rows": split})
    )


@pytest.mark.usefixtures("fast_compilation")
def test_an_ordered_prior_is_accepted_only_if_its_factors_normalise_it():
    """The data are far apart, so the ordering cuts off none of the posterior."""
    y = np.array([-4.0, 4.0])

    def model(log_constant):
        support = dist.constraints.ordered_vector
        means = numpyro.sample("means", dist.ImproperUniform(support, (), (2,)))
        numpyro.factor("prior", dist.Normal(0.0, 3.0).log_prob(means))
        numpyro.sample("y", dist.Normal(means, 0.5), obs=y)
        numpyro.factor("normaliser", log_constant.sum())

    run = run_mcmc(model, jnp.log(jnp.array([2.0])), num_samples=1000)
    row = sb.compare_models({"first": run, "second": run}).iloc[0]
    expected = np.log(2) + stats.norm(0, np.hypot(3, 0.5)).logpdf(y).sum()
    assert abs(row["log_evidence"] - expected) < SIGMAS * row["log_evidence_se"]
    unnormalized = run_one_step(model, jnp.zeros(1))
    with pytest.raises(ValueError, match=r"'means' has an improper.*integral is -0\.(69|70)"):
        sb.compare_models({"unnormalized": unnormalized, "normalized": run})
