"""The command that makes the papers' tables, on toy sets."""

import json

from toy_sheets import write_all
from typer.testing import CliRunner

from training.papers.__main__ import app


def run(data, folder, *arguments):
    options = f"--data {data} --size toy --seeds 1 --jobs 1 --device cpu --work {folder} --results {folder}"
    return CliRunner().invoke(app, ["run", *arguments, *options.split()])


def test_a_piece_that_runs_out_of_time_asks_for_another_and_the_next_fills_the_tables(tmp_path):
    data, tables = write_all(tmp_path / "sheets"), ("classaug", "mixes", "resampling")
    assert run(data, tmp_path, "classaug", "--minutes", "0.001").exit_code == 75
    assert len(json.loads((tmp_path / "papers-classaug-toy.json").read_text())["method"]["unfinished"]) == 5

    finished = run(data, tmp_path, *tables)
    assert finished.exit_code == 0, finished.output
    classaug, mixes, resampling = (json.loads((tmp_path / f"papers-{t}-toy.json").read_text())["runs"] for t in tables)
    assert set(classaug) == {"plain", "mixup", "MC dropout", "ConfidNet", "classAug", "OE on mixes"}
    assert classaug["ConfidNet"][0]["accuracy"] == classaug["plain"][0]["accuracy"]
    assert set(mixes) == {"animals, 0 mixes an image", "animals, 1 mixes an image"}
    assert resampling["learning: full, unscreened"][0]["background_images"] == 100
    for learner in ("learning", "frozen", "other network", "other dataset"):
        assert resampling[f"{learner}: resampled 10%, unscreened"][0]["background_images"] == 10
