"""The order of an epoch's images: each once, or the hard ones more often."""

import numpy as np


class Order:
    """With `focus` above 0, an image that the network already gets surely right is seen less, and counts for more.

    Such images give almost no gradient. Weighting each by the inverse of its chance leaves the expected loss as it was,
    so the time goes to the hard images without changing what is learnt.
    """

    def __init__(self, count: int, focus: float) -> None:
        self._least = 1 - focus
        self.losses = np.zeros(count, np.float32)
        self.chances = np.ones(count, np.float32)
        """How often each image comes up in this epoch, with mean 1."""

    def note(self, rows: np.ndarray, losses: np.ndarray) -> None:
        """A loss fades by half, so that one lucky augmentation does not mark an image as easy."""
        self.losses[rows] = np.maximum(losses, self.losses[rows] / 2)

    def next_epoch(self) -> None:
        wanted = (self.losses / (self.losses.mean() + 1e-12)).clip(self._least, 1)
        self.chances[:] = wanted / wanted.mean()

    def rows(self, generator: np.random.Generator) -> np.ndarray:
        """As many rows as there are images, shuffled. Each comes up as often as its chance, rounded up or down."""
        shuffled, edges = generator.permutation(len(self.chances)), np.cumsum(self.chances, dtype=np.float64)
        return np.searchsorted(edges / edges[-1], (shuffled + generator.uniform(0.001, 0.999)) / len(edges))

    def weights(self, rows: np.ndarray) -> np.ndarray:
        return 1 / self.chances[rows]
