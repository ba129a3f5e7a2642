"""From dataset paths and a recipe to a finished run folder, or to a resampled pool."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from demur.base.console import say
from demur.base.errors import DemurError
from demur.base.files import replacing_folder
from demur.data.catalog import Catalog
from demur.data.splits import LEFT_OUT
from demur.model.examples import write_contact_sheet
from demur.model.folder import CONTACT_SHEET
from demur.networks.run import FROZEN, LEARNT, STAYS_FROZEN, TWINS, write_variant
from demur.training import ranks
from demur.training.feeds import make_feed, pretrained_feed
from demur.training.inputs import Datasets, Job
from demur.training.pool import POOL_WEIGHTS, SUBSET, pool_source, write_selection
from demur.training.run_folder import owning
from demur.training.stages import Selection, train_stages
from demur.training.start import Started, started

_LEAST_HELD_OUT = 100
"""Fewer images could neither tell two trunks apart nor calibrate the one that learnt."""
_FEATURES = "pretrained"


def train(job: Job, folder: Path, frozen_error: Callable[[], float] | None = None) -> bool:
    """Train into `folder`, resuming what is there. False in all but the first of `torchrun`'s processes.

    A recipe with `train.freeze = "auto"` needs `frozen_error`: the left-out error of the frozen trunk in `folder`.
    """
    with owning(folder), started(job, folder) as start:
        recipe, for_learning = start.recipe, start.datasets.for_learning(start.recipe, job.seed)
        if recipe.head.kind == "kernel" and recipe.train.freeze in (1, "auto"):
            _keep_frozen_trunk(start, for_learning)
            if not ranks.from_first(lambda: _should_learn(start, for_learning, frozen_error)):
                return not ranks.number()
            if (folder / TWINS).is_file():
                for_learning = _with_twins(start.datasets, Catalog.read(folder / TWINS)).for_learning(recipe, job.seed)
        selection = _learn(start, for_learning)
        is_first = not ranks.number()
        if is_first:
            _write(start, LEARNT, for_learning, selection)
        return is_first


def resample(job: Job, folder: Path) -> bool:
    """Run Algorithm 1 alone: write the weights, the subset and a contact sheet into `folder`. Returns as `train`."""
    folder = folder.resolve()
    if folder.exists() and not (folder.is_dir() and ((folder / SUBSET).is_file() or not any(folder.iterdir()))):
        raise DemurError(f"{folder} exists and is not a resampled pool. Choose another place with -o.")
    run = folder.with_name(f"{folder.name}.run")
    settings = {"background.pool": "resampled", "background.at_least": 0, **job.settings}
    with owning(run):
        with started(replace(job, settings=settings), run) as start:
            selection = _learn(start, start.datasets.for_learning(start.recipe, job.seed), resample_only=True)
            if ranks.number():
                return False
        assert job.background and start.datasets.pool and selection
        with replacing_folder(folder, (SUBSET, POOL_WEIGHTS, CONTACT_SHEET)) as partial:
            write_selection(pool_source(job.background), start.datasets.pool, selection, partial)
        shutil.rmtree(run)
    return True


def _keep_frozen_trunk(start: Started, for_learning: Datasets) -> None:
    """A closed-form head needs no training, but a pool may first have to be resampled."""
    selection, pool, exposure = None, start.datasets.pool, start.recipe.background
    if pool and exposure.pool == "resampled" and exposure.kept(len(pool)) < len(pool):
        recipe = start.recipe.model_copy(update={"background": exposure.model_copy(update={"finetune_epochs": 0})})
        (start.folder / FROZEN).mkdir(exist_ok=True)
        selection = _learn(replace(start, recipe=recipe), for_learning, resample_only=True, subfolder=FROZEN)
    ranks.from_first(lambda: _write(start, FROZEN, start.datasets, selection))


def _should_learn(start: Started, for_learning: Datasets, frozen_error: Callable[[], float] | None) -> bool:
    schedule, worth_it = start.recipe.train, False
    if schedule.freeze == "auto":
        assert frozen_error is not None
        error, limit = frozen_error(), schedule.finetune_above
        found = f"With the trunk frozen, {error:.1%} of left-out images are wrong"
        if error < limit:
            say(f"{found}. That is under {limit:.0%}, so it stays frozen.")
        elif len(for_learning.images.catalog.rows(LEFT_OUT)) < _LEAST_HELD_OUT:
            say(f"{found}. It stays frozen, because fine-tuning needs {_LEAST_HELD_OUT} images to hold out.")
        else:
            within = f", for at most {schedule.max_seconds / 60:.2g} minutes" if schedule.max_seconds else ""
            say(f"{found}. Trying fine-tuning{within}; --set train.freeze=1 skips it.")
            worth_it = True
    if not worth_it:
        (start.folder / STAYS_FROZEN).touch()
    return worth_it


def _with_twins(datasets: Datasets, grouped: Catalog) -> Datasets:
    """A twin of an image that only trains cannot be held out either."""
    units = grouped.relatives()
    only_trains = (grouped.split == LEFT_OUT) & np.isin(units, units[grouped.rows("train")])
    catalog = replace(grouped, split=np.where(only_trains, "train", grouped.split))
    return replace(datasets, images=replace(datasets.images, catalog=catalog))


def _learn(start: Started, datasets: Datasets, resample_only: bool = False, subfolder: str = "") -> Selection | None:
    """Run the stages. To resample alone, a pretrained trunk's features are enough."""
    recipe, network, folder = start.recipe, start.network, start.folder / subfolder
    size, processes = network.trunk.size, f" in {ranks.count()} processes" if ranks.count() > 1 else ""
    say(f"Training {recipe.backbone.name} at {size[0]} × {size[1]} px on {network.trunk.mean.device.type}{processes}")
    judge = None
    judged_first = recipe.backbone.starts_trained and recipe.background.judged_before_training
    if datasets.pool and judged_first and (not recipe.train.frozen or recipe.head.kind == "kernel"):
        # The frozen trunk and the one that learns may hold out different images, but they share the pool's features.
        judge = pretrained_feed(datasets.inputs(), network.trunk, folder / _FEATURES, start.folder / _FEATURES)
    feed = judge if judge and resample_only else make_feed(datasets.inputs(), network.trunk, recipe, folder, start.seed)
    return train_stages(network.heads, feed, recipe, start.seed, folder, resample_only, judge)


def _write(start: Started, variant: str, datasets: Datasets, selection: Selection | None) -> None:
    background = datasets.pool.pixels if datasets.pool else None
    if background and selection:
        if selection.hardness.any():
            write_contact_sheet(background.take(selection.usable), selection.hardness, start.folder / CONTACT_SHEET)
        background = background.take(selection.usable[selection.chosen])
    write_variant(start.folder, variant, start.network, datasets.images.catalog, datasets.images.pixels, background)
