"""What the matrix optimizers share: matrices get their rule, other leaves get Adam."""

import dataclasses
from collections.abc import Sequence
from typing import ClassVar

from adamfn.optimizers.adam import Adam
from adamfn.optimizers.matrix.routing import Routing, layouts
from adamfn.rules.rule import Rule, Scalar
from adamfn.trees.paths import LeafInfo


class MatrixRule(Rule):
    """`b1`, `b2` and `eps` are Adam's. `layout` is set for each leaf by `assign`."""

    b1: Scalar
    b2: Scalar
    eps: Scalar
    routing: Routing
    layout: str

    hidden_only: ClassVar[bool] = True
    elementwise = False
    squares = True
    needs_params = True
    needs_whole_leaf = True

    @property
    def adam(self) -> Adam:
        return Adam(self.b1, self.b2, self.eps)

    def variants(self) -> Sequence[Rule]:
        return self.adam, self

    def assign(self, leaves: Sequence[LeafInfo]) -> Sequence[Rule]:
        return [
            dataclasses.replace(self, layout=layout) if layout else self.adam
            for layout in layouts(leaves, self.routing, self.hidden_only)
        ]

    def label(self) -> str:
        return f"{super().label()}({self.layout})"
