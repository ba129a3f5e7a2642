"""The few-shot table's sizes.

The classAug paper states the episodes, the network's name, 70 epochs and the averaging. The widths, the optimiser, its
schedule, 8,000 episodes an epoch and the number of test episodes are MetaOptNet's (Lee et al., 2019).
"""

from dataclasses import dataclass, replace
from typing import Literal

from training.papers.fewshot_splits import Part
from training.papers.runs import Size


@dataclass(frozen=True)
class Stage:
    """A training on episodes."""

    epochs: int = 70
    steps: int = 1_000
    """In each epoch."""
    episodes: int = 8
    """In each step."""
    ways: int = 5
    shots: int = 5
    queries: int = 6
    """Of each class."""
    rate: float = 0.1
    decay: Literal["stairs", "cosine"] = "stairs"


@dataclass(frozen=True)
class Setting:
    widths: tuple[int, ...] = (64, 160, 320, 640)
    dropout: float = 0.1
    start: Stage | None = None
    """A plain ProtoNet that all methods go on from. Without it, each begins with the same random weights."""
    stage: Stage = Stage()
    scarce_images: int | None = None
    """For a further trial, in which the network overfits: of each training class, from each of CIFAR-100's splits."""
    judged_on: Part = "test"
    judged_images: int | None = None
    """The most of each judged class, from each of those splits."""
    test_episodes: int = 1_000
    test_queries: int = 15
    known_images: int = 7
    """Of each training class, in the pretrained model that is taught."""


_START = Stage(epochs=4, episodes=1, ways=55, shots=4, queries=4, decay="cosine")
"""classAug is meant for a network that fits its classes already. Episodes of many classes get it there soonest."""
_AFTER_START = Stage(epochs=5, rate=0.02, decay="cosine")
_TOY = Stage(epochs=2, steps=3, episodes=2, shots=2, queries=2, rate=0.02, decay="cosine")
SETTINGS: dict[Size, Setting] = {
    "toy": Setting(
        widths=(8, 8, 8, 8),
        start=replace(_TOY, epochs=1),
        stage=_TOY,
        test_episodes=2,
        test_queries=3,
        known_images=2,
    ),
    "cpu": Setting(
        widths=(8, 16, 32, 64),
        dropout=0,
        start=replace(_START, epochs=1, steps=800, ways=28),
        stage=replace(_AFTER_START, steps=100, episodes=2),
        scarce_images=10,
        judged_images=100,
        test_episodes=200,
    ),
    "gpu": Setting(
        widths=(32, 80, 160, 320),
        dropout=0,
        start=replace(_START, steps=750),
        stage=replace(_AFTER_START, steps=150),
        test_episodes=600,
    ),
    "paper": Setting(),
}
