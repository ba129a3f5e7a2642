"""Batches for the training loop: augmented pixels, or a frozen trunk's cached features."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from demur.data.cache import PixelFile
from demur.data.splits import balanced_sample
from demur.networks.backbones import Trunk
from demur.networks.run import TRAIN_FEATURES
from demur.training.augment import augment
from demur.training.features import embed, embed_images, embed_to_file
from demur.training.hardware import seeded, to_device, upload
from demur.training.mixing import PAIR_METHODS, Batch, blend, extra_class_count, other_class_partners, pair_class
from demur.training.recipe import Augmentation, Mixing, Recipe


@dataclass(frozen=True)
class Inputs[T: (PixelFile, np.ndarray)]:
    """What training may see, as pixels or as features."""

    classes: int
    train: T
    labels: np.ndarray
    tune: T
    tune_labels: np.ndarray
    pool: T | None = None
    extra: T | None = None
    """Images of real extra classes, whose `extra_labels` start at `classes`."""
    extra_labels: np.ndarray | None = None

    def unmixed(self, rows: np.ndarray, extra_count: int, pool_rows: np.ndarray, device: torch.device) -> Batch:
        """`rows` of the training images, random images of the real extra classes if any, and `pool_rows`."""
        parts, extra_labels = [_read(self.train, rows)], np.zeros(0, np.int64)
        if self.extra is not None and self.extra_labels is not None:
            drawn = torch.randint(len(self.extra_labels), (extra_count,)).numpy()
            parts.append(_read(self.extra, drawn))
            extra_labels = self.extra_labels[drawn]
        if self.pool is not None:
            parts.append(_read(self.pool, pool_rows))
        inputs = np.concatenate(parts)
        tensor = to_device(inputs, device) if isinstance(self.train, PixelFile) else upload(inputs, device)
        return Batch(tensor, upload(self.labels[rows], device), upload(extra_labels, device))

    def pair_classes(self, first: Tensor, second: Tensor, mixing: Mixing) -> Tensor:
        """The extra class of each mix of two labels."""
        return pair_class(first, second, self.classes, extra_class_count(mixing, self.classes))


def _read(source: PixelFile | np.ndarray, rows: np.ndarray) -> np.ndarray:
    return source.read(rows) if isinstance(source, PixelFile) else source[rows]


def _mix_count(images: int, mixing: Mixing) -> int:
    return max(1, round(images * mixing.ratio))


@dataclass(frozen=True)
class PixelFeed:
    """For a trunk that learns: read, augment and mix each batch afresh."""

    data: Inputs[PixelFile]
    trunk: Trunk
    augmentation: Augmentation
    mixing: Mixing
    device: torch.device

    def batch(self, rows: np.ndarray, pool_rows: np.ndarray) -> Batch:
        count = _mix_count(len(rows), self.mixing)
        batch = self.data.unmixed(rows, count, pool_rows, self.device)
        batch = replace(batch, inputs=augment(batch.inputs, self.augmentation))
        if self.mixing.method == "mixup":
            batch = self._with_mixup(batch)
        elif self.mixing.method in PAIR_METHODS:
            batch = self._with_pairs(batch, count)
        return replace(batch, inputs=batch.inputs.contiguous(memory_format=torch.channels_last))

    def _with_mixup(self, batch: Batch) -> Batch:
        count, alpha = len(batch.labels), self.mixing.alpha
        partners = torch.randperm(count, device=self.device)
        share = upload(torch.distributions.Beta(alpha, alpha).sample((count,)).numpy(), self.device)
        mixes = blend(batch.real, batch.real[partners], self.mixing, share)
        return batch.with_mixup(mixes, batch.labels, batch.labels[partners], share)

    def _with_pairs(self, batch: Batch, count: int) -> Batch:
        partners = other_class_partners(batch.labels, count)
        mixes = blend(batch.real[:count], batch.real[partners], self.mixing)
        labels = self.data.pair_classes(batch.labels[:count], batch.labels[partners], self.mixing)
        return batch.with_extra_classes(mixes, labels)

    def embedding(self, part: str, rows: np.ndarray) -> Tensor:
        """Without augmentation. `part` is train, tune or pool."""
        return embed(self.trunk, to_device(getattr(self.data, part).read(rows), self.device))


@dataclass(frozen=True)
class Mixes:
    """The features of images mixed in pixel space, with both labels and the first one's share."""

    features: np.ndarray
    first: np.ndarray
    second: np.ndarray
    share: np.ndarray

    def draw(self, count: int, device: torch.device) -> list[Tensor]:
        """The four fields, in order, of `count` random mixes."""
        rows = torch.randint(len(self.first), (count,)).numpy()
        return [upload(array[rows], device) for array in (self.features, self.first, self.second, self.share)]


