"""How many of classAug's mixes should a pretrained trunk get while it is fine-tuned?

This chooses a default, so it reads no test split: the figures are from images that were set aside for it.
"""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np
import torch

from demur.gate.head.fitting import HeadFit
from demur.gate.head.ridge import Head
from demur.networks.network import Network
from demur.training.recipe_files import load_recipe
from demur.training.stages import train_stages
from tools.results import Row
from training.papers import figures, sheets
from training.papers.learning import class_logits, feed_of, new_network
from training.papers.pretrained import Views, memory_of, trunk_settings, views
from training.papers.runs import Bench, Run, Size
from training.papers.sheets import Labelled
from training.suite.sets import ANIMALS

_TRAIN, _VOUCHING = 1_200, 300


@dataclass(frozen=True)
class Setting:
    sets: tuple[str, ...] = ("animals", "signs", "clothes")
    ratios: tuple[float, ...] = (0, 0.25, 0.5, 1)
    judged: int = 3_000
    changes: dict[str, object] = field(default_factory=dict)
    """To the recipe `classaug-oe`."""
    unshortened: tuple[float, ...] = ()
    """The ratios that also train without those changes, on one set and with one seed."""


SETTINGS: dict[Size, Setting] = {
    "toy": Setting(("animals",), (0, 1), changes={"train.epochs": 1}),
    "cpu": Setting(
        ("animals",),
        judged=2_000,
        changes={"train.epochs": 3},
        unshortened=(0, 0.25),
    ),
    "gpu": Setting(),
    "paper": Setting(),
}


@dataclass(frozen=True)
class Case:
    dataset: str
    ratio: float
    seed: int
    shortened: bool = True

    @property
    def name(self) -> str:
        return f"{self.dataset}-{self.ratio}-{self.seed}{'' if self.shortened else '-unshortened'}"

    @property
    def group(self) -> str:
        return f"{self.dataset}, {self.ratio:g} mixes an image{'' if self.shortened else ', unshortened'}"


def runs(size: Size, seeds: int) -> list[Run]:
    setting = SETTINGS[size]
    cases = [Case(name, ratio, seed) for seed, name, ratio in product(range(seeds), setting.sets, setting.ratios)]
    cases += [Case(setting.sets[0], ratio, seed=0, shortened=False) for ratio in setting.unshortened]
    return [Run(case.name, partial(_run, size, case)) for case in cases]


def _opened(bench: Bench, name: str, side: int) -> Labelled:
    if name != "animals":
        return sheets.opened(bench.data, {"signs": "signs", "clothes": "fashion-train"}[name], side)
    everything = sheets.opened(bench.data, "cifar100-train", side)
    animals = everything.take(np.flatnonzero(np.isin(np.array(everything.classes)[everything.labels], ANIMALS)))
    kept, labels = np.unique(animals.labels, return_inverse=True)
    return replace(animals, labels=labels, classes=tuple(everything.classes[i] for i in kept))


def _three_parts(everything: Labelled, judged: int, seed: int) -> list[Labelled]:
    """For the trunk to learn from, for the closed-form head's settings, and for the figures."""
    order = np.random.default_rng(seed).permutation(len(everything))
    train, vouching = min(_TRAIN, len(order) // 2), min(_VOUCHING, len(order) // 8)
    return [everything.take(rows) for rows in np.split(order, np.cumsum([train, vouching, judged]))[:3]]


def _run(size: Size, case: Case, bench: Bench) -> list[Row]:
    setting, seed = SETTINGS[size], case.seed
    mixing = {"mixing.ratio": case.ratio} if case.ratio else {"mixing.method": "none"}
    schedule = setting.changes if case.shortened else {}
    recipe = load_recipe("classaug-oe", {**trunk_settings(size, bench, cpu_side=56), **mixing, **schedule})
    parts = _three_parts(_opened(bench, case.dataset, recipe.image.preprocess().height), setting.judged, seed)
    train, vouching, judged = parts
    network = new_network(recipe, train.classes, seed, bench.device)
    train_stages(network.heads, feed_of(network, recipe, train, vouching), recipe, seed, bench.folder)
    *seen, new = (views(network.trunk, part.pixels, bench.folder / f"views-{i}.npy") for i, part in enumerate(parts))
    heads = {
        "trained": _trained_logits(network, new, bench),
        "kernel": _kernel_head(seen, train, vouching).apply(new.features).logits,
    }
    row = {"group": case.group, "seed": seed}
    for head, logits in heads.items():
        row |= {f"{head}.{key}": value for key, value in figures.misclassification(logits, judged.labels).items()}
    return [row]


@torch.no_grad()
def _trained_logits(network: Network, images: Views, bench: Bench) -> np.ndarray:
    return class_logits(network, torch.tensor(images.embedding, device=bench.device)).cpu().numpy()


def _kernel_head(seen: list[Views], train: Labelled, vouching: Labelled) -> Head:
    """The one that `default` serves on a fine-tuned trunk."""
    labels = np.append(train.labels, vouching.labels)
    memory = memory_of(seen, labels, can_vouch=np.arange(len(labels)) >= len(train))
    return HeadFit(memory, len(train.classes), ()).head()
