"""A NumPyro model, with its arguments, as a density on unconstrained coordinates."""

import copy
import dataclasses
import importlib.util
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.distributions.transforms import Transform, biject_to
from numpyro.infer import init_to_uniform, util
from numpyro.primitives import Messenger

from numpyro_sb.infer import sites
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.starts import scale_to_prior
from numpyro_sb.numerics.float64 import widen_array

type Position = dict[str, Any]
_WINDOW_EDGE = 0.05


class Structure(NamedTuple):
    """What one abstract trace tells of a target. It holds no values."""

    layout: Layout
    enumeration_dim: int | None = None
    angles: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    imputed_sites: tuple[str, ...] = ()
    omitted_sites: tuple[str, ...] = ()  # deterministic sites that read an enumerated one
    axis_names: tuple[tuple[str, tuple[str | None, ...]], ...] = ()  # in the model's order
    factor_sites: tuple[str, ...] = ()  # in the model's order
    unnormalized_sites: tuple[str, ...] = ()  # latents whose prior need not integrate to 1
    has_flat_prior: bool = False

    @property
    def angle_factors(self) -> tuple[str, ...]:
        """The factors by which `CircularReparam` gives the angles their prior."""
        return tuple(name.removesuffix("unwrapped") + "factor" for name in self.angles)


def find_dependent_outputs(function: Callable[[Any], Any], inputs: Any) -> Any:
    """A tree like the function's result, true at each leaf whose computation reads `inputs`."""
    jaxpr, outputs = jax.make_jaxpr(function, return_shape=True)(inputs)
    tree, input_count = jax.tree.structure(outputs), len(jax.tree.leaves(inputs))
    indices = range(len(jax.tree.leaves(outputs)))
    used_inputs = (dce_jaxpr(jaxpr, [index == each for each in indices])[1] for index in indices)
    return jax.tree.unflatten(tree, [any(used[len(used) - input_count :]) for used in used_inputs])


def _get_shape(site: sites.Site) -> tuple[int, ...]:
    return site["kwargs"].get("sample_shape", ()) + tuple(site["fn"].shape())


def _get_unconstrained_shape(site: sites.Site) -> tuple[int, ...]:
    with util.helpful_support_errors(site):
        return biject_to(site["fn"].support).inverse_shape(_get_shape(site))


def _make_feasible_value(site: sites.Site) -> Any:
    if sites.is_continuous(site):
        zeros = jnp.zeros(_get_unconstrained_shape(site))
        return biject_to(site["fn"].support)(zeros)
    return (
        site["fn"].support.feasible_like(jnp.zeros(_get_shape(site), int))
        if sites.is_latent(site)
        else None
    )


def _warn_and_make_value(site: sites.Site) -> Any:
    """A feasible value, with the warnings that NUTS gives about the site."""
    if sites.is_continuous(site) and site["value"] is not None:
        init_to_uniform(site)
    if sites.is_discrete(site) and "enumerate" not in site["infer"]:
        warnings.warn(
            f"The discrete site '{site['name']}' is summed out. NumPyro will require enumerated "
            "sites to be marked with infer={'enumerate': 'parallel'}.",
            FutureWarning,
            stacklevel=1,
        )
    return _make_feasible_value(site)


def _get_site_value(values: Position, site: sites.Site, ndim: int) -> Array:
    """A site's entry, or under `scan`, that of the current step."""
    own = values[site["name"]]
    return jnp.asarray(own)[site["infer"]["_scan_current_index"]] if jnp.ndim(own) > ndim else own


def _constrain_site(position: Position, site: sites.Site) -> Any:
    if not sites.is_continuous(site):
        return _make_feasible_value(site)
    return biject_to(site["fn"].support)(
        _get_site_value(position, site, len(_get_unconstrained_shape(site)))
    )


def unconstrain_trace(trace: sites.Trace) -> Position:
    return {
        name: biject_to(site["fn"].support).inv(site["value"])
        for name, site in trace.items()
        if sites.is_continuous(site)
    }


def _compute_log_window(angle: Array) -> Array:
    """A window whose shifts by 2π sum to 1, which leaves the wrapped angle's distribution."""
    edges = jax.nn.log_sigmoid((np.pi + jnp.stack([angle, -angle])) / _WINDOW_EDGE)
    return jnp.sum(edges.sum(0) + np.log1p(-np.exp(-2 * np.pi / _WINDOW_EDGE)))


def _widen_attributes(value: Any) -> Any:
    if not isinstance(value, dist.Distribution | Transform) or not hasattr(value, "__dict__"):
        return widen_array(value)
    changed = {
        name: new
        for name, old in vars(value).items()
        if not name.startswith("_inv") and (new := _widen_attributes(old)) is not old
    }
    if changed:
        vars(value := copy.copy(value)).update(changed)
    return value


class _WidenSites(Messenger):
    """Under x64, JAX still takes the log gamma of 32-bit counts and parameters in float32."""

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample":
            msg["fn"] = _widen_attributes(msg["fn"])
            msg["value"] = widen_array(msg["value"]) if msg["is_observed"] else msg["value"]