@dataclass(frozen=True)
class FeatureFeed:
    """For a frozen trunk: every image and mix went through it once."""

    data: Inputs[np.ndarray]
    mixes: Mixes | None
    mixing: Mixing
    device: torch.device

    def batch(self, rows: np.ndarray, pool_rows: np.ndarray) -> Batch:
        count = _mix_count(len(rows), self.mixing)
        batch = self.data.unmixed(rows, count, pool_rows, self.device)
        if self.mixes is None:
            return batch
        if self.mixing.method == "mixup":
            return batch.with_mixup(*self.mixes.draw(len(rows), self.device))
        features, first, second, _ = self.mixes.draw(count, self.device)
        return batch.with_extra_classes(features, self.data.pair_classes(first, second, self.mixing))

    def embedding(self, part: str, rows: np.ndarray) -> Tensor:
        return upload(getattr(self.data, part)[rows], self.device)


Feed = PixelFeed | FeatureFeed


def make_feed(data: Inputs[PixelFile], trunk: Trunk, recipe: Recipe, folder: Path, seed: int) -> Feed:
    """A frozen trunk's features are computed now, into `folder`."""
    if not recipe.train.frozen:
        return PixelFeed(data, trunk, recipe.augment, recipe.mixing, trunk.mean.device)
    features = embed_inputs(data, trunk, folder, pool_folder=folder)
    mixes = embed_mixes(data, trunk, recipe.mixing, folder, seed)
    return FeatureFeed(features, mixes, recipe.mixing, trunk.mean.device)


def embed_inputs(data: Inputs[PixelFile], trunk: Trunk, folder: Path, pool_folder: Path) -> Inputs[np.ndarray]:
    def embedded(pixels: PixelFile | None, part: str, into: Path) -> np.ndarray | None:
        file = into / f"features-{part}.npy"
        return None if pixels is None else embed_images(trunk, pixels, file, f"Embedding {part} images")

    train = embed_images(trunk, data.train, folder / TRAIN_FEATURES, "Embedding train images")
    tune = embed_images(trunk, data.tune, folder / "features-tune.npy", "Embedding tune images")
    pool, extra = embedded(data.pool, "background", pool_folder), embedded(data.extra, "extra-class", folder)
    return Inputs(data.classes, train, data.labels, tune, data.tune_labels, pool, extra, data.extra_labels)


def pretrained_feed(data: Inputs[PixelFile], trunk: Trunk, folder: Path, pool_folder: Path) -> FeatureFeed:
    """Features of the pool and of a sample of the classes, from a trunk that is about to be fine-tuned.

    Judging the pool on these takes one forward pass an image. Judging it while the trunk learns takes dozens.
    """
    rows = balanced_sample(data.labels)
    sample = Inputs(data.classes, data.train.take(rows), data.labels[rows], data.tune, data.tune_labels, data.pool)
    features = embed_inputs(sample, trunk, folder, pool_folder)
    return FeatureFeed(features, None, Mixing(method="none"), trunk.mean.device)


def embed_mixes(data: Inputs[PixelFile], trunk: Trunk, mixing: Mixing, folder: Path, seed: int) -> Mixes | None:
    """Mix `mixing.ratio` images for each training image, and embed them."""
    if mixing.method in ("none", "real"):
        return None
    labels, device, generator = data.labels, trunk.mean.device, seeded(seed)
    first = generator.permutation(len(labels))[: _mix_count(len(labels), mixing)]
    second = generator.integers(len(labels), size=len(first))
    while mixing.method != "mixup" and (same := labels[first] == labels[second]).any():
        second[same] = generator.integers(len(labels), size=same.sum())
    # Mixup's shares are labels too, so they are drawn here, where a resumed run draws the same ones.
    share = generator.beta(mixing.alpha, mixing.alpha, len(first)).astype(np.float32)

    def images(rows: np.ndarray) -> Tensor:
        seeded(seed, int(rows[0]))
        a, b = (to_device(data.train.read(side[rows]), device) for side in (first, second))
        return blend(a, b, mixing, upload(share[rows], device))

    features = embed_to_file(trunk, images, len(first), folder / "features-mixes.npy", "Embedding mixes")
    return Mixes(features, labels[first], labels[second], share)
