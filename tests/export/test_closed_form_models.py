"""`fit` with a closed-form head, from images to decisions."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from support import (
    QUICK,
    cli,
    clothes,
    clothes_folder,
    encode,
    picture,
    picture_folder,
    set_flags,
    write,
)

import demur
from demur.base.errors import DemurError
from demur.data.cache import PixelFile
from demur.data.catalog import Catalog
from demur.data.decode import Preprocess, decode
from demur.export.trunk import embed
from demur.gate.head.fitting import HeadFit
from demur.model.folder import Model
from demur.model.head_graph import trunk_of
from demur.model.memory_file import StoredMemory
from demur.model.predictor import Predictor
from demur.model.scored import ScoredDataset
from demur.networks.backbones import Backbone, Trunk
from demur.networks.depths import Embedder
from demur.training.features import embed as embed_pixels
from demur.training.recipe_files import load_recipe
from tools.servers import wait_for


@pytest.fixture(scope="module")
def kernel(frozen):
    return {**frozen, "head.kind": "kernel"}


@pytest.fixture(scope="module")
def closed_form(data, kernel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("closed-form") / "model"
    return folder, demur.fit(data, folder, recipe="small", settings=kernel, device="cpu")


def test_every_image_trains_and_calibrates_and_the_figures_hold_on_new_ones(closed_form, fresh_data, tmp_path):
    folder, printed = closed_form
    model = Model.open(folder)
    assert set(Catalog.read(folder / "splits.parquet").split) == {"left-out"}
    assert model.gate().policy.evidence.images == model.card.origin["training_images"] == printed["images"] == 800
    assert 0 < printed["unseen_class_accepted"]["value"] < printed["accepted"]["value"]
    outside = demur.evaluate(folder, fresh_data, report=tmp_path / "report.html")
    assert outside["accuracy"]["value"] > 0.85
    for name in ("accepted", "tpr_correct", "tpr_in_distribution"):
        assert outside[name]["low"] < printed[name]["high"] and printed[name]["low"] < outside[name]["high"]


def test_the_graph_alone_gives_the_heads_logits_and_its_trunk_comes_off_again(closed_form):
    model = Model.open(closed_form[0])
    assert [value.name for value in onnx.load(model.path / "model.onnx").graph.output] == [
        "logits",
        "embedding",
        "support",
        "certainty",
    ]
    images = np.array([decode(content, model.card.preprocess) for content in clothes("Coat")[300:320]])
    served, features = Predictor(model.graph()).run(images), Predictor(trunk_of(model.graph())).run(images)["features"]
    head = HeadFit(StoredMemory.read(model).memory, 4, (), model.card.head).head()
    assert served.logits.shape == (20, 4)
    for name, expected in head.apply(features).arrays().items():
        np.testing.assert_allclose(served[name], expected, atol=0.004 * np.abs(expected).max())


def test_a_given_test_split_stays_one_and_background_joins_the_head(kernel, tmp_path):
    clothes_folder(tmp_path / "data" / "train", 0, 60), clothes_folder(tmp_path / "data" / "test", 300, 320)
    pool = picture_folder(clothes_folder(tmp_path / "pool", 400, 480, {"Trouser": "members"}), {"colours": 80})
    others = picture_folder(tmp_path / "others", {"colours": 40}, first_seed=1000)
    settings = {**kernel, "background.pool": "random"}
    options = {"recipe": "small", "settings": settings, "background": pool, "ood": others, "device": "cpu"}
    figures = demur.fit(tmp_path / "data", tmp_path / "model", **options)
    model = Model.open(tmp_path / "model")
    labels = StoredMemory.read(model).memory.labels
    assert figures["images"] == len(ScoredDataset.read(model, "test").catalog) == 80 and (labels >= 0).sum() == 240
    assert 80 <= (labels < 0).sum() < 100, "the colours, and few of the trousers, which are a real class"
    assert figures["ood"]["others"]["accepted"]["value"] == 0 and (model.path / "hardest-background.png").is_file()


def test_three_classes_of_ten_are_enough_and_one_may_have_five(kernel, tmp_path):
    data = clothes_folder(tmp_path / "data", 300, 310, {"Coat": "coat", "Trouser": "trouser"})
    clothes_folder(data, 300, 304, {"Sneaker": "sneaker"})
    with pytest.raises(DemurError, match="'sneaker' has 4, add 1"):
        demur.fit(data, tmp_path / "model", recipe="small", settings=kernel)
    clothes_folder(data, 304, 305, {"Sneaker": "sneaker"})
    figures = demur.fit(data, tmp_path / "model", recipe="small", settings=kernel)
    assert figures["images"] == 25 and figures["accuracy"]["low"] < 0.9
    assert demur.load(tmp_path / "model").predict(clothes("Sneaker")[400])["label"] == "sneaker"


def test_fine_tuning_is_tried_only_when_needed_and_the_better_trunk_is_kept(data, trained_weights, tmp_path, capsys):
    weights = torch.load(trained_weights)
    blind = {key: value * (value.ndim < 4 or torch.rand(value.shape) < 0.03) for key, value in weights.items()}
    torch.save(blind, tmp_path / "blind.pt")
    auto = {**QUICK, "head.kind": "kernel", "train.freeze": "auto"}

    def outcome(name, **settings):
        demur.fit(data, tmp_path / name, recipe="small", settings={**auto, **settings}, device="cpu")
        return Model.open(tmp_path / name), capsys.readouterr().err

    model, said = outcome("weak", **{"backbone.weights": str(tmp_path / "blind.pt")})
    assert model.card.trunk_has_learnt and "Keeping the fine-tuned trunk: on 2" in said
    manifest, calibrated = Catalog.read(model.path / "splits.parquet"), ScoredDataset.read(model, "left-out").catalog
    assert len(calibrated) > 200 and not set(calibrated.name) & set(manifest.name[manifest.rows("train")])
    assert ScoredDataset.read(model, "unseen-class") is None, "a trunk that learnt has seen every class"

    harmful = {"backbone.weights": str(trained_weights), "train.epochs": 0.2, "train.learning_rate": 1.0}
    model, said = outcome("harmed", **harmful, **{"train.finetune_above": 0})
    assert not model.card.trunk_has_learnt and "Keeping the frozen trunk" in said
    assert model.gate().policy.evidence.images == 800

    model, said = outcome("enough", **harmful, **{"train.finetune_above": 0.4})
    assert "under 40%, so it stays frozen" in said and "Stage" not in said


@pytest.mark.parametrize(("recipe", "at_least", "passes"), [("default", 30, 1), ("fast", 100, 0)])
def test_a_pool_is_resampled_in_one_pass_unless_all_of_it_is_kept(
    recipe, at_least, passes, trained_weights, tmp_path, monkeypatch
):
    embedded = []

    def counting(trunk, pixels):
        embedded.append(len(pixels))
        return embed_pixels(trunk, pixels)

    monkeypatch.setattr("demur.training.features.embed", counting)
    data, pool = clothes_folder(tmp_path / "data", 0, 100), picture_folder(tmp_path / "pool", {"colours": 77})
    trunk = {"backbone.name": "demur/tiny", "backbone.weights": str(trained_weights), "image.size": 28}
    brief = {"train.epochs": 0.2, "train.finetune_above": 0, "export.precision": "fp32"}
    settings = {**trunk, **brief, "background.at_least": at_least}
    demur.fit(data, tmp_path / "model", recipe=recipe, settings=settings, background=pool, device="cpu")
    assert embedded.count(77) == passes
    labels = StoredMemory.read(Model.open(tmp_path / "model")).memory.labels
    assert (labels < 0).sum() == min(at_least, 77)


def test_two_fits_into_one_folder_do_not_mix(data, fresh_data, tmp_path):
    command = ["fit", data, "-o", tmp_path / "model", "--recipe", "small", *set_flags({**QUICK, "train.epochs": 500})]
    first = subprocess.Popen([sys.executable, "-m", "demur", *map(str, command)], stderr=subprocess.DEVNULL)
    try:
        wait_for((tmp_path / "model.run" / "images.u8").is_file, 300)
        pixels = (tmp_path / "model.run" / "images.u8").read_bytes()
        for restart in (False, True):
            with pytest.raises(DemurError, match="Another demur command is writing"):
                demur.fit(fresh_data, tmp_path / "model", recipe="small", settings=QUICK, restart=restart)
        assert (tmp_path / "model.run" / "images.u8").read_bytes() == pixels and first.poll() is None
    finally:
        first.kill()
        first.wait()


def test_a_refit_keeps_its_cap_and_a_missed_one_loses_nothing(closed_form, data, kernel, tmp_path):
    folder, options = shutil.copytree(closed_form[0], tmp_path / "model"), {"recipe": "small", "settings": kernel}
    demur.calibrate(folder, max_error=0.1)
    before = (folder / "policy.json").read_bytes()
    with pytest.raises(demur.TargetMissed):
        demur.fit(data, folder, **options, max_error=0.0001)
    assert (folder / "policy.json").read_bytes() == before and (tmp_path / "model.run").is_dir()
    demur.fit(data, folder, **options)
    assert json.loads((folder / "policy.json").read_text())["target"]["max_error"] == 0.1


def test_a_stopped_embedding_goes_on_where_it_was(closed_form, tmp_path):
    predictor = Predictor(trunk_of(Model.open(closed_form[0]).graph()))
    file = write(tmp_path / "pixels", b"".join(picture(i, (28, 28)).tobytes() for i in range(100)))
    layout = np.array([(i * 28 * 28 * 3, 28, 28, 1) for i in range(100)])
    pixels = PixelFile(file, layout, Preprocess(height=28, width=28))
    sources = [pixels.take(np.arange(70)), pixels.take(np.arange(70, 100))]
    whole = embed(predictor, sources, tmp_path / "whole")
    expected = np.array(whole["features"])
    for share in (0.333, 0.777, 1):
        done = int(share * len(whole))  # Zeros, to tell what was kept from what was computed again.
        write(Path(whole.filename), bytes(int(share * whole.nbytes)))
        resumed = np.array(embed(predictor, sources, tmp_path / "whole")["features"])
        assert not resumed[:done].any()
        np.testing.assert_allclose(resumed[done:], expected[done:], atol=0.01)


def test_a_transformer_gives_three_poolings_of_four_depths():
    trunk = Trunk(Backbone(name="timm/test_vit", pretrained=False), (48, 64), load=False).eval()
    images = torch.from_numpy(np.array([picture(i, (64, 48)) for i in range(2)]))
    with torch.no_grad():
        embedding, features = Embedder(trunk)(images)
        torch.testing.assert_close(embedding, trunk(images.float().permute(0, 3, 1, 2)))
    assert features.shape == (2, 12, trunk.width // 2) and len(features[0].unique(dim=0)) == 12


@pytest.mark.parametrize("recipe", ["default", "fast", "best"])
def test_the_pretrained_recipes_run_end_to_end(recipe, tmp_path):
    from huggingface_hub import try_to_load_from_cache

    backbone = load_recipe(recipe).backbone.name
    if not isinstance(try_to_load_from_cache(backbone, "model.safetensors"), str):
        pytest.skip(f"needs {backbone} in the Hugging Face cache")
    classes = {"Coat": "coat", "Trouser": "trouser", "Sneaker": "sneaker"}
    data = clothes_folder(tmp_path / "data", 0, 45 if recipe == "best" else 10, classes)
    brief = (
        {"image.size": 56, "train.epochs": 2, "train.batch_size": 16, "train.freeze": 0.9} if recipe == "best" else {}
    )
    cli("fit", data, "-o", tmp_path / "model", "--recipe", recipe, *set_flags(brief), env={"HF_HUB_OFFLINE": "1"})
    classifier = demur.load(tmp_path / "model")
    assert classifier.model.card.precision == ("fp32" if recipe == "best" else "int8")
    for name, label in classes.items():
        predictions = classifier.predict(clothes(name)[300:310])
        assert sum(prediction["label"] == label for prediction in predictions) >= 8
        alone = classifier.predict(clothes(name)[300])
        assert (alone["label"], alone["decision"]) == (predictions[0]["label"], predictions[0]["decision"])
    assert classifier.predict(encode(picture(0)))["flags"]["ood"]


def test_fit_says_that_its_promises_leave_out_a_class_that_only_trains(kernel, tmp_path):
    data = clothes_folder(tmp_path / "data", 0, 40, {"Coat": "coat", "Trouser": "trouser"})
    added = clothes_folder(tmp_path / "added", 0, 12, {"Sneaker": "sneaker"})
    figures = demur.fit(data, tmp_path / "model", recipe="small", settings=kernel, add=added)
    assert figures["images"] == 80 and any("'sneaker'" in promise for promise in figures["promises"])
    assert "'sneaker'" in figures["measured_on"]