@dataclasses.dataclass(frozen=True)
class BoundModel:
    model: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def trace(self, get_value: Callable[[sites.Site], Any], key: Any = 0) -> sites.Trace:
        model = handlers.substitute(
            handlers.seed(_WidenSites(self.model), key), substitute_fn=get_value
        )
        return handlers.trace(model).get_trace(*self.args, **self.kwargs)

    def trace_feasible(self) -> sites.Trace:
        return self.trace(_make_feasible_value)

    def trace_constrained(self, values: Position) -> sites.Trace:
        """The trace at the given sites' values, and feasible values of the other latents."""

        def get_value(site: sites.Site) -> Any:
            if site["type"] == "deterministic":
                return values.get(site["name"])
            is_given = sites.is_latent(site) and site["name"] in values
            return (
                _get_site_value(values, site, len(_get_shape(site)))
                if is_given
                else _make_feasible_value(site)
            )

        return self.trace(get_value)

    def trace_unconstrained(self, position: Position) -> sites.Trace:
        """The trace at an unconstrained position, without Jacobians."""
        return self.trace(partial(_constrain_site, position))

    def _list_dependent_sites(self, discrete: Position) -> tuple[str, ...]:
        """The deterministic sites that depend on the given ones."""

        def compute_sites(values: Position) -> Position:
            trace = self.trace_constrained(values)
            return {
                name: site["value"]
                for name, site in trace.items()
                if site["type"] == "deterministic"
            }

        is_dependent = find_dependent_outputs(compute_sites, discrete)
        return tuple(name for name, each in is_dependent.items() if any(jax.tree.leaves(each)))

    def read_structure(self) -> Structure:
        found = []

        def read() -> None:
            trace = self.trace(_warn_and_make_value)
            sites.raise_for_invalid_sites(trace)
            named = {
                name: site
                for name, site in trace.items()
                if site["type"] in ("sample", "deterministic")
            }
            discrete = {
                name: site["value"] for name, site in named.items() if sites.is_discrete(site)
            }
            if discrete and importlib.util.find_spec("funsor") is None:
                raise ImportError(
                    f"Summing out the discrete site '{next(iter(discrete))}' needs funsor: install "
                    "numpyro_sb with its `enumerate` extra."
                )
            dims = [frame.dim or 0 for site in named.values() for frame in site["cond_indep_stack"]]
            angles, caveats = sites.list_unwrapped_angles(trace), sites.find_evidence_caveats(trace)
            found.append(
                Structure(
                    Layout.from_position(unconstrain_trace(trace)),
                    min([0, *dims]) - 1 if discrete else None,
                    angles,
                    tuple(caveats.values()),
                    sites.list_imputed_sites(trace),
                    self._list_dependent_sites(discrete) if discrete else (),
                    tuple(
                        (name, sites.get_axis_names(site))
                        for name, site in named.items()
                        if isinstance(site["value"], Array | np.ndarray)
                    ),
                    tuple(name for name, site in named.items() if sites.is_factor(site)),
                    tuple(
                        name
                        for name in caveats
                        if sites.is_latent(trace[name]) and name not in angles
                    ),
                    any(map(sites.is_flat, named.values())),
                )
            )

        jax.eval_shape(read)
        return found[0]

    def _compute_log_filler(self, structure: Structure, position: Position) -> Array | float:
        """A standard normal on the entries that `obs_mask` leaves flat and unread."""
        trace = self.trace_unconstrained(position) if structure.imputed_sites else {}
        total: Array | float = 0.0
        for name in structure.imputed_sites:
            site, log_density = trace[name], dist.Normal().log_prob(position[name])
            batch_ndim = jnp.ndim(site["value"]) - len(site["fn"].event_shape)
            by_entry = log_density.sum(tuple(range(batch_ndim, log_density.ndim)))
            total += jnp.sum(jnp.where(sites.get_mask(site["fn"]), 0, by_entry))
        return total

    def wrap_model(self, structure: Structure) -> Callable[..., Any]:
        """The model in JAX's current precision, with its discrete sites enumerated."""
        if structure.enumeration_dim is None:
            return _WidenSites(self.model)
        from numpyro.contrib import funsor

        return funsor.enum(
            funsor.config_enumerate(_WidenSites(self.model)), structure.enumeration_dim
        )

    def compute_log_density(self, structure: Structure, position: Position) -> Array:
        model, is_enumerated = self.wrap_model(structure), structure.enumeration_dim is not None
        # The seed serves only parameters that initialise themselves, such as a module's.
        with handlers.seed(rng_seed=0):
            energy = util.potential_energy(model, self.args, self.kwargs, position, is_enumerated)
        windows = sum(_compute_log_window(position[name]) for name in structure.angles)
        return windows + self._compute_log_filler(structure, position) - energy

    def constrain(self, structure: Structure, position: Position) -> Position:
        """Latent and deterministic sites, by a replay, since a latent may set another's bound."""
        return {
            name: site["value"]
            for name, site in self.trace_unconstrained(position).items()
            if name in position
            or (site["type"] == "deterministic" and name not in structure.omitted_sites)
        }

    def compute_start(self, layout: Layout, noise: Array, log_breadth: Array) -> Array:
        """A flat point on the scale of the prior, each site given those before it."""
        noises = layout.unflatten(noise)

        def get_value(site: sites.Site) -> Any:
            if not sites.is_continuous(site):
                return _make_feasible_value(site)
            own = _get_site_value(noises, site, len(_get_unconstrained_shape(site)))
            return biject_to(site["fn"].support)(scale_to_prior(site["fn"], own, log_breadth))

        return layout.flatten(unconstrain_trace(self.trace(get_value)))

    def draw_initial(self, key: Array, strategy: Callable[..., Any]) -> Position:
        """The position that a NumPyro init strategy chooses."""
        return unconstrain_trace(self.trace(strategy, key))
