"""Estimate Muon's step on H100s beside optax's, from the compiled programs. No GPU is needed."""

import card
import h100
import jax.numpy as jnp
import optax
from interfaces import update_and_apply
from trees import llama, size

import adamfn

STACKED = {k: (16, *x) for k, x in llama(layers=1).items() if k.endswith("kernel")}


def matrix_sides() -> list[h100.Side]:
    axes = dict.fromkeys(STACKED, optax.contrib.MuonDimensionNumbers(-2, -1))
    theirs = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=axes)
    return [
        h100.Side(adamfn.muon(1e-3, routing={"": "sio"}), adamfn.step, jnp.float32),
        h100.Side(theirs, update_and_apply, jnp.float32),
    ]


def main() -> None:
    soap = h100.Side(adamfn.soap(1e-3, routing={"": "sio"}), adamfn.step, jnp.float32)
    for cards, split in [(1, False), (8, False), (8, True)]:
        ours, theirs = (h100.analysed(x, STACKED, cards, split)[0].seconds for x in matrix_sides())
        program = card.compiled(soap.train, soap.arguments(STACKED), cards, split)
        print(
            f"{cards} cards{', sharded' * split}: {ours * 1e3:.1f} ms against {theirs * 1e3:.1f}, "
            f"ratio {theirs / ours:.1f}. SOAP's temporaries: "
            f"{program.memory_analysis().temp_size_in_bytes / size(STACKED):.1f} bytes a parameter"
        )


if __name__ == "__main__":
    main()
