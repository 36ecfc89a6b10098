"""Assign a run's draws to modes, and summarize each."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from numpyro.infer import MCMC

from numpyro_sb.adaptation.reference import Reference, invert_transport
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.posterior import Posterior
from numpyro_sb.infer.run import Run, SampleResult
from numpyro_sb.workflow.statistics import (
    Coordinates,
    compute_statistic,
    flatten_by_name,
    tabulate_by_group,
)
from numpyro_sb.workflow.symmetry import Symmetry, find_symmetries

# A point is in a chain's mode if log q is no further than this below its value at the chain's own
# draws there: some nats, and some standard deviations of a Gaussian's log density.
_MARGIN_NATS, _MARGIN_DEVIATIONS = 5.0, 5.0
_PROBE_COUNT = 32  # draws by which a mode is compared with another


@dataclasses.dataclass(frozen=True)
class ModeSummary:
    """What `summarize_modes` found.

    Attributes:
        table: a pandas table by mode, heaviest first. It has the `mass`, its Monte Carlo error
            `mass_se`, the `chain_count` that visited the mode, and `permutation_of`, the heaviest
            mode that differs from it only in the order of labels (or the mode itself).
        labels: each draw's mode, as (chain, draw).
        summary: a pandas table of each latent coordinate's mean, sd and quantiles, by mode.
        permuted_sites: the sites whose labels the modes exchange.
        relabeled_draws: the run's draws, as (chain, draw, ...), with those labels in one order.
        relabeled_summary: as `summary`, of the relabelled draws, by `permutation_of`.
        notes: why the table does not show every mode, if so.
    """

    table: Any
    labels: np.ndarray
    summary: Any
    permuted_sites: tuple[str, ...]
    relabeled_draws: Any
    relabeled_summary: Any
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        lines = [self.table.to_string(max_rows=24, float_format="{:.4f}".format), *self.notes]
        if self.permuted_sites:
            lines.append(
                f"The labels of {', '.join(self.permuted_sites)} switch. `relabeled_draws` and "
                "`relabeled_summary` have them in one order."
            )
        return "\n".join(lines)


def _classify_points(reference: Reference, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's mode as one chain sees it, and log q of the latent point."""
    with np.errstate(all="ignore"):
        terms = reference.mixture.compute_log_terms(invert_transport(reference.transport, points.T))
    terms = np.nan_to_num(terms, nan=-np.inf)
    return reference.mode_labels[terms.argmax(0)], terms.max(0)


class _Cluster(NamedTuple):
    """The draws of one chain that lie in one mode of its own reference."""

    reference: Reference
    own_mode: int
    rows: np.ndarray
    min_log_density: float


def _select_probes(rows: np.ndarray) -> np.ndarray:
    return rows[np.linspace(0, len(rows) - 1, _PROBE_COUNT).astype(int)]


def _cluster_draws(run: Run, points: np.ndarray) -> tuple[np.ndarray, list[_Cluster]]:
    """Each draw's mode, and each mode's largest cluster. The heaviest mode is first.

    Chains share no fit, so their clusters are joined where one contains the other's draws.
    """
    margin = _MARGIN_NATS + _MARGIN_DEVIATIONS * np.sqrt(points.shape[1] / 2)
    clusters = []
    for chain, rows in zip(
        run.chains, np.arange(len(points)).reshape(run.num_chains, -1), strict=True
    ):
        modes, log_densities = _classify_points(chain.reference, points[rows])
        for mode in np.unique(modes):
            minimum = np.quantile(log_densities[modes == mode], 0.1) - margin
            clusters.append(_Cluster(chain.reference, mode, rows[modes == mode], minimum))
    probes = points[np.concatenate([_select_probes(cluster.rows) for cluster in clusters])]
    classified = {
        id(each.reference): _classify_points(each.reference, probes) for each in run.chains
    }
    is_contained = np.empty((len(clusters), len(clusters)), bool)
    for row, cluster in zip(is_contained, clusters, strict=True):
        row[:] = _is_mostly_inside(cluster, *classified[id(cluster.reference)])
    components = scipy.sparse.csgraph.connected_components(is_contained, directed=False)[1]
    sizes = np.array([len(cluster.rows) for cluster in clusters])
    ranks = np.argsort(np.argsort(-np.bincount(components, sizes), kind="stable"))[components]
    labels = np.empty(len(points), int)
    for cluster, rank in zip(clusters, ranks, strict=True):
        labels[cluster.rows] = rank
    return labels, [clusters[np.argmax(sizes * (ranks == rank))] for rank in range(ranks.max() + 1)]


def _is_mostly_inside(
    cluster: _Cluster, modes: np.ndarray, log_densities: np.ndarray
) -> np.ndarray:
    """For each set of probes, as the cluster's reference classifies them."""
    is_inside = (modes == cluster.own_mode) & (log_densities > cluster.min_log_density)
    return is_inside.reshape(-1, _PROBE_COUNT).mean(1) > 0.5


def has_merged_modes(run: Run) -> bool:
    """Whether some chain found more modes than its reference has components for."""
    return any(chain.report.mode_count > chain.reference.mode_count for chain in run.chains)


def label_draws(run: MCMC | SampleResult) -> np.ndarray:
    """Each draw's mode, as (chain, draw)."""
    view, posterior = Run.from_result(run), Posterior(run)
    points = posterior.unconstrain(posterior.get_latents()).astype(float)
    return _cluster_draws(view, points)[0].reshape(view.num_chains, -1)


