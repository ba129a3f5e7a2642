"""Resampled against random and full background pools: CIFAR-100, with all of Tiny ImageNet as the pool.

Here the trunk learns from scratch. Every pool's run starts from the same network, which has learnt the classes alone.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from demur.data.cache import PixelFile
from demur.gate.logits import log_odds
from demur.networks.network import Network
from demur.training.recipe_files import load_recipe
from demur.training.stages import Selection, train_stages
from tools.results import Row
from training.papers import figures, resampling_frozen, sheets
from training.papers.learning import feed_of, logits_of, new_network
from training.papers.pools import CHOOSING_SETS, HARDEST, OOD_SETS, POOLS, SCREENS, Pool, ood_figures, save_selection
from training.papers.runs import Bench, Run, Size

_CHECKPOINT = "checkpoint-classes.pt"
_TUNE = 2_000
_TENTHS = (Pool("random", 0.1), Pool("resampled", 0.1))
_FINE_TUNINGS: dict[str, dict[str, object]] = {
    "gentle": {"background.finetune_rate": 0.01, "background.freeze_norm": True},
    "full rate": {"background.finetune_rate": 1.0},
}
"""The authors give two: the default of their code, and the command in their README."""


@dataclass(frozen=True)
class Setting:
    train: int
    changes: dict[str, object]
    """To the paper's recipe."""
    other_network: dict[str, object]
    """Further changes, for the network that reuses the subset."""
    weighing: dict[str, object] = field(default_factory=dict)
    """Further changes, while the pool's weights are learnt."""


def _shorter(network: str, batch_size: int, classes: float, weights: float, exposure: float) -> dict[str, object]:
    """The last three are the epochs of each stage."""
    return {
        "backbone.name": f"demur/{network}",
        "train.batch_size": batch_size,
        "train.decay": "cosine",
        "train.epochs": classes,
        "background.weight_epochs": weights,
        "background.finetune_epochs": exposure,
        "background.finetune_rate": 0.25,
        "background.freeze_norm": False,
    }


_RESNET: dict[str, object] = {"backbone.name": "demur/resnet18-32px"}
SETTINGS: dict[Size, Setting] = {
    "toy": Setting(64, _shorter("tiny", 32, 1, 1, 0.5), {}),
    "cpu": Setting(
        48_000,
        _shorter("tiny", 64, 6, 1, 0.5),
        other_network={"backbone.name": "demur/small", "train.epochs": 2},
        weighing={"background.ratio": 3, "background.weight_passes": 3},
    ),
    "gpu": Setting(48_000, _shorter("wide", 256, 24, 8, 5), _RESNET),
    "paper": Setting(48_000, {}, _RESNET),
}


@dataclass(frozen=True)
class Learner:
    """A network on a dataset."""

    name: str
    dataset: str
    train: int
    seed: int
    changes: dict[str, object] = field(default_factory=dict)

    def run_name(self, what: object) -> str:
        return "-".join(f"{self.name} {what} {self.seed}".replace(",", "").replace("%", "").lower().split())

    def changed(self, changes: dict[str, object]) -> "Learner":
        return replace(self, changes={**self.changes, **changes})


def runs(size: Size, seeds: int) -> list[Run]:
    """Those that others wait for come first."""
    learning = [run for seed in range(seeds) for run in _runs_of_seed(SETTINGS[size], seed)]
    return sorted([*learning, *resampling_frozen.runs(size, seeds)], key=lambda run: len(run.after))


def _runs_of_seed(setting: Setting, seed: int) -> Iterator[Run]:
    first = Learner("learning", "cifar100", setting.train, seed, setting.changes)
    other_network = replace(first.changed(setting.other_network), name="other network")
    other_dataset = replace(first, name="other dataset", dataset="cifar10")
    for learner in (first, other_network, other_dataset):
        yield Run(learner.run_name("none"), partial(_without_background, learner))

    for screen, share in SCREENS.items():
        weigher = first.changed({**setting.weighing, "background.screen": share})
        yield Run(first.run_name(screen), partial(_select, weigher), (first.run_name("none"),))

    def exposed(learner: Learner, pool: Pool, choice: str, variant: str | None = None) -> Run:
        line, selection = f"{pool}, {variant or choice}", first.run_name(choice)
        work = partial(_with_background, learner, line, pool, selection)
        return Run(learner.run_name(line), work, (learner.run_name("none"), selection))

    yield from (exposed(first, pool, screen) for screen in SCREENS for pool in POOLS)
    yield from (exposed(other, pool, "unscreened") for other in (other_network, other_dataset) for pool in _TENTHS)
    for name, changes in _FINE_TUNINGS.items():
        yield from (exposed(first.changed(changes), pool, "unscreened", name) for pool in _TENTHS)
    yield exposed(first, HARDEST, "unscreened")


def _without_background(learner: Learner, bench: Bench) -> list[Row]:
    network, _ = _trained(learner, bench)
    return [_measured(network, learner, "none", bench)]


def _select(learner: Learner, bench: Bench) -> list[Row]:
    _, selection = _trained(learner, bench, sheets.opened(bench.data, "tiny").pixels, resample_only=True)
    save_selection(selection, bench.folder)
    return []


def _with_background(learner: Learner, line: str, pool: Pool, selection: str, bench: Bench) -> list[Row]:
    everything = sheets.opened(bench.data, "tiny").pixels
    chosen = everything.take(pool.rows(bench.folder.with_name(selection), len(everything), learner.seed))
    network, _ = _trained(learner.changed({"background.pool": "full"}), bench, chosen)
    return [_measured(network, learner, line, bench) | {"background_images": len(chosen)}]


def _parts(learner: Learner, bench: Bench) -> tuple[sheets.Labelled, sheets.Labelled]:
    return sheets.opened(bench.data, f"{learner.dataset}-train").divided(learner.train, _TUNE, learner.seed)


def _trained(
    learner: Learner, bench: Bench, pool: PixelFile | None = None, resample_only: bool = False
) -> tuple[Network, Selection | None]:
    """With a pool, the first stage is not run again: it is loaded from the run that had none."""
    if pool is not None and not (bench.folder / _CHECKPOINT).exists():
        (bench.folder / _CHECKPOINT).hardlink_to(bench.folder.with_name(learner.run_name("none")) / _CHECKPOINT)
    recipe, (train, tune) = load_recipe("resampled-wrn", learner.changes), _parts(learner, bench)
    network = new_network(recipe, train.classes, learner.seed, bench.device)
    feed = feed_of(network, recipe, train, tune, pool)
    return network, train_stages(network.heads, feed, recipe, learner.seed, bench.folder, resample_only)


def _measured(network: Network, learner: Learner, line: str, bench: Bench) -> Row:
    """By the top softmax probability, as in the slides."""
    test = sheets.opened(bench.data, f"{learner.dataset}-test")
    sets = {name: sheets.opened(bench.data, name) for name in (*OOD_SETS, *CHOOSING_SETS)}
    sets |= {"test": test, "tune": _parts(learner, bench)[1]}
    logits = {name: logits_of(network, images.pixels) for name, images in sets.items()}
    quality = figures.misclassification(logits["test"], test.labels)
    row = {"group": f"{learner.name}: {line}", "seed": learner.seed, **{k: quality[k] for k in ("accuracy", "aurc")}}
    return row | ood_figures({name: log_odds(values) for name, values in logits.items()})
