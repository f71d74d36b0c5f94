"""The nearest orthogonal matrix, by Newton-Schulz iteration with odd quintics."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from adamfn.rules.arithmetic import abs_sq

Quintic = tuple[float, float, float]

# Singular values down to this share of the largest are raised to about 1.
_SMALLEST = 0.003
# Rounding errors in the Gram matrix grow at each step, so it is formed anew after this many.
_RESTART = 4


@functools.cache
def quintics(steps: int) -> tuple[Quintic, ...]:
    """Each step's polynomial is the one closest to 1 where the singular values then lie.

    Amsel et al. (arXiv 2505.16932) show that this greedy choice is the best. It is found by
    Remez exchange: the error alternates in sign at both ends and at the two turning points.
    """
    low, high = _SMALLEST, 1.0
    found: list[Quintic] = []
    while len(found) < steps and high - low > 1e-2:
        high *= 1.01
        points = np.linspace(low, high, 4)
        for _ in range(20):
            system = np.stack([points, points**3, points**5, [1, -1, 1, -1]], axis=1)
            a, b, c, error = np.linalg.solve(system, np.ones(4)).tolist()
            points[1:3] = np.sqrt(np.sort(np.roots([5 * c, 3 * b, a]).real))
        found.append((a, b, c))
        low, high = 1 - error, 1 + error
    return (*found, *[(15 / 8, -10 / 8, 3 / 8)] * (steps - len(found)))


def adjoint(x: Array) -> Array:
    return jnp.conj(x.mT)


def product(a: Array, b: Array) -> Array:
    # An accelerator's default is fewer bits than the iteration on the Gram matrix can bear.
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def orthogonalized(x: Array, steps: int) -> Array:
    """Each matrix in the stack `x` with its singular values moved close to 1."""
    tall = x.shape[-2] > x.shape[-1]
    side, length = sorted(x.shape[-2:])
    identity = jnp.eye(side, dtype=x.dtype)
    # The result does not depend on this factor, which keeps fourth powers in range.
    peak = lax.stop_gradient(jnp.max(jnp.abs(x), axis=(-2, -1), keepdims=True))
    x = x * (1 / jnp.where(peak < jnp.finfo(peak.dtype).tiny, 1, peak))
    # For a long matrix, it is cheaper to gather the steps in a small factor and apply that once.
    group = _RESTART if 2 * length >= 3 * side else 1
    for first in range(0, steps, group):
        gram = product(adjoint(x), x) if tall else product(x, adjoint(x))
        factor = identity
        polynomials = quintics(steps)[first : first + group]
        for i, (a, b, c) in enumerate(polynomials):
            square = product(gram, gram)
            if first + i == 0:
                # The 8-norm of the singular values bounds the largest far better than the 2-norm.
                eighth = jnp.sum(abs_sq(square), axis=(-2, -1), keepdims=True)
                shrink = jnp.where(eighth < 1, 1, eighth) ** -0.25
                gram, square, scale = gram * shrink, square * shrink**2, jnp.sqrt(shrink)
            z = a * identity + b * gram + c * square
            factor = product(z, factor) if i else z if first else z * scale
            if i + 1 < len(polynomials):
                gram = product(z, product(gram, z))
        x = product(x, adjoint(factor)) if tall else product(factor, x)
    return x
