"""`teach`'s head on a frozen, pretrained trunk: a model of the training classes is taught each episode's five."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from demur.gate.head.fitting import HeadFit
from demur.gate.head.kernel import HeadSettings
from demur.gate.head.memory import Memory
from demur.networks.backbones import Trunk
from demur.training.hardware import seeded
from demur.training.recipe_files import load_recipe
from tools.results import Row
from training.papers.fewshot_exam import WAYS, draw_exam, figures, group
from training.papers.fewshot_settings import SETTINGS, Setting
from training.papers.fewshot_splits import Part, files
from training.papers.pretrained import trunk_settings, views
from training.papers.runs import Bench, Size

METHOD = "teach's head (pretrained)"
_KNOWN, _NEW = "known.npy", "new.npy"
_KNOWN_POOL = 15


def embed(size: Size, dataset: str, bench: Bench) -> list[Row]:
    """Store the features of the test classes, and of a few images of each training class. It gives no rows."""
    seeded(0)
    recipe = load_recipe("default", trunk_settings(size, bench))
    side = recipe.image.preprocess().height
    trunk = Trunk(recipe.backbone, (side, side), load=True).to(bench.device)

    def features(part: Part, most: int | None) -> np.ndarray:
        halves = []
        for number, (pixels, rows) in enumerate(files(bench.data, dataset, part, most, side)):
            found = views(trunk, pixels.take(rows.ravel()), bench.folder / f"{part}-{number}.npy").features
            halves.append(found.reshape(len(rows), -1, *found.shape[1:]))
        return np.concatenate(halves, axis=1, dtype=np.float16)

    np.save(bench.folder / _KNOWN, features("train", _KNOWN_POOL))
    np.save(bench.folder / _NEW, features(SETTINGS[size].judged_on, SETTINGS[size].judged_images))
    return []


def _memory(*lessons: np.ndarray) -> Memory:
    """Each is classes × images × parts × width, with classes of its own. Only the first one's images vouch."""
    classes = [features for lesson in lessons for features in lesson]
    features, labels = np.concatenate(classes), np.arange(len(classes)).repeat(list(map(len, classes)))
    numbers = np.arange(len(lessons)).repeat(list(map(len, lessons)))[labels]
    no_embedding = np.empty((len(labels), 0), np.float16)  # Only the familiarity scores read it.
    return Memory(features, no_embedding, labels, np.arange(len(labels)), numbers == 0, numbers)


@dataclass(frozen=True)
class Pupil:
    known: np.ndarray
    """The features of the training classes."""
    settings: HeadSettings
    """Chosen on those, as `fit` does. `teach` keeps them."""

    def answers(self, support: np.ndarray, queries: np.ndarray) -> np.ndarray:
        """The logits of the taught classes alone, which is the choice that the other methods have."""
        fit = HeadFit(_memory(self.known, support), len(self.known) + WAYS, (), self.settings)
        return fit.head().apply(queries).logits[:, -WAYS:]


def pupil(folder: Path, setting: Setting, seed: int) -> Pupil:
    pool = np.load(folder / _KNOWN)
    known = pool[:, np.random.default_rng(seed).permutation(pool.shape[1])[: setting.known_images]]
    return Pupil(known, HeadFit(_memory(known), len(known), ()).settings)


def teach(setting: Setting, dataset: str, shots: int, seed: int, embedded: str, bench: Bench) -> list[Row]:
    """`embedded` names the run of `embed`. This one takes a minute or two of one core, and has no checkpoint."""
    folder = bench.folder.parent / embedded
    taught, new = pupil(folder, setting, seed), np.load(folder / _NEW, mmap_mode="r")
    exam, features = draw_exam(len(new), new.shape[1], setting, seed), new.reshape(-1, *new.shape[2:])
    logits = [
        taught.answers(features[support[:, :shots]], features[queries])
        for support, queries in zip(exam.support, exam.queries, strict=True)
    ]
    return [{"group": group(dataset, METHOD, shots), "seed": seed, **figures(np.array(logits))}]
