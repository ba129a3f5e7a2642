"""The classAug paper's few-shot table: ProtoNet and R2D2, plain, with mixup and with classAug, beside `teach`'s head.

As in the paper, a network trains once, with 5 shots, and is tested with 1, 3 and 5.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

from demur.training.hardware import seeded
from tools.results import Row
from training.papers import fewshot_pretrained
from training.papers.fewshot_episodes import MIXES
from training.papers.fewshot_exam import SHOTS, draw_exam, figures, group
from training.papers.fewshot_networks import HEADS
from training.papers.fewshot_settings import SETTINGS, Setting, Stage
from training.papers.fewshot_splits import HELD_OUT, images
from training.papers.fewshot_training import Course, Learner, Outcome, load_network, train
from training.papers.runs import Bench, Run, Size


@dataclass(frozen=True)
class Trial:
    """The runs of one dataset and seed, which share their first weights and their test episodes."""

    setting: Setting
    dataset: str
    seed: int
    scarce: bool = False
    """Whether it trains on few images, and then only ProtoNet."""

    @property
    def title(self) -> str:
        return f"{self.dataset}-scarce" if self.scarce else self.dataset

    def name(self, *parts: str) -> str:
        return "-".join([self.title, *parts, str(self.seed)]).lower()

    def trainings(self) -> Iterator[Run]:
        after = (self.name("start"),) if self.setting.start else ()
        if self.setting.start:
            yield Run(self.name("start"), partial(_start, self, self.setting.start))
        for head, mix in product(["ProtoNet"] if self.scarce else HEADS, MIXES):
            yield Run(self.name(head, mix), partial(_method, self, head, mix), after)

    def teachings(self, embedded: str) -> Iterator[Run]:
        for shots in SHOTS:
            work = partial(fewshot_pretrained.teach, self.setting, self.dataset, shots, self.seed, embedded)
            yield Run(self.name("teach", f"{shots}shot"), work, (embedded,))


def runs(size: Size, seeds: int) -> list[Run]:
    setting, embedded = SETTINGS[size], {dataset: f"{dataset}-features".lower() for dataset in HELD_OUT}
    found = [Run(name, partial(fewshot_pretrained.embed, size, dataset)) for dataset, name in embedded.items()]
    for seed, dataset in product(range(seeds), HELD_OUT):
        trial = Trial(setting, dataset, seed)
        found += [*trial.teachings(embedded[dataset]), *trial.trainings()]  # A GPU would idle if teaching came last.
    if setting.scarce_images:
        found += [run for seed in range(seeds) for run in Trial(setting, "CIFAR-FS", seed, scarce=True).trainings()]
    return found


def _learner(trial: Trial, head: str, bench: Bench) -> Learner:
    seeded(trial.seed)
    return Learner(trial.setting, head).to(bench.device)


def _trained(trial: Trial, learner: Learner, stage: Stage, mix: str, bench: Bench) -> Outcome:
    setting = trial.setting
    train_images = setting.scarce_images if trial.scarce else None
    known, new = (
        torch.from_numpy(images(bench.data, trial.dataset, part, most)).to(bench.device)
        for part, most in (("train", train_images), (setting.judged_on, setting.judged_images))
    )
    exam = draw_exam(len(new), new.shape[1], setting, trial.seed)
    return train(learner, Course(stage, mix, known, new, exam, key=(trial.seed, stage.ways)), bench.folder)


def _start(trial: Trial, stage: Stage, bench: Bench) -> list[Row]:
    """Its rows show what the episodes of each method then add."""
    outcome = _trained(trial, _learner(trial, "ProtoNet", bench), stage, "plain", bench)
    return [
        {"group": group(trial.title, "shared start", shots), "seed": trial.seed, **figures(logits)}
        for shots, logits in zip(SHOTS, outcome.last, strict=True)
    ]


def _method(trial: Trial, head: str, mix: str, bench: Bench) -> list[Row]:
    learner, stage = _learner(trial, head, bench), trial.setting.stage
    if trial.setting.start:
        load_network(learner, bench.folder.parent / trial.name("start"))
    outcome = _trained(trial, learner, stage, mix, bench)
    return [
        {
            "group": group(trial.title, f"{head}, {mix}", shots),
            "seed": trial.seed,
            **figures(averaged),
            "last_epoch_accuracy": figures(last)["accuracy"],
            "training_loss": outcome.loss,
            "steps": stage.epochs * stage.steps,
        }
        for shots, averaged, last in zip(SHOTS, outcome.averaged, outcome.last, strict=True)
    ]
