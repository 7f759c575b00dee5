import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import recpod
from recpod.evaluation.metrics.clicks import click_differences, click_metrics
from recpod.evaluation.report import page, sections
from recpod.evaluation.report.charts import _ticks
from samples import cycle_log

HOSTILE = '</li><img src=x onerror="document.title=1"><script>document.body.remove()</script>&amp;'


def test_each_kind_of_run_has_its_sections_and_its_scores(shop_run, blended_run, rows_run):
    common = ["What was read", "Learning"]
    of_lists = ["The next event", *common, "Where it does well", "Coverage", "Some users"]
    for run, titles in {
        shop_run: ["In short", "The next step", *of_lists],
        blended_run: ["In short", "The next 7 days", "The next visit", *of_lists],
        rows_run: ["Scores", *common, "Calibration"],
    }.items():
        html = (run / "report.html").read_text()
        assert html.startswith("<!doctype html>")
        assert re.findall("<h2>(.*?)</h2>", html) == [*titles, "Settings"]
        assert all(f"<td>{value:.4f} [" in html for value in recpod.evaluate(run)["test"].values())
        assert not re.search(r"\b(src|href)=|url\(|\bnan\b", html)


def test_users_text_stays_text_in_every_kind_of_block(rows_run):
    text = "<b>{{ 7 * 7 }}\x1b[2J\x00\x9b\ud800"
    metrics = json.loads((rows_run / "metrics.json").read_text()) | {"model": text}
    settings = {"data": {"ignore": [text]}, "model": {}, "train": {"refit": False}}
    curves = page.Curves([(1, 0.5, 1)], [(1, 0.7)], 1)
    added = [sections.examples([sections.Example(text, [text], text, [text])])]
    html = page.render(metrics, settings, [text], curves, text, added).decode()
    escaped = r"&lt;b&gt;{{ 7 * 7 }}\x1b[2J\x00\x9b?"
    assert html.count(escaped) == html.count("[2J") == 12
    assert f"<mark>{escaped}</mark>" in html


@given(st.floats(0, 50), st.floats(0, 500))
def test_an_axis_spans_its_values_with_a_few_ticks(low, span):
    ticks = _ticks(low, low + span)
    assert ticks[0] <= low + 1e-9 and low + span <= ticks[-1] + 1e-9 and 2 <= len(ticks) <= 8


def test_the_interval_of_a_paired_auc_is_as_wide_as_the_bootstraps():
    random = np.random.default_rng(0)
    labels = random.integers(0, 2, 2000)
    base = labels + random.normal(size=2000)
    other = base + random.normal(size=2000) / 2
    samples = [
        click_metrics(other[rows], labels[rows])["auc"][0]
        - click_metrics(base[rows], labels[rows])["auc"][0]
        for rows in random.integers(0, 2000, (300, 2000))
    ]
    _, low, high = click_differences(other, base, labels)["auc"]
    assert high < 0 and high - low == pytest.approx(3.92 * np.std(samples), rel=0.15)


@pytest.mark.slow
def test_a_browser_shows_users_text_as_text(tmp_path):
    browser = shutil.which("chromium") or pytest.skip("chromium is not installed")
    log = cycle_log().to_pandas()
    log = log.assign(
        user=HOSTILE + log["user"].astype(str), item=HOSTILE + log["item"], **{HOSTILE: 1}
    )
    items = {"item": log["item"].unique(), "title": [HOSTILE] * log["item"].nunique()}
    recpod.train(log, tmp_path / "run", model="popularity", items=items)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = [browser, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path}/own"]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", (tmp_path / "run/report.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert shown.count("<svg") == 2 and shown.count("&lt;script&gt;") > 100
    assert "<img" not in shown and "<script" not in shown and "<title>recpod: pop" in shown
