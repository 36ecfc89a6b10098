"""The terms of a log density that need no external call. For a model, that is the log prior."""

from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal
from jax.interpreters import ad

from numpyro_sb.external.primitive import external_callback, list_external_functions

_ADDITIVE = {
    "add",
    "add_any",
    "sub",
    "neg",
    "reduce_sum",
    "concatenate",
    "convert_element_type",
} | {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "slice",
    "transpose",
}


def _is_additive(equation: JaxprEqn, is_dependent: list[bool]) -> bool:
    """Whether the equation is affine in its dependent inputs, so that it keeps terms apart."""
    match equation.primitive.name:
        case "mul":
            return not all(is_dependent)
        case "div":
            return not is_dependent[1]
        case "select_n":
            return not is_dependent[0]
        case name:
            return name in _ADDITIVE


def _evaluate_terms(jaxpr: Jaxpr, inputs: list[tuple[Any, bool]]) -> list[tuple[Any, bool]]:
    """Each value is its terms that depend on no external call, and whether it has others."""
    constants = [(value, False) for value in jaxpr.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], constants + inputs, strict=True))

    def read(atom: Any) -> tuple[Any, bool]:
        return (atom.val, False) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        is_dependent, alone = [flag for _, flag in operands], jaxpr.replace(eqns=[equation])
        has_call = equation.primitive is external_callback or any(list_external_functions(alone))
        if equation.primitive.name == "jit" and (has_call or any(is_dependent)):
            results = _evaluate_terms(equation.params["jaxpr"], operands)
        elif has_call or (any(is_dependent) and not _is_additive(equation, is_dependent)):
            results = [(ad.zeros_like_aval(variable.aval), True) for variable in equation.outvars]
        else:
            parameters = equation.primitive.get_bind_params(equation.params)
            outputs = equation.primitive.bind(*(value for value, _ in operands), **parameters)
            results = [(output, any(is_dependent)) for output in jax.tree.leaves(outputs)]
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def compute_internal_terms(jaxpr: Jaxpr, *inputs: Any) -> Any:
    """The log density `jaxpr`, less each of its terms that depends on an external call."""
    return _evaluate_terms(jaxpr, [(value, False) for value in inputs])[0][0]
