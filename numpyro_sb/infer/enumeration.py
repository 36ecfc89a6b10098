"""A model's terms as tensors over its enumerated sites, to sum those out or to draw them.

NumPyro's `infer_discrete` fails on a Markov chain written with `scan`, so sites are drawn here, by
variable elimination and backward sampling.
"""

import functools
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro import handlers

from numpyro_sb.infer import sites
from numpyro_sb.infer.model import BoundModel, Position, Structure

# `scan` gives its first step's sites this prefix, which in later steps means the previous value.
_PREVIOUS = "_PREV_"

type Factor = Any  # a funsor tensor
type DrawStep = Callable[[dict[str, Factor], Array], dict[str, Factor]]


def _substitute(factor: Factor, drawn: dict[str, Factor]) -> Factor:
    return factor(**{name: value for name, value in drawn.items() if name in factor.inputs})


class FactorGraph:
    """The terms at the continuous sites' `values`. A `scan`'s time axis counts as a plate."""

    def __init__(self, model: BoundModel, structure: Structure, values: Position) -> None:
        import funsor
        from numpyro.contrib import funsor as enumeration

        with handlers.seed(rng_seed=0), enumeration.plate_to_enum_plate():
            substituted = handlers.substitute(model.wrap_model(structure), values)
            trace = enumeration.trace(substituted).get_trace(*model.args, **model.kwargs)
        self.trace = {name: site for name, site in trace.items() if site["type"] == "sample"}
        self.variables = [name for name, site in self.trace.items() if sites.is_discrete(site)]
        self.factors: dict[str, Factor] = {}
        self.plates: dict[str, dict[str, int]] = {}  # by site, each plate's dim, in order
        self.sizes: dict[str, int] = {}
        self.time_axes: set[str] = set()
        for name, site in self.trace.items():
            names, term = site["infer"]["dim_to_name"], site["fn"].log_prob(site["value"])
            factor = self.factors[name] = funsor.to_funsor(term, funsor.Real, names)
            frames = [frame for frame in site["cond_indep_stack"] if frame.dim is not None]
            times = {axis: dim for dim, axis in names.items() if axis.startswith("_time")}
            plates = {frame.name: frame.dim for frame in frames} | times
            self.plates[name] = dict(sorted(plates.items(), key=operator.itemgetter(1)))
            self.sizes = dict.fromkeys(times, 1) | self.sizes | {x.name: x.size for x in frames}
            self.sizes |= {axis: domain.size for axis, domain in factor.inputs.items()}
            self.time_axes |= set(times)

    def list_groups(self) -> list[list[str]]:
        """The sites that are connected through the enumerated ones that they read."""
        groups: list[set[str]] = []
        for name, factor in self.factors.items():
            if own := set(self.variables).intersection(factor.inputs):
                own.add(name)
                merged = own.union(*(group for group in groups if group & own))
                groups = [*(group for group in groups if not group & own), merged]
        return [[name for name in self.trace if name in group] for group in groups]

    def _to_array(self, factor: Factor, axes: Sequence[str]) -> Array:
        import funsor

        array = funsor.to_data(factor, {axis: index - len(axes) for index, axis in enumerate(axes)})
        return jnp.broadcast_to(array, [self.sizes.get(axis, 1) for axis in axes])

    def _to_factor(self, array: Array, axes: Sequence[str], dtype: Any = "real") -> Factor:
        import funsor

        inputs = OrderedDict((axis, funsor.Bint[self.sizes.get(axis, 1)]) for axis in axes)
        return funsor.Tensor(array.reshape([x.size for x in inputs.values()]), inputs, dtype)

    def sum_out(self, names: Sequence[str], kept_plates: Sequence[str]) -> Array:
        """The log of the product of the sites' terms, summed over their enumerated sites."""
        import funsor

        factors = [self.factors[name] for name in names]
        inputs = frozenset().union(*(factor.inputs for factor in factors))
        eliminated, plates = inputs.difference(kept_plates), inputs.difference(self.variables)
        result = funsor.sum_product.sum_product(
            funsor.ops.logaddexp, funsor.ops.add, factors, eliminated, plates
        )
        return self._to_array(result, kept_plates)

    def _eliminate_variable(self, name: str, joint: Factor) -> tuple[Factor, DrawStep]:
        import funsor

        def draw(drawn: dict[str, Factor], key: Array) -> dict[str, Factor]:
            logits = self._to_array(_substitute(joint, drawn), [*self.plates[name], name])
            values = jax.random.categorical(key, logits)
            return {name: self._to_factor(values, [*self.plates[name]], logits.shape[-1])}

        return joint.reduce(funsor.ops.logaddexp, name) if name in joint.inputs else joint, draw

    def _eliminate_chain(self, names: list[str], joint: Factor) -> tuple[Factor, DrawStep]:
        """Filter backwards over the joint state of `names`, which are then drawn forwards."""
        time, *plates = self.plates[names[0]]
        previous, shape = [_PREVIOUS + name for name in names], [self.sizes[name] for name in names]
        others = [axis for axis in joint.inputs if axis not in {time, *previous, *names}]
        axes, size = [time, *others, *previous, *names], math.prod(shape)
        transitions = self._to_array(joint, axes)
        transitions = transitions.reshape(*transitions.shape[: 1 + len(others)], size, size)

        def filter_step(message: Array, transition: Array) -> tuple[Array, Array]:
            logits = transition + message[..., None, :]
            return jax.nn.logsumexp(logits, -1), logits

        last = jnp.zeros_like(transitions[0, ..., 0])
        message, logits = lax.scan(filter_step, last, transitions, reverse=True)

        def draw(drawn: dict[str, Factor], key: Array) -> dict[str, Factor]:
            outer = {name: value for name, value in drawn.items() if name in others}
            own = self._to_array(
                _substitute(self._to_factor(logits, axes), outer),
                [time, *plates, *previous, *names],
            )
            # Each step's next state is drawn for every previous state, and then looked up.
            table = jax.random.categorical(
                key, own.reshape(*own.shape[: 1 + len(plates)], size, -1)
            )
            first = [self._to_array(drawn[name], plates) for name in previous]

            def select_next_state(state: Array, row: Array) -> tuple[Array, Array]:
                state = jnp.take_along_axis(row, state[..., None], -1)[..., 0]
                return state, state

            start = jnp.ravel_multi_index(first, shape, "clip").astype(table.dtype)
            states = jnp.unravel_index(lax.scan(select_next_state, start, table)[1], shape)
            return {
                name: self._to_factor(values, [time, *plates], self.sizes[name])
                for name, values in zip(names, states, strict=True)
            }

        return self._to_factor(message, [*others, *previous]), draw

    def _order_eliminations(self) -> list[tuple[list[str], bool]]:
        """The deepest in plates and latest in the model first, and whether each is a chain."""
        timed = [x for x in self.factors.values() if self.time_axes.intersection(x.inputs)]
        carried = {name for factor in timed for name in factor.inputs if name.startswith(_PREVIOUS)}
        chains: dict[str, list[str]] = {}
        for name in self.variables:
            if _PREVIOUS + name in carried:
                chains.setdefault(next(iter(self.plates[name]), ""), []).append(name)
        for time, names in chains.items():
            if time not in self.time_axes or len({tuple(self.plates[name]) for name in names}) > 1:
                raise ValueError(
                    f"The enumerated sites {names} cannot be drawn: those that a `scan` carries "
                    "must have history=1 and lie in the same plates."
                )
        steps = [
            ([name], False) for name in self.variables[::-1] if _PREVIOUS + name not in carried
        ]
        steps += [(names, True) for names in chains.values()]
        return sorted(steps, key=lambda step: -len(self.plates[step[0][0]]))

    def draw_variables(self, key: Array) -> Position:
        """An exact draw given the data. Each site's entries are in order, but not in its shape."""
        import funsor

        def sum_inner_plates(factor: Factor, names: list[str]) -> Factor:
            inner = set(factor.inputs).difference(self.variables, self.plates[names[0]])
            return factor.reduce(funsor.ops.add, frozenset(inner))

        factors, steps = [], []
        for name, factor in self.factors.items():
            if sites.is_scaled(site := self.trace[name]):
                scale = funsor.to_funsor(
                    jnp.asarray(site["scale"]), funsor.Real, site["infer"]["dim_to_name"]
                )
                factor = factor * scale
            factors.append(factor)
        for names, is_chain in self._order_eliminations():
            own: list[Factor] = []
            rest: list[Factor] = []
            for factor in factors:
                is_timed = is_chain and bool(self.time_axes.intersection(factor.inputs))
                read = {*names, *(_PREVIOUS + name for name in names if is_timed)}
                (own if read.intersection(factor.inputs) else rest).append(factor)
            joint = functools.reduce(
                operator.add, (sum_inner_plates(x, names) for x in own), funsor.Number(0.0)
            )
            message, draw = (
                self._eliminate_chain(names, joint)
                if is_chain
                else self._eliminate_variable(names[0], joint)
            )
            factors = [*rest, message]
            steps.append(draw)
        drawn: dict[str, Factor] = {}
        for index, draw in enumerate(steps[::-1]):
            drawn |= draw(drawn, jax.random.fold_in(key, index))
        arrays = {name: self._to_array(x, [*self.plates[name]]) for name, x in drawn.items()}
        for name in sorted(arrays, key=len, reverse=True):
            if name.startswith(_PREVIOUS):
                first, later = arrays.pop(name), name.removeprefix(_PREVIOUS)
                arrays[later] = jnp.append(first, arrays.get(later, first.ravel()[:0]))
        return arrays
