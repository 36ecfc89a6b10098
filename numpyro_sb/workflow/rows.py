"""A model's likelihood as one vector of rows, any of which can be masked."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.infer import sites
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.model import BoundModel
from numpyro_sb.infer.pointwise import RowBlock, compute_entrywise_prior, compute_terms
from numpyro_sb.infer.posterior import Posterior, choose_batch_size
from numpyro_sb.workflow.datasets import DatasetBuilder
from numpyro_sb.workflow.row_effects import LatentSite, RowEffects, find_row_effects
from numpyro_sb.workflow.statistics import Coordinates
from numpyro_sb.workflow.validation import raise_if_too_large, read_site_names


class LikelihoodRows:
    """The rows of the selected sites, in the model's order, without those that it masks."""

    blocks: dict[str, RowBlock]  # of every likelihood term
    dependent_sites: tuple[str, ...]

    def __init__(self, posterior: Posterior, site_names: str | Sequence[str] | None) -> None:
        self._posterior, dim = posterior, posterior.structure.layout.dim
        self._prior_factors = posterior.prior_factors
        traced = posterior.trace(self._trace_terms, np.zeros(dim))
        with jax.enable_x64(posterior.target.use_x64):
            layout = Layout.from_position(jax.eval_shape(lambda x: traced(x), np.zeros(dim)))
        self.compute_terms = posterior.vectorize(lambda x: layout.flatten(traced(x)), np.zeros(dim))
        self._term_count = layout.dim
        # The index of each term in what `compute_terms` returns.
        self._likelihood_terms, self._prior_terms, _ = layout.unflatten(np.arange(layout.dim))
        self.names = self._select_terms(site_names)
        masks = posterior.first_draw.masks
        self._masks = {
            name: masks[name]
            if name in masks and masks[name].shape == self._likelihood_terms[name].shape
            else np.ones(self._likelihood_terms[name].shape, bool)
            for name in self.names
        }
        self.terms = self._concatenate(self._likelihood_terms)
        size = self.terms.size * posterior.num_chains * posterior.num_draws
        raise_if_too_large("The pointwise log likelihood", size, "Thin the run.")
        if self.terms.size < 2:
            raise ValueError(
                f"cross_validate needs at least 2 rows, but the sites {self.names} have "
                f"{self.terms.size}. Write the likelihood with one entry per row, without a sum or "
                "`to_event` over the rows."
            )

    def _trace_terms(self, model: BoundModel, flat: Array) -> tuple[Any, ...]:
        """Every term of the density. It also records what the trace shows of the sites."""
        structure = self._posterior.structure
        position = structure.layout.unflatten(flat)
        trace = model.trace_unconstrained(position)
        values = {name: trace[name]["value"] for name in position}
        terms = compute_terms(model, structure, values, self._prior_factors)
        if scaled := [
            n for n, site in trace.items() if site["type"] == "sample" and sites.is_scaled(site)
        ]:
            raise ValueError(
                f"cross_validate needs a posterior, but the sites {scaled} are scaled."
            )
        axis_names: dict[str, Any] = dict(structure.axis_names)
        blocks = {
            name: RowBlock(name, (name,), jnp.shape(term), axis_names.get(name, ()))
            for name, term in terms.likelihood.items()
        } | {block.name: block for block in terms.blocks}
        order = {name: index for index, name in enumerate(trace)}
        self.blocks = dict(sorted(blocks.items(), key=lambda item: order[item[1].sites[0]]))
        self.dependent_sites = terms.dependent_sites
        if structure.enumeration_dim is not None:
            return terms.likelihood, {}, {}
        factors = {name: terms.prior[name] for name in self._prior_factors}
        return terms.likelihood, compute_entrywise_prior(trace, position), factors

    def _select_terms(self, site_names: str | Sequence[str] | None) -> list[str]:
        terms = {site: block.name for block in self.blocks.values() for site in block.sites}
        selected = read_site_names(site_names, [*terms, *self.dependent_sites], "observed")
        if site_names is None:
            selected = self._drop_scalar_factors(selected)
        if dependent := [name for name in selected if name in self.dependent_sites]:
            raise ValueError(
                f"The rows of the sites {dependent} share enumerated latents, so they have no "
                "pointwise log likelihood."
            )
        return list(dict.fromkeys(terms[name] for name in terms if name in selected))

    def _drop_scalar_factors(self, names: list[str]) -> list[str]:
        """Beside other rows, a scalar factor is a penalty or a sum over rows, and not a row."""
        factors = [name for name in names if name in self._posterior.structure.factor_sites]
        scalars = [name for name in factors if np.size(self._likelihood_terms.get(name, ())) == 1]
        if len(scalars) == len(names):
            return names
        selected = [name for name in names if name not in scalars]
        if factors and len(names) > 1:
            warnings.warn(
                f"The factors {factors} may be prior or likelihood. With sites=None, the rows of "
                f"{selected} are scored. Pass `sites` to confirm or change that.",
                stacklevel=5,
            )
        return selected

    def _concatenate(self, arrays: Mapping[str, Any]) -> np.ndarray:
        return np.concatenate([arrays[name][mask] for name, mask in self._masks.items()])

    def evaluate(self, points: np.ndarray) -> np.ndarray:
        """The log likelihood at flat unconstrained points, as (point, row)."""
        size = choose_batch_size(self._term_count)
        values = np.empty((len(points), len(self.terms)))
        for start in range(0, len(points), size):
            batch = slice(start, start + size)
            values[batch] = self.compute_terms(points[batch])[:, self.terms]
        return values

    def find_effects(self, points: np.ndarray) -> RowEffects | None:
        structure, target = self._posterior.structure, self._posterior.target
        excluded = *structure.unnormalized_sites, *structure.angles, *structure.imputed_sites
        coordinates = structure.layout.unflatten(np.arange(structure.layout.dim))
        latent_sites = [
            LatentSite(coordinates[name], terms)
            for name, terms in self._prior_terms.items()
            if name not in excluded and coordinates[name].shape[: terms.ndim] == terms.shape
        ]
        resolution = float(np.finfo(np.float64 if target.use_x64 else np.float32).eps)
        return find_row_effects(self.compute_terms, points, latent_sites, self.terms, resolution)

    @property
    def weight_count(self) -> int:
        return sum(terms.size for terms in self._likelihood_terms.values())

    def make_weights(self, held_out_rows: np.ndarray) -> np.ndarray:
        weights = np.ones(self.weight_count)
        weights[self.terms[held_out_rows]] = 0
        return weights

    def mask_site(self, site: sites.Site, weights: Array) -> None:
        """Mask the rows whose weight is 0. A masked row is left out even if its term is NaN."""
        for name in self.names:
            block, terms = self.blocks[name], self._likelihood_terms[name]
            if site["name"] in block.sites and terms.size:
                own = weights[terms.flat[0] : terms.flat[-1] + 1]
                site["fn"] = site["fn"].mask(own.reshape(block.batch_shape) > 0)

    def read_labels(self, groups: Any) -> np.ndarray:
        """A label for each row, from an array like the sites or from a dict of them by site."""
        if not isinstance(groups, Mapping):
            groups = dict.fromkeys(self.names, groups)
        labels = {}
        for name, mask in self._masks.items():
            given = next((groups[n] for n in (name, *self.blocks[name].sites) if n in groups), None)
            if given is None:
                raise ValueError(f"`groups` has no labels for the site '{name}'.")
            try:
                labels[name] = np.broadcast_to(np.asarray(given, object), mask.shape)
            except ValueError:
                raise ValueError(
                    f"`groups` has shape {np.shape(given)}, but the site '{name}' has rows of "
                    f"shape {mask.shape}. For several sites, pass a dict of labels by site."
                ) from None
        return self._concatenate(labels)

    def to_data_array(self, values: np.ndarray) -> Any:
        """A value for each row: along the site's own axes, or else along one labelled axis."""
        name, (mask, *other_masks) = self.names[0], self._masks.values()
        if mask.all() and not other_masks:
            arrays, axes, coords = (
                {name: values.reshape(mask.shape)},
                self.blocks[name].axis_names,
                {},
            )
        else:
            labels = {
                name: Coordinates.from_sites({name: own[None, None]}).labels.reshape(own.shape)
                for name, own in self._masks.items()
            }
            name = "+".join(self.names)
            arrays, axes, coords = {name: values}, ("row",), {"row": self._concatenate(labels)}
        builder = DatasetBuilder([name], coords)
        (array,) = builder.build_dataset(arrays, {name: axes}, has_sample_axes=False).values()
        return array

    def get_observed(self) -> Any:
        """The data as `to_data_array` lays it out, if each row is one number."""
        observed = self._posterior.first_draw.observed
        if all(
            name in observed and observed[name].shape == x.shape for name, x in self._masks.items()
        ):
            values = self._concatenate(observed)
            return self.to_data_array(values.astype(jax.dtypes.canonicalize_dtype(values.dtype)))
        return None
