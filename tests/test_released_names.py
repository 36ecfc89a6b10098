"""The names that the user docs of version 0.1.0 show. Programs written for it rely on them."""

import dataclasses
import inspect
import pkgutil

import pytest

PARAMETERS = {
    "SchrodingerFollmer": (
        "model potential_fn init_strategy forward_mode_differentiation use_gradient num_walkers"
        " method num_steps num_draws start corrected"
    ),
    "SoftSchrodingerBridge": (
        "model potential_fn beta start sigma horizon reference init_strategy "
        "forward_mode_differentiation use_gradient num_walkers"
    ),
    "compare": "key model args baselines num_warmup num_samples num_chains kwargs",
    "compare_models": "runs",
    "diagnose": "run",
    "log_evidence": "run",
    "paths": "key run times num_paths",
    "sample": (
        "key logdensity_fn example_position num_samples num_warmup num_chains use_gradient "
        "num_walkers mesh"
    ),
    "to_arviz": "run dims coords log_likelihood evidence",
    "bridges.OrnsteinUhlenbeck": "rate mean",
    "bridges.conditioned": "start end sigma horizon reference",
    "bridges.finite_chain": "transitions source target num_steps",
    "bridges.gaussian": "mean0 cov0 mean1 cov1 sigma horizon reference",
    "bridges.gaussian_chain": "mean0 cov0 mean1 cov1 noise num_steps matrix offset",
    "bridges.ipf": "reference source target source_beta target_beta log tolerance max_iterations",
    "bridges.learn": (
        "key source target method sigma horizon reference source_weights target_weights "
        "num_components path pairs network width num_updates num_rounds num_steps batch_size "
        "learning_rate progress_bar"
    ),
    "bridges.learn_conditioned": (
        "key start end sigma horizon reference diffusion network width num_updates num_steps "
        "batch_size learning_rate progress_bar"
    ),
    "bridges.load": "path network reference diffusion",
    "bridges.sinkhorn": (
        "source target sigma horizon reference source_weights target_weights tolerance "
        "max_iterations"
    ),
    "plots.efficiency": "comparison",
    "plots.mode_weights": "run",
    "plots.paths": "positions times sites",
    "plots.posteriors": "comparison sites",
    "processes.brownian_bridge": "key start end times sigma horizon",
    "processes.follmer_potential": "logdensity_fn beta start sigma horizon",
    "processes.joint_drift": "key log_potential times sigma num_draws form",
    "processes.joint_potential": "logdensity_fn times beta start sigma",
    "processes.mixture_drift": "weights means covariances start sigma horizon",
    "processes.monte_carlo_drift": "key log_potential sigma horizon num_draws form",
    "processes.point_drift": "points log_potential sigma horizon",
    "processes.simulate": (
        "key drift start times sigma diffusion log_potential reference_drift num_paths keep_paths"
    ),
    "processes.simulate_joint": (
        "key logdensity_fn times start beta num_paths sigma steps_between num_draws form"
    ),
    "processes.soft_cost": "log_normalizer beta",
    "processes.soft_drift": "key logdensity_fn beta start sigma horizon num_draws form",
    "processes.soft_drift_from_law": (
        "starts logdensity_fn points volumes beta start_weights sigma horizon tolerance "
        "max_iterations"
    ),
    "processes.soft_gaussian": "mean covariance beta start sigma horizon",
}
MEMBERS = {
    "SamplingWarning": "",
    "SoftSchrodingerBridge": "optimal_cost",
    "infer.kernel.FollmerKernel": "log_density structure",
    "infer.run.SampleResult": "get_samples get_extra_fields",
    "infer.evidence.Evidence": (
        "value standard_error per_chain reliable notes is_evidence pareto_k method"
    ),
    "infer.state.FollmerState": (
        "z diverging potential_energy accept_prob num_steps num_moves log_weight rng_key"
    ),
    "workflow.diagnosis.Diagnosis": "ok problems summary stats modes",
    "workflow.comparison.Comparison": "table draws verdict",
    "bridges.Bridge": (
        "backward_drift drift horizon log_potentials paths reverse simulate transport _drift_at"
        " _draw_end _log_potentials_at"
    ),
    "bridges.ChainFit": "chain converged marginal_error num_iterations",
    "bridges.ChainIPF": "iterates solve",
    "bridges.ConvergenceError": "",
    "bridges.FitWarning": "",
    "bridges.TrainingError": "",
    "bridges.FiniteChain": (
        "initial log_transitions coupling end_error marginals paths reverse transitions transport"
    ),
    "bridges.FlowBridge": "log_density sample",
    "bridges.Gaussian": "mean covariance",
    "bridges.GaussianBridge": "source target cost cross_covariance gain marginal",
    "bridges.GaussianChain": (
        "initial matrices offsets covariances cross_covariance end_error marginals paths "
        "reverse transport"
    ),
    "bridges.LearnedBridge": "marginal_error save",
    "bridges.MixtureBridge": "",
    "bridges.NeuralBridge": "",
    "bridges.SampleBridge": "converged marginal_error num_iterations coupling entropic_cost",
    "bridges.TableFit": (
        "coupling row_potential column_potential cost converged marginal_error num_iterations"
    ),
    "processes.ConvergenceError": "",
    "processes.Drift": "evaluate",
    "processes.DriftValue": "drift log_h ess",
    "processes.Paths": "end log_weight cost positions ess log_normalizer weights",
    "processes.SoftGaussian": "drift mean covariance cost",
    "processes.SoftSolution": (
        "drift end_probabilities cost converged marginal_error num_iterations"
    ),
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_released_parameters_keep_their_names_and_order(name):
    actual = inspect.signature(pkgutil.resolve_name(f"numpyro_sb.{name}")).parameters
    expected = PARAMETERS[name].split()
    assert set(expected) <= set(actual)
    # No caller can depend on the order of keyword-only parameters.
    ordered = [
        x for x in actual if x in expected and actual[x].kind < inspect.Parameter.KEYWORD_ONLY
    ]
    assert ordered == expected[: len(ordered)]


@pytest.mark.parametrize("name", MEMBERS)
def test_released_classes_keep_their_members(name):
    cls = pkgutil.resolve_name(f"numpyro_sb.{name}")
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    assert set(MEMBERS[name].split()) <= {*dir(cls), *(field.name for field in fields)}
