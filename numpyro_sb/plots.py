"""Plots of comparisons, modes, paths and sensitivity. Each returns a matplotlib figure.

The examples continue from this:

>>> import jax, numpyro, numpyro.distributions as dist, numpyro_sb as sb
>>> def model():
...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=4.0)
>>> comparison = sb.compare(jax.random.key(0), model, baselines=["nuts"], num_chains=1)
>>> run = sb.sample(jax.random.key(0), lambda x: -x**2, 0.0, num_samples=1000)
"""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike
from numpyro.infer import MCMC

from numpyro_sb.infer.run import SampleResult
from numpyro_sb.workflow import modes
from numpyro_sb.workflow.comparison import Comparison
from numpyro_sb.workflow.sensitivity import Sensitivity
from numpyro_sb.workflow.statistics import (
    Coordinates,
    flatten_by_name,
    tabulate_by_group,
)
from numpyro_sb.workflow.validation import read_site_names

__all__ = ["efficiency", "mode_weights", "paths", "posteriors", "sensitivity"]

_MAX_PANELS, _MAX_LINES = 12, 60


def _make_panels(count: int, columns: int, width: float, **options: Any) -> tuple[Any, Any]:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib: install numpyro_sb with its `plot` extra."
        ) from error
    columns = min(columns, count)
    rows = -(-count // columns)
    size = width * columns + 0.8, 2.4 * rows + 0.5
    figure, axes = pyplot.subplots(
        rows, columns, figsize=size, squeeze=False, layout="constrained", **options
    )
    for index, axis in enumerate(axes.flat):
        axis.spines[["top", "right"]].set_visible(False)
        axis.set_visible(index < count)
    return figure, axes.ravel()[:count]


def _escape_text(name: object) -> str:
    """A name that matplotlib will not read as mathematics."""
    return str(name).replace("$", r"\$")


def _select_coordinates(draws: dict[str, np.ndarray], sites: Sequence[str] | None) -> Coordinates:
    names = read_site_names(sites, list(draws))
    flat = Coordinates.from_sites({name: draws[name] for name in names})
    # Every site's first coordinate has a panel before any site's second.
    rank = np.concatenate([np.arange(np.sum(flat.sites == name)) for name in names])
    return flat.take(np.sort(np.argsort(rank, kind="stable")[:_MAX_PANELS]))


def _check_comparison(comparison: object) -> None:
    if not isinstance(comparison, Comparison):
        raise TypeError(
            f"`comparison` must be the result of compare, not {type(comparison).__name__}."
        )


def posteriors(comparison: Comparison, sites: Sequence[str] | None = None) -> Any:
    """Marginal posteriors of up to 12 coordinates, one outline per sampler.

    >>> figure = sb.plots.posteriors(comparison, sites=["x"])
    """
    _check_comparison(comparison)
    selected = {name: _select_coordinates(draws, sites) for name, draws in comparison.draws.items()}
    labels = next(iter(selected.values())).labels
    figure, axes = _make_panels(len(labels), 4, 2.8)
    for index, (axis, label) in enumerate(zip(axes, labels, strict=True)):
        columns = [own.values[..., index].ravel() for own in selected.values()]
        span = tuple(np.quantile(np.concatenate(columns), [0.002, 0.998]))
        lines = [
            axis.hist(x, 40, range=span, density=True, histtype="step", linewidth=1.4)[2][0]
            for x in columns
        ]
        axis.set(title=_escape_text(label), yticks=[])
    figure.legend(
        lines, map(_escape_text, selected), loc="outside upper center", ncols=4, frameon=False
    )
    return figure


def efficiency(comparison: Comparison) -> Any:
    """Effective draws per second of sampling, and where each sampler's time went.

    >>> figure = sb.plots.efficiency(comparison)
    """
    _check_comparison(comparison)
    table = comparison.table
    figure, (rate, duration) = _make_panels(2, 2, 4.4, sharey=True)
    rows, left = np.arange(len(table)), np.zeros(len(table))
    rate.bar_label(rate.barh(rows, table["ess_per_s"], log=True), fmt="{:,.0f}", padding=3)
    rate.set_xlim(max(table["ess_per_s"].min(), 0.1) / 3, table["ess_per_s"].max() * 5)
    rate.set(
        xlabel="ESS per second of sampling", yticks=rows, yticklabels=map(_escape_text, table.index)
    )
    rate.invert_yaxis()
    for phase, colour in ("compile", "0.75"), ("warmup", "C1"), ("sampling", "C0"):
        duration.barh(rows, table[f"{phase}_s"], left=left, color=colour, label=phase)
        left = left + table[f"{phase}_s"].to_numpy()
    duration.set_xlabel("seconds")
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def mode_weights(run: MCMC | SampleResult) -> Any:
    """The fraction of each chain's draws in each mode. The chains of a converged run agree.

    >>> figure = sb.plots.mode_weights(run)
    """
    labels = modes.label_draws(run)
    weights = np.mean(labels[..., None] == np.arange(labels.max() + 1), 1)
    figure, (axis,) = _make_panels(1, 1, 6.0)
    width, count = 0.8 / len(weights), weights.shape[1]
    for index, row in enumerate(weights):
        axis.bar(np.arange(count) - 0.4 + (index + 0.5) * width, row, width, label=f"chain {index}")
    axis.set(xlabel="mode", ylabel="fraction of draws", xticks=np.arange(0, count, 1 + count // 16))
    figure.legend(loc="outside upper center", ncols=min(len(weights), 6), frameon=False)
    return figure


def sensitivity(result: Sensitivity, sites: Sequence[str] | None = None) -> Any:
    """log Z, and the median and 90% interval of up to 11 coordinates, against the power.

    By default the coordinates are the latent ones whose intervals change most.

    >>> mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=200)
    >>> mcmc.run(jax.random.key(0))
    >>> result = sb.assess_sensitivity(jax.random.key(1), mcmc, powers=[1, 3])
    >>> figure = sb.plots.sensitivity(result)
    """
    if not isinstance(result, Sensitivity):
        raise TypeError(
            f"`result` must be the result of assess_sensitivity, not {type(result).__name__}."
        )
    table, summary = result.table, result.summary
    powers = table.index.to_numpy()
    if sites is not None:
        selected = {
            power: _select_coordinates({name: x[None] for name, x in draws.items()}, sites)
            for power, draws in result.draws.items()
        }
        summary = tabulate_by_group(selected, "power")
    low, median, high = (
        summary[name].to_numpy().reshape(len(powers), -1) for name in ("q05", "median", "q95")
    )
    labels = summary.loc[powers[0]].index
    change = (np.ptp(low, 0) + np.ptp(high, 0)) / (np.median(high - low, 0) + 1e-300)
    shown = np.argsort(-change, kind="stable") if sites is None else np.arange(len(labels))
    shown = np.sort(shown[: _MAX_PANELS - 1])
    figure, (evidence, *axes) = _make_panels(1 + len(shown), 4, 2.8)
    evidence.errorbar(
        powers, table["log_evidence"], 2 * table["log_evidence_se"], marker=".", color="C1"
    )
    evidence.set_title("log Z")
    for axis, index in zip(axes, shown, strict=True):
        axis.fill_between(powers, low[:, index], high[:, index], alpha=0.25, linewidth=0)
        axis.plot(powers, median[:, index], marker=".")
        axis.set_title(_escape_text(labels[index]))
    for axis in evidence, *axes:
        if powers[0] > 0:
            axis.set_xscale("log", base=2)
            axis.xaxis.set_major_formatter("{x:g}")
        axis.axvline(1, color="0.6", linewidth=0.8, zorder=0)
        for power in powers[table["problems"] != ""]:
            axis.axvline(power, color="C3", linestyle=":")
    names = textwrap.shorten(", ".join(result.sites), 60, placeholder=" ...")
    warning = " (dotted: not reliable)" * table["problems"].ne("").any().item()
    figure.supxlabel(f"power of {_escape_text(names)}{warning}", fontsize="medium")
    return figure


def paths(
    positions: Any, times: ArrayLike | None = None, sites: Sequence[str] | None = None
) -> Any:
    """The result of `paths`: some of them, beside their marginal density over time.

    Pass the `times` of the paths, unless they are evenly spaced from 0 to 1.

    >>> figure = sb.plots.paths(sb.paths(jax.random.key(1), run))
    """
    if isinstance(positions, MCMC | SampleResult) or any(
        x.ndim < 2 for x in flatten_by_name(positions).values()
    ):
        raise TypeError(
            "`positions` must be the result of paths, whose arrays are (path, time, ...)."
        )
    selected = _select_coordinates(flatten_by_name(positions), sites)
    grid = np.linspace(0, 1, selected.values.shape[1]) if times is None else np.asarray(times)
    if grid.shape != selected.values.shape[1:2]:
        raise ValueError(
            f"The paths have {selected.values.shape[1]} times, but `times` has shape {grid.shape}."
        )
    figure, axes = _make_panels(2 * len(selected.labels), 2, 4.0, sharey="row", sharex=True)
    for index, (lines, marginals) in enumerate(axes.reshape(-1, 2)):
        x = selected.values[..., index]
        edges = np.linspace(np.quantile(x, 0.001), np.quantile(x, 0.999), 61)
        counts = np.array([np.histogram(column, edges)[0] for column in x.T]).T
        lines.plot(grid, x[:: 1 + len(x) // _MAX_LINES].T, color="C0", alpha=0.35, linewidth=0.7)
        lines.set(ylabel=_escape_text(selected.labels[index]), ylim=(edges[0], edges[-1]))
        marginals.pcolormesh(
            grid, (edges[1:] + edges[:-1]) / 2, counts / np.maximum(counts.max(0), 1), cmap="Blues"
        )
    for top, bottom, title in zip(
        axes[:2], axes[-2:], ("paths", "marginals, each scaled to its peak"), strict=True
    ):
        top.set_title(title)
        bottom.set(xlabel="time", xlim=(grid[0], grid[-1]))
    return figure
