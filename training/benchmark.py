"""Rerun the table in this folder's README: python -m training.benchmark --help

A stopped run resumes from --work. Figures are in per cent, and AURC is ×1,000.
"""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import demur
from tools.results import DEMUR, Row, run_timed, write_results
from training import datasets

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Folder = Annotated[Path, typer.Option()]
WORK, RESULTS, RECIPES = Path("work"), Path(__file__).parent / "results", Path(__file__).parent / "recipes"
_FIGURES = ("accuracy", "auroc", "fpr95", "aurc", "tpr_correct", "tpr_in_distribution", "accepted", "accepted_error")


def fitted(model: Path, data: Path, seed: int, *options: object, ood: Sequence[Path] = ()) -> Row:
    """Run `demur fit` as a user would, unless it has been run, and measure the model on its test split."""
    cost = model.with_suffix(".cost")
    if not cost.is_file():
        spent = run_timed([*DEMUR, "fit", data, "-o", model, "--seed", seed, *options])
        cost.write_text(json.dumps(spent))
    figures = demur.evaluate(model, ood=ood)
    row = {key: figures[key]["value"] * (1000 if key == "aurc" else 100) for key in _FIGURES}
    for name, other in figures["ood"].items():
        row |= {f"{name}.{key}": 100 * other[key]["value"] for key in ("accepted", "auroc", "fpr95_ood_positive")}
    precision = json.loads((model / "model.json").read_text())["precision"]
    return {"seed": seed, **row, **json.loads(cost.read_text()), "precision": precision}


@app.command()
def trashnet(
    data: Path,
    mnist: Folder,
    textures: Folder,
    rooms: Folder,
    recipe: str = "default",
    seeds: int = 5,
    work: Path = WORK,
    results: Path = RESULTS,
) -> None:
    """One recipe on TrashNet, against MNIST and 200 full-size photos each of textures and rooms."""
    ood = [
        mnist,
        *(
            datasets.sample(s, work / "photos" / f"{n}.parquet", 200)
            for n, s in (("textures", textures), ("rooms", rooms))
        ),
    ]
    rows = [
        fitted(work / f"trashnet-{recipe}-{seed}", data, seed, "--recipe", recipe, ood=ood) for seed in range(seeds)
    ]
    write_results(results / f"trashnet-{recipe}.json", {recipe: rows})


@app.command()
def fashion(idx_folder: Path, seeds: int = 2, work: Path = WORK, results: Path = RESULTS) -> None:
    """BCI-1, BCI-2, mixup and plain training on Fashion-MNIST, from scratch, on one schedule."""
    data, groups = datasets.fashion_mnist(idx_folder, work / "fashion"), {}
    for seed, method in itertools.product(range(seeds), ("bci1", "none", "mixup", "bci2")):
        options = ("--recipe", RECIPES / "fashion.toml", "--set", f"mixing.method={method}")
        groups.setdefault(method, []).append(fitted(work / f"fashion-{method}-{seed}", data, seed, *options))
    write_results(results / "fashion.json", groups)


if __name__ == "__main__":
    app()
