"""`update` and `step` on users' trees: take them apart into leaves, and put them together again."""

from typing import Any

import jax
import jax.numpy as jnp

from adamfn.transform.plan import Plan
from adamfn.transform.state import State
from adamfn.trees.leaves import aval, flatten
from adamfn.trees.paths import align, leaf_names
from adamfn.trees.placement import on_device
from adamfn.trees.rows import Rows
from adamfn.update import validate
from adamfn.update.leaf import Leaf
from adamfn.update.step import Inputs, Setup, take_step


def run(plan: Plan, grads: Any, state: State, params: Any, apply: bool) -> tuple[Any, State]:
    """The updates, or with `apply` the new parameters, and the new state."""
    if getattr(state, "_fields", None) != plan.fields:
        raise ValueError(
            f"Expected a state with the fields {plan.fields}, got "
            f"{getattr(state, '_fields', type(state).__name__)}. The order of arguments is "
            "(grads, state, params), and the state must come from this optimizer's init. "
            "adamfn.from_optax converts a state of other options or of an earlier release."
        )
    # A bare direction's residuals are only there for `step` to use at the end of a chain.
    fields = [name for name in plan.trees if name != "residual" or plan.pipeline.rounding]
    gradients, structure = flatten(grads, is_leaf=lambda x: x is None or isinstance(x, Rows))
    n = len(gradients)
    if params is None and (plan.accumulate is not None or any(g is not None for g in gradients)):
        residuals = jax.tree.leaves(state.residual) if "residual" in fields else []
        validate.check_without_params(plan.pipeline, bool(residuals))
    weights = [None] * n if params is None else align(structure, params, "the parameters'")
    forms = {name: plan.structure(name, structure) for name in fields}
    columns = {
        name: align(form, getattr(state, name), "the state's") for name, form in forms.items()
    }
    # Schedules run outside the step's jit, so that they behave as in optax, jitted or not.
    pipelines, numbers = plan.assign(params, on_device(state.count))
    choices = [0] * n
    if len(pipelines) > 1:
        choices = structure.flatten_up_to(flatten(params)[1].unflatten(numbers))

    outputs: list[Any] = [None] * n
    trained, dtypes = {}, []
    for i, (grad, param) in enumerate(zip(gradients, weights, strict=True)):
        leaf = Leaf(grad, param, {k: xs[i] for k, xs in columns.items() if xs[i] is not None})
        try:
            if kind := validate.trained_as(leaf, pipelines[0], params is not None):
                validate.check_gradient(leaf, pipelines[choices[i]])
                validate.check_rates(pipelines[choices[i]], kind)
                layout = plan.layout(pipelines[choices[i]], kind)
                validate.check_state(leaf, kind, {k: x for k, x in layout.items() if k in fields})
        except ValueError as error:
            raise ValueError(f"At {leaf_names(structure)[i]}: {error}.") from None
        if kind:
            trained[i] = leaf
            dtypes.append(kind.dtype)
        else:
            outputs[i] = param if apply else _no_update(leaf)

    counters, shared = ({k: getattr(state, k) for k in x} for x in (plan.counters, plan.shared))
    results, new = take_step(
        Setup(tuple(dtypes), tuple(choices[i] for i in trained), apply, plan.shard_state),
        Inputs(pipelines, plan.clip_norm, plan.accumulate, counters, shared, [*trained.values()]),
    )
    for i, output, arrays in zip(trained, results, new.leaves, strict=True):
        outputs[i] = output
        for name, array in arrays.items():
            columns[name][i] = array
    trees = {name: forms[name].unflatten(column) for name, column in columns.items()}
    return structure.unflatten(outputs), state._replace(**new.counters, **new.shared, **trees)


def _no_update(leaf: Leaf) -> Any:
    """Zeros that leave a frozen weight as it is; None where nothing can be added."""

    def zeros(x: Any) -> jax.Array | None:
        kind = aval(x)
        if kind is None or jnp.issubdtype(kind.dtype, jax.dtypes.extended):
            return None
        return jnp.zeros(kind.shape, bool) if kind.dtype == jax.dtypes.float0 else jnp.zeros_like(x)

    return jax.tree.map(zeros, leaf.grad if leaf.param is None else leaf.param)
