"""Saved states that every later release must open.

As a script, this adds the cases that data/states.msgpack lacks. It never rewrites one.
"""

from pathlib import Path

import jax.numpy as jnp
from flax import serialization
from support import OPTIMIZERS, make, normal, scan

import adamfn

FILE = Path(__file__).parent / "data" / "states.msgpack"
DTYPES = {"bfloat16": jnp.bfloat16, "float16": jnp.float16, "float32": jnp.float32}
START = {name: normal(0, 4, 3, dtype=dtype) / 8 for name, dtype in DTYPES.items()}
GRADS = {name: normal(1, 3, 4, 3) for name in DTYPES}
CASES = {
    **{name: make(name) for name in OPTIMIZERS},
    **{f"adam {x}": make("adam", moments=x) for x in ("16bit", "8bit")},
    **{f"rmsprop {x}": make("rmsprop", momentum=0.9, moments=x) for x in ("16bit", "8bit")},
    "centered": make("rmsprop", centered=True),
    "factored": make("adafactor", 0.1, min_dim_size_to_factor=2, momentum=0.5),
    "options": make("adam", rounding="stochastic", skip_nonfinite=True, accumulate=2),
    "NAdam": adamfn.pytorch.NAdam(0.01),
}
NOISY = [case for case in CASES if case.endswith("bit")] + ["options"]

if __name__ == "__main__":
    saved = serialization.msgpack_restore(FILE.read_bytes()) if FILE.exists() else {}
    for case in CASES.keys() - saved.keys():
        params, state, _ = scan(CASES[case], START, GRADS)
        following = scan(CASES[case], params, GRADS, state)[0]
        saved[case] = serialization.to_state_dict({"run": (params, state), "next": following})
    FILE.write_bytes(serialization.msgpack_serialize(saved))
