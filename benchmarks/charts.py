"""The bar charts of docs/benchmarks.md."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib.pyplot as plt


def bars(
    values: Mapping[str, float], optax: float, title: str, label: str, form: str, path: Path
) -> None:
    """A bar for each of adamfn's recipes, and a line where optax is."""
    figure, ax = plt.subplots(figsize=(7.5, 1.2 + 0.3 * len(values)), layout="constrained")
    drawn = ax.barh(list(values), list(values.values()), 0.7)
    ax.bar_label(drawn, fmt=form, label_type="center", color="white")
    ax.axvline(optax, color="black", linestyle="--", label="optax")
    ax.invert_yaxis()
    ax.set(xlabel=label, xlim=(0, 1.2 * max(optax, *values.values())))
    ax.set_title(title, fontsize=11)
    ax.legend(loc="lower right")
    figure.savefig(path, dpi=110)
