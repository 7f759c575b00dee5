import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from recpod.evaluation.metrics.clicks import click_metrics
from recpod.evaluation.metrics.ranks import MISS, rank_metrics


def test_rank_metrics_by_hand():
    metrics = rank_metrics(np.array([1, 3, 10, 11, MISS]), np.arange(5))
    assert metrics["hr@10"].value == pytest.approx(3 / 5)
    assert metrics["ndcg@10"].value == pytest.approx((1 + 1 / 2 + 1 / np.log2(11)) / 5)
    assert metrics["mrr"].value == pytest.approx((1 + 1 / 3 + 1 / 10 + 1 / 11) / 5)


def test_copies_of_a_users_case_do_not_narrow_the_interval():
    ranks, users = np.arange(100) % 20 + 1, np.arange(100)
    once = rank_metrics(ranks, users)["hr@10"]
    assert once.high - once.value == pytest.approx(1.96 * np.sqrt(0.25 / 99))
    assert rank_metrics(np.tile(ranks, 5), np.tile(users, 5))["hr@10"] == pytest.approx(once)


@given(st.lists(st.tuples(st.integers(-3, 3), st.booleans()), max_size=40))
def test_auc_and_log_loss_equal_scikit_learns_with_ties(cases):
    logits, labels = np.array([*cases, (0, 0), (1, 1)], float).T
    metrics = click_metrics(logits, labels)
    assert metrics["auc"].value == pytest.approx(roc_auc_score(labels, logits))
    assert metrics["logloss"].value == pytest.approx(log_loss(labels, 1 / (1 + np.exp(-logits))))


def test_the_auc_interval_covers_the_truth_95_times_in_100():
    random, labels = np.random.default_rng(0), (np.arange(600) % 3 == 0) * 1.0
    estimates = [click_metrics(random.normal(labels), labels)["auc"] for _ in range(500)]
    truth = 0.76025  # two unit normals one apart
    assert np.mean([auc.low <= truth <= auc.high for auc in estimates]) == pytest.approx(
        0.95, abs=0.025
    )