def _match_modes(
    symmetries: list[Symmetry],
    values: np.ndarray,
    clusters: list[_Cluster],
    unconstrain: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """For each mode, the heaviest into which the symmetries map it."""
    representatives = np.full(len(clusters), -1)
    for mode, cluster in enumerate(clusters):
        if representatives[mode] >= 0:
            continue
        representatives[mode] = mode
        if symmetries and (others := np.flatnonzero(representatives < 0)).size:
            probes = values[np.concatenate([_select_probes(clusters[i].rows) for i in others])]
            for symmetry in symmetries:
                probes = symmetry.align(probes, _choose_pivots(values[cluster.rows]))
            classified = _classify_points(cluster.reference, unconstrain(probes))
            representatives[others[_is_mostly_inside(cluster, *classified)]] = mode
    return representatives


def _choose_pivots(values: np.ndarray) -> np.ndarray:
    """The spread of a few draws is too uncertain to align by."""
    return values if len(values) >= _PROBE_COUNT else values[:1]


def _tabulate_masses(labels: np.ndarray, representatives: np.ndarray) -> Any:
    import pandas

    indicators = labels[..., None] == np.arange(len(representatives))
    errors = compute_statistic("mcse", indicators, method="mean")
    columns = {
        "mass": indicators.mean((0, 1)),
        "mass_se": np.nan_to_num(errors) * (len(representatives) > 1),
        "chain_count": indicators.any(1).sum(0),
        "permutation_of": representatives,
    }
    return pandas.DataFrame(columns).rename_axis("mode")


def summarize_modes(run: MCMC | SampleResult) -> ModeSummary:
    """The mass and the summary of each mode of a run of one of this package's kernels.

    A draw belongs to the mode of the fitted component that is most responsible for it, and a
    mode's mass is its fraction of the draws. If the density is unchanged when the labels of some
    sites are permuted together, as a mixture's is, the modes that differ only so are recognised,
    and the draws are relabelled.

    Returns:
        A `ModeSummary`.

    >>> import jax, jax.numpy as jnp, numpyro_sb as sb
    >>> def logdensity_fn(x):
    ...     return jnp.logaddexp(-(x - 5) ** 2, jnp.log(4) - (x + 5) ** 2)
    >>> run = sb.sample(jax.random.key(0), logdensity_fn, 0.0, num_samples=2000)
    >>> sb.summarize_modes(run).table["mass"].round(1).tolist()
    [0.8, 0.2]
    """
    view, posterior = Run.from_result(run), Posterior(run)
    if view.target.structure.layout.is_empty:
        raise ValueError("summarize_modes needs a model with a continuous latent site.")
    latents, layout = posterior.get_latents(), Layout.from_position(posterior.example_values)
    shape = view.num_chains, view.num_draws
    values = np.hstack([x.reshape(len(x), -1) for x in jax.tree.leaves(latents)], dtype=float)
    indices = flatten_by_name(layout.unflatten(np.arange(layout.dim)))

    def unconstrain(rows: np.ndarray) -> np.ndarray:
        return posterior.unconstrain(layout.unflatten(rows)).astype(float)

    def compute_log_density(rows: np.ndarray) -> np.ndarray:
        with jax.enable_x64(view.target.use_x64):
            return view.make_evaluator([0]).evaluate(unconstrain(rows).T).log_density

    labels, clusters = _cluster_draws(view, unconstrain(values))
    mode_count = max(int(chain.report.mode_count) for chain in view.chains)
    is_merged = has_merged_modes(view)
    symmetries = []
    if len(clusters) > 1 or is_merged:
        symmetries = find_symmetries(indices, values, compute_log_density)
    representatives = _match_modes(symmetries, values, clusters, unconstrain)
    if not is_merged:  # Exchangeable entries within one mode are not labels.
        for symmetry in list(symmetries):
            others = [each for each in symmetries if each is not symmetry]
            if np.array_equal(_match_modes(others, values, clusters, unconstrain), representatives):
                symmetries = others

    relabeled, draws = values.copy(), view.samples
    for mode in np.unique(representatives):
        rows = np.flatnonzero(representatives[labels] == mode)
        pivots = values[rows[:1]] if is_merged else _choose_pivots(values[clusters[mode].rows])
        for symmetry in symmetries:
            relabeled[rows] = symmetry.relabel(relabeled[rows], pivots)
    if symmetries:
        draws = posterior.constrain(unconstrain(relabeled), is_narrowed=True)
        draws = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), draws)
    is_permuted = (relabeled != values).any(0)

    def tabulate_rows(rows: np.ndarray, groups: np.ndarray) -> Any:
        all_rows = Coordinates.from_sites(
            {name: rows[None, :, own] for name, own in indices.items()}
        )
        by_mode = {
            int(mode): all_rows._replace(values=all_rows.values[:, groups == mode])
            for mode in np.unique(groups)
        }
        return tabulate_by_group(by_mode, "mode")

    merged_note = (
        f"Warm-up found {mode_count} modes or more, and fitted one component over all of them, so "
        "they share a row."
    )
    return ModeSummary(
        _tabulate_masses(labels.reshape(shape), representatives),
        labels.reshape(shape),
        tabulate_rows(values, labels),
        tuple(name for name, own in indices.items() if is_permuted[own].any()),
        draws,
        tabulate_rows(relabeled, representatives[labels]),
        (merged_note,) * is_merged,
    )
