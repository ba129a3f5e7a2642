"""CIFAR-FS (Bertinetto et al., 2019) and FC100 (Oreshkin et al., 2018): two ways to divide CIFAR-100's classes.

The lists agree with those in Torchmeta (tristandeleu/pytorch-meta). Every class that they do not name is for training.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from demur.data.cache import PixelFile
from training.papers import sheets

Part = Literal["train", "validation", "test"]

HELD_OUT = {
    "CIFAR-FS": {
        "validation": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter "
        "sea shark television tractor",
        "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail sweet_pepper "
        "table telephone wardrobe whale woman worm",
    },
    "FC100": {
        # Large carnivores, large omnivores and herbivores, invertebrates other than insects, and small mammals.
        "validation": "bear leopard lion tiger wolf camel cattle chimpanzee elephant kangaroo "
        "crab lobster snail spider worm hamster mouse rabbit shrew squirrel",
        # Aquatic mammals, insects, medium mammals, and people.
        "test": "beaver dolphin otter seal whale bee beetle butterfly caterpillar cockroach "
        "fox porcupine possum raccoon skunk baby boy girl man woman",
    },
}


def class_names(dataset: str, part: Part, classes: Sequence[str]) -> list[str]:
    """`classes` are all of CIFAR-100's."""
    held_out = {name: names.split() for name, names in HELD_OUT[dataset].items()}
    listed = {*held_out["validation"], *held_out["test"]}
    if missing := sorted(listed - set(classes)):
        raise ValueError(f"{dataset} needs CIFAR-100's class {missing[0]!r}, which the data lacks.")
    return sorted(set(classes) - listed) if part == "train" else held_out[part]


def files(
    data: Path, dataset: str, part: Part, most: int | None, side: int = sheets.SIDE
) -> Iterator[tuple[PixelFile, np.ndarray]]:
    """CIFAR-100's training and test images, which both datasets pool, each with its rows as classes × `most` images."""
    for name in ("cifar100-train", "cifar100-test"):
        half = sheets.opened(data, name, side)
        labels = map(half.classes.index, class_names(dataset, part, half.classes))
        yield half.pixels, np.stack([np.flatnonzero(half.labels == label)[:most] for label in labels])


def images(data: Path, dataset: str, part: Part, most: int | None = None) -> np.ndarray:
    """uint8, classes × images × 32 × 32 × 3."""
    return np.concatenate([list(map(pixels.read, rows)) for pixels, rows in files(data, dataset, part, most)], axis=1)
