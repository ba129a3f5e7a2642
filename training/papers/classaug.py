"""classAug against five other ways to a confidence, on CIFAR-10 from scratch, until the plain network overfits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from demur.data.cache import PixelFile
from demur.gate.logits import log_odds
from demur.training.recipe_files import load_recipe
from demur.training.stages import train_stages
from tools.results import Row
from training.papers import baselines, figures, sheets
from training.papers.confidnet import fit_confidnet
from training.papers.learning import feed_of, logits_of, new_network
from training.papers.runs import Bench, Run, Size

OOD_SETS = ("mnist", "fashion", "rooms", "tiny-unlike")
_MIXING = {"classAug": "bci1", "OE on mixes": "none", "MC dropout": "none", "mixup": "mixup", "plain": "none"}


@dataclass(frozen=True)
class Setting:
    train: int
    tune: int
    changes: dict[str, object]
    """To the paper's recipe."""
    confidnet_epochs: tuple[int, int]


def _shorter(network: str, epochs: int, batch_size: int = 128) -> dict[str, object]:
    schedule = {"train.epochs": epochs, "train.batch_size": batch_size, "train.decay": "cosine", "train.keep": "last"}
    return {"backbone.name": f"demur/{network}", **schedule}


SETTINGS: dict[Size, Setting] = {
    "toy": Setting(96, 24, _shorter("tiny", 4, 32), (1, 1)),
    "cpu": Setting(2_500, 1_000, _shorter("tiny", 150, 64), (30, 10)),
    "gpu": Setting(5_000, 1_000, _shorter("resnet18-32px", 100), (30, 10)),
    "paper": Setting(45_000, 5_000, {}, (500, 30)),
}


def runs(size: Size, seeds: int) -> list[Run]:
    return [
        Run(f"{method.lower().replace(' ', '-')}-{seed}", partial(_run, SETTINGS[size], method, seed))
        for seed in range(seeds)
        for method in _MIXING
    ]


def _run(setting: Setting, method: str, seed: int, bench: Bench) -> list[Row]:
    """The plain network also gives ConfidNet's row."""
    recipe = load_recipe("classaug-resnet18", {**setting.changes, "mixing.method": _MIXING[method]})
    train, tune = sheets.opened(bench.data, "cifar10-train").divided(setting.train, setting.tune, seed)
    network = new_network(recipe, train.classes, seed, bench.device)
    feed, logits = feed_of(network, recipe, train, tune), partial(logits_of, network)
    if method == "MC dropout":
        baselines.add_dropout(network)
        logits = partial(baselines.dropout_logits, network)
    if method == "OE on mixes":
        baselines.expose_to_mixes(network, feed, recipe, seed, bench.folder)
    else:
        train_stages(network.heads, feed, recipe, seed, bench.folder)

    learnt = logits_of(network, train.pixels).argmax(1) == train.labels
    common = {"seed": seed, "train_accuracy": 100 * float(learnt.mean())}
    rows = [{"group": method, **common, **_measured(bench, logits)}]
    if method == "plain":
        judge = fit_confidnet(network, feed, setting.confidnet_epochs, seed, bench.folder)
        rows.append({"group": "ConfidNet", **common, **_measured(bench, logits, judge.confidence)})
    return rows


def _measured(
    bench: Bench,
    logits: Callable[[PixelFile], np.ndarray],
    confidence: Callable[[PixelFile], np.ndarray] | None = None,
) -> Row:
    """Without `confidence`, the top softmax probability judges both mistakes and unfamiliar images."""
    test = sheets.opened(bench.data, "cifar10-test")
    on_test = logits(test.pixels)
    known = confidence(test.pixels) if confidence else log_odds(on_test)
    unfamiliar = {name: sheets.opened(bench.data, name).pixels for name in OOD_SETS}
    others = {name: confidence(p) if confidence else log_odds(logits(p)) for name, p in unfamiliar.items()}
    return figures.misclassification(on_test, test.labels, known) | figures.classaug_ood(known, others)
