"""Each method that classAug and resampling are compared with does what its paper says."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn.metrics import average_precision_score, roc_auc_score
from toy_sheets import coloured

from demur.gate.logits import log_odds
from demur.gate.metrics import auroc
from demur.training.loop import snapshot
from demur.training.recipe_files import load_recipe
from demur.training.stages import Selection, train_stages
from training.papers import baselines, figures, sheets
from training.papers.confidnet import fit_confidnet
from training.papers.learning import feed_of, logits_of, new_network
from training.papers.pools import Pool, save_selection

RECIPE = load_recipe(
    "classaug-resnet18",
    {
        "backbone.name": "demur/tiny",
        "mixing.method": "none",
        "train": {"epochs": 15, "batch_size": 32, "decay": "cosine", "keep": "last", "learning_rate": 0.01},
    },
)


def opened(folder, name, pictures):
    sheets.save(folder, name, pictures)
    return sheets.opened(folder, name)


def untrained(data):
    network = new_network(RECIPE, data.classes, 0, torch.device("cpu"))
    return network, feed_of(network, RECIPE, data, data)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return opened(tmp_path_factory.mktemp("sheets"), "colours", coloured(96))


@pytest.fixture(scope="module")
def plain(colours, tmp_path_factory):
    network, feed = untrained(colours)
    train_stages(network.heads, feed, RECIPE, 0, tmp_path_factory.mktemp("plain"))
    return network


def unchanged(network, before):
    return all(torch.equal(tensor, before[name]) for name, tensor in network.state_dict().items())


def test_mc_dropout_averages_the_probabilities_of_passes_that_differ(colours, tmp_path):
    network, feed = untrained(colours)
    baselines.add_dropout(network)
    train_stages(network.heads, feed, RECIPE, 0, tmp_path)
    before, few = snapshot(network), colours.pixels.take(np.arange(16))
    torch.manual_seed(0)
    single = np.exp([baselines.dropout_logits(network, few, passes=1) for _ in range(5)])
    torch.manual_seed(0)
    averaged = np.exp(baselines.dropout_logits(network, few, passes=5))
    assert single.std(0).max() > 1e-4
    assert averaged == pytest.approx(single.mean(0), abs=1e-6)
    assert (averaged.argmax(1) == colours.labels[:16]).all() and unchanged(network, before)


def test_exposure_to_mixes_makes_the_network_unsure_of_mixes_alone(colours, plain, tmp_path):
    network, feed = untrained(colours)
    baselines.expose_to_mixes(network, feed, RECIPE, 0, tmp_path)
    real = coloured(48, seed=1)
    halves = ((real.pixels / 2 + np.roll(real.pixels, 1, 0) / 2).astype(np.uint8), real.labels, real.classes)
    mixes, new = opened(tmp_path, "mixes", sheets.Pictures(*halves)), opened(tmp_path, "new", real)
    exposed, unexposed = (softmax(logits_of(n, mixes.pixels), 1).max(1).mean() for n in (network, plain))
    assert exposed < 0.4 < 0.6 < unexposed
    assert (logits_of(network, new.pixels).argmax(1) == new.labels).all()


def test_confidnet_learns_where_a_confident_classifier_is_wrong(plain, tmp_path):
    def one_class_mislabelled(seed):
        pictures = coloured(64, seed=seed)
        labels = np.where(pictures.labels == surest, (surest + 1) % 4, pictures.labels)
        return opened(tmp_path, str(seed), sheets.Pictures(pictures.pixels, labels, pictures.classes))

    logits = logits_of(plain, opened(tmp_path, "clean", coloured(64)).pixels)
    surest = log_odds(logits).reshape(-1, 4).mean(0).argmax()
    (train, tune, test), before = map(one_class_mislabelled, (1, 2, 3)), snapshot(plain)
    judge = fit_confidnet(plain, feed_of(plain, RECIPE, train, tune), (12, 2), 0, tmp_path)
    logits, confidence = logits_of(plain, test.pixels), judge.confidence(test.pixels)
    right = logits.argmax(1) == test.labels
    assert auroc(log_odds(logits)[right], log_odds(logits)[~right]) < 0.5
    assert auroc(confidence[right], confidence[~right]) > 0.95 and unchanged(plain, before)

    resumed = fit_confidnet(plain, feed_of(plain, RECIPE, train, tune), (12, 2), 1, tmp_path)
    assert np.array_equal(resumed.confidence(test.pixels), confidence)


def test_a_resampled_pool_follows_the_weights_and_a_random_one_does_not(tmp_path):
    usable, weights = np.arange(0, 2000, 2), np.where(np.arange(1000) < 100, 1000.0, 1.0)
    save_selection(Selection(usable, weights, np.zeros(0), weights), tmp_path)
    full, random, resampled = (
        p.rows(tmp_path, 2000, 0) for p in (Pool("full"), Pool("random", 0.05), Pool("resampled", 0.05))
    )
    assert np.array_equal(full, usable)
    assert len(set(random) & set(usable)) == len(set(resampled) & set(usable)) == 100
    assert np.mean(random < 200) < 0.25 and np.mean(resampled < 200) > 0.9
    assert np.array_equal(Pool("hardest", 0.05).rows(tmp_path, 2000, 0), usable[:100])


def test_the_figures_agree_with_scikit_learn():
    generator = np.random.default_rng(0)
    labels = generator.integers(5, size=500)
    logits = generator.normal(size=(500, 5)) + 2 * np.eye(5)[labels]
    right, confidence = logits.argmax(1) == labels, softmax(logits, 1).max(1)
    row = figures.misclassification(logits, labels)
    assert row["auroc"] == pytest.approx(100 * roc_auc_score(right, confidence))
    assert row["aupr_success"] == pytest.approx(100 * average_precision_score(right, confidence))
    assert row["aupr_error"] == pytest.approx(100 * average_precision_score(~right, -confidence))
    assert row["confidence_when_wrong"] == pytest.approx(100 * confidence[~right].mean())

    known, other = generator.normal(1, size=500), generator.normal(size=100)
    expected = average_precision_score(np.arange(600) >= 500, -np.append(known, other))
    assert figures.resampling_ood(known, {"a": other})["ood.aupr"] == pytest.approx(100 * expected)


def test_sheets_give_back_the_images_and_divide_them_without_overlap(tmp_path):
    pictures = coloured(70)
    data = opened(tmp_path, "set", pictures)
    assert np.array_equal(data.pixels.read(np.arange(70)), pictures.pixels)
    train, tune = data.divided(40, 12, seed=0)
    assert len(train) == 40 and np.bincount(tune.labels).tolist() == [3] * 4
    assert not set(train.pixels.layout[:, 0]) & set(tune.pixels.layout[:, 0])
