"""The background pools that the resampling table compares, and how each is judged."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.training.hardware import seeded
from demur.training.stages import Selection
from demur.training.weights import draw_subset
from tools.results import Row
from training.papers import figures

OOD_SETS = ("gaussian", "uniform", "textures", "rooms", "mnist", "fashion")
CHOOSING_SETS = ("trash", "signs")
"""Defaults are chosen by how well these are told from the tune split, and never by the test figures."""
_FILE = "selection.npz"


@dataclass(frozen=True)
class Pool:
    kind: str
    """full, random, resampled, or hardest: those of the highest weights."""
    rate: float = 1.0

    def __str__(self) -> str:
        return self.kind if self.kind == "full" else f"{self.kind} {self.rate:.0%}"

    def rows(self, folder: Path, pool_size: int, seed: int) -> np.ndarray:
        """Its images, of those that the selection in `folder` found usable."""
        with np.load(folder / _FILE) as selection:
            usable, weights = selection["usable"], selection["weights"]
        size = max(1, round(self.rate * pool_size))
        if self.kind == "hardest":
            return usable[np.sort(np.argsort(-weights)[:size])]
        log_weights = np.log(weights) if self.kind == "resampled" else np.zeros(len(usable))
        return usable[draw_subset(log_weights, size, seeded(seed, len(usable)))]


POOLS = (Pool("full"), *(Pool(kind, rate) for rate in (0.1, 0.01) for kind in ("random", "resampled")))
HARDEST = Pool("hardest", 0.1)
"""demur bounds its weights and the slides do not. This is the subset that unbounded weights tend to."""
SCREENS = {"unscreened": 1.0, "screened": 0.25}
"""Each one's `background.screen`."""


def save_selection(selection: Selection | None, folder: Path) -> None:
    assert selection is not None
    np.savez(folder / _FILE, usable=selection.usable, weights=selection.weights)


def ood_figures(familiarity: Mapping[str, np.ndarray]) -> Row:
    """From the scores of `test`, `tune` and each unfamiliar set."""
    on_test = figures.resampling_ood(familiarity["test"], {name: familiarity[name] for name in OOD_SETS})
    on_tune = figures.resampling_ood(familiarity["tune"], {name: familiarity[name] for name in CHOOSING_SETS})
    kept = {key: value for key, value in on_test.items() if key.startswith("ood.") or key.endswith(".fpr95")}
    return kept | {f"choosing.{key}": on_tune[f"ood.{key}"] for key in ("fpr95", "auroc")}
