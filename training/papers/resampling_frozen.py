"""The same pools on a frozen, pretrained trunk, where background images are rows of the closed-form head."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from demur.calibration.fitting import GateSpec, fit_scoring
from demur.calibration.sample import Labelled
from demur.gate.head.fitting import HeadFit
from demur.gate.head.memory import NONE
from demur.gate.outputs import Outputs
from demur.networks.backbones import Trunk
from demur.networks.network import Heads
from demur.training.feeds import FeatureFeed, Inputs
from demur.training.hardware import seeded
from demur.training.recipe import Mixing, Recipe
from demur.training.recipe_files import load_recipe
from demur.training.stages import train_stages
from tools.results import Row
from training.papers import figures, sheets
from training.papers.pools import CHOOSING_SETS, HARDEST, OOD_SETS, POOLS, SCREENS, Pool, ood_figures, save_selection
from training.papers.pretrained import Views, memory_of, trunk_settings, views
from training.papers.runs import Bench, Run, Size

_VIEWS = "frozen-views"
_LABELLED, _TRAIN, _TUNE = 12_000, 5_000, 1_000
_SCORES = ("support", "certainty", "mahalanobis")


def runs(size: Size, seeds: int) -> Iterator[Run]:
    yield Run(_VIEWS, partial(_embed, size))
    for seed in range(seeds):
        yield Run(f"frozen-none-{seed}", partial(_measure, size, seed, None, ""), (_VIEWS,))
        for screen in SCREENS:
            selection = f"frozen-{screen}-{seed}"
            yield Run(selection, partial(_select, size, seed, screen), (_VIEWS,))
            for pool in [Pool("resampled", 0.1)] if size == "toy" else (*POOLS, HARDEST):
                name = f"frozen-{pool.kind}-{pool.rate:g}-{screen}-{seed}"
                yield Run(name, partial(_measure, size, seed, pool, screen), (_VIEWS, selection))


class _Embedded:
    """Every set as the trunk sees it. The first run computes that, and the others read its files."""

    def __init__(self, size: Size, bench: Bench, device: torch.device) -> None:
        self.recipe = load_recipe("fast", trunk_settings(size, bench, cpu_side=56))
        side = self.recipe.image.preprocess().height
        self._trunk = Trunk(self.recipe.backbone, (side, side), load=True).to(device)
        self._folder = bench.folder.with_name(_VIEWS)
        self.sets = {name: sheets.opened(bench.data, name, side) for name in ("tiny", *OOD_SETS, *CHOOSING_SETS)}
        self.sets["labelled"] = sheets.opened(bench.data, "cifar100-train", side).divided(0, _LABELLED, 0)[1]
        self.sets["test"] = sheets.opened(bench.data, "cifar100-test", side)
        self.labels, self.classes = self.sets["labelled"].labels, self.sets["labelled"].classes

    def views(self, name: str) -> Views:
        return views(self._trunk, self.sets[name].pixels, self._folder / f"{name}.npy")

    def train_and_tune(self, seed: int) -> list[np.ndarray]:
        """Rows of the labelled images."""
        order = np.random.default_rng(seed).permutation(len(self.labels))
        tune = min(_TUNE, len(order) // 4)
        return [order[tune : tune + _TRAIN], order[:tune]]


def _embed(size: Size, bench: Bench) -> list[Row]:
    embedded = _Embedded(size, bench, bench.device)
    for name in embedded.sets:
        embedded.views(name)
    return []


def _select(size: Size, seed: int, screen: str, bench: Bench) -> list[Row]:
    """As `fit` resamples for a frozen trunk: against a linear head, for which a CPU is the quicker device."""
    cpu = torch.device("cpu")
    embedded = _Embedded(size, bench, cpu)
    labelled, (train, tune), classes = embedded.views("labelled"), embedded.train_and_tune(seed), len(embedded.classes)
    parts = [array for rows in (train, tune) for array in (labelled.embedding[rows], embedded.labels[rows])]
    feed = FeatureFeed(Inputs(classes, *parts, embedded.views("tiny").embedding), None, Mixing(method="none"), cpu)
    recipe = _resampling(embedded.recipe, SCREENS[screen])
    seeded(seed)
    heads = Heads(labelled.embedding.shape[1], recipe.head, classes, 0, exposure=True)
    save_selection(train_stages(heads, feed, recipe, seed, bench.folder, resample_only=True), bench.folder)
    return []


def _resampling(recipe: Recipe, screen: float) -> Recipe:
    background = recipe.background.model_copy(update={"pool": "resampled", "screen": screen})
    return recipe.model_copy(update={"background": background})


def _measure(size: Size, seed: int, pool: Pool | None, screen: str, bench: Bench) -> list[Row]:
    """By the familiarity score that demur serves."""
    embedded = _Embedded(size, bench, torch.device("cpu"))
    labelled, background, (train, tune) = (
        embedded.views("labelled"),
        embedded.views("tiny"),
        embedded.train_and_tune(seed),
    )
    chosen = np.zeros(0, np.int64)
    if pool:
        chosen = pool.rows(bench.folder.with_name(f"frozen-{screen}-{seed}"), len(background), seed)
    labels = np.append(embedded.labels[train], np.full(len(chosen), NONE))
    memory = memory_of([labelled.take(train), background.take(chosen)], labels, can_vouch=labels != NONE)
    fit = HeadFit(memory, len(embedded.classes), _SCORES)
    head, statistics = fit.head(), fit.statistics()

    sets = {name: embedded.views(name) for name in ("test", *OOD_SETS, *CHOOSING_SETS)} | {"tune": labelled.take(tune)}
    outputs = {name: Outputs(embedding=v.embedding, **head.apply(v.features).arrays()) for name, v in sets.items()}
    spec = GateSpec(embedded.classes, _SCORES, statistics=statistics)
    scoring = fit_scoring(spec, Labelled(outputs["tune"], embedded.labels[tune], np.arange(len(tune))))
    quality = figures.misclassification(outputs["test"].logits, embedded.sets["test"].labels)
    row = {"group": f"frozen: {pool}, {screen}" if pool else "frozen: none", "seed": seed}
    row |= {"accuracy": quality["accuracy"], "aurc": quality["aurc"], "background_images": len(chosen)}
    return [row | ood_figures({name: scoring.apply(o, statistics).in_distribution for name, o in outputs.items()})]
