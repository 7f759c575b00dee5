"""Hosts that parse raw files between them get what one host gets. Each is a thread here."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow.csv
import pytest

from recpod import RecpodError
from recpod.data.attributes.titles import titles_in_log
from recpod.data.dataset import load_dataset
from recpod.data.prepare import reader
from recpod.distributed.hosts import Hosts
from recpod.io.settings import DataConfig
from recpod.training.run_folder import RunFolder
from recpod.workflows import parsing
from samples import shop_log, shop_rows
from services import object_storage

HOSTS = 3


class Host:
    agree = Hosts.agree
    name = staticmethod(lambda *ranks: f"host {ranks}")
    count = HOSTS

    def __init__(self, rank, barrier, values):
        self.rank, self._barrier, self._values = rank, barrier, values

    def gather(self, what, value=None):
        self._values[self.rank] = what, value
        self._barrier.wait()
        topics, values = zip(*self._values, strict=True)
        self._barrier.wait()
        assert set(topics) == {what}
        return list(values)


@pytest.fixture(autouse=True)
def shared_at_any_size(monkeypatch, small):
    small(piece=20_000)
    monkeypatch.setattr(parsing, "LEAST_BYTES", 1)


def on_hosts(files, outs, *expected, of_the_last=None):
    barrier, values = threading.Barrier(HOSTS, timeout=60), [None] * HOSTS

    def load(rank):
        run = RunFolder(outs[rank % len(outs)], Host(rank, barrier, values))
        data = parsing.shared_out(files[rank % len(files)], run)
        settings = of_the_last if of_the_last and rank == HOSTS - 1 else {}
        return load_dataset(data, DataConfig(split="last", **settings), *expected)

    with ThreadPoolExecutor(HOSTS) as pool:
        return list(pool.map(load, range(HOSTS)))


def assert_same(datasets, wanted):
    for dataset in datasets:
        assert dataset.frame is None
        assert dataset.content.fingerprint() == wanted.summary["fingerprint"]
        for field in ("roles", "config", "summary", "spellings", "columns"):
            assert getattr(dataset, field) == getattr(wanted, field)


@pytest.mark.parametrize("on_objects", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_log_is_parsed_once_and_keeps_its_titles(tmp_path, monkeypatch, on_objects):
    log = shop_log().to_pandas()
    log["title"] = [f"The {item}" if row % 50 else "?" for row, item in enumerate(log.iloc[:, 1])]
    log.to_csv(file := tmp_path / "log.csv", index=False)
    wanted, parsed, run = load_dataset(file, DataConfig(split="last")), [], reader.Reader._run
    monkeypatch.setattr(
        reader.Reader,
        "_run",
        lambda self, task, choices: parsed.append(task.place) or run(self, task, choices),
    )
    with object_storage("s3", tmp_path) if on_objects else contextlib.nullcontext(tmp_path) as root:
        datasets = on_hosts([file], [out := Path(f"{root}/run")])
        assert RunFolder(out, Hosts()).files.names() == []
    assert_same(datasets, wanted)
    after_the_sample = [place for place in parsed if place[1] > 4]
    assert len(after_the_sample) == len(set(after_the_sample)) > HOSTS
    titles = titles_in_log(wanted.frame, wanted.roles, wanted.config, wanted.spellings)
    for dataset in datasets:
        assert (dataset.items.ids, dataset.items.titles) == (titles.ids, titles.titles)
        assert dataset.items.columns == titles.columns


def test_rows_keep_the_roles_of_an_earlier_run(tmp_path):
    pyarrow.csv.write_csv(shop_rows(), file := tmp_path / "rows.csv")
    earlier = load_dataset(file, DataConfig())
    pd.read_csv(file, dtype=str).assign(added=lambda rows: rows.index % 7).to_csv(file, index=False)
    expected = "rows", earlier.roles, earlier.spellings
    wanted = load_dataset(file, DataConfig(split="last"), *expected)
    assert "added" not in wanted.roles.features
    assert_same(on_hosts([file], [tmp_path / "run"], *expected), wanted)


def test_each_host_reads_alone_unless_all_see_the_same_files_and_folder(tmp_path):
    files = [tmp_path / name for name in "ab"]
    for file in files:
        pyarrow.csv.write_csv(shop_log(), file)
    assert all(dataset.frame for dataset in on_hosts(files, [tmp_path / "run"]))
    assert all(dataset.frame for dataset in on_hosts(files[:1], [tmp_path / "x", tmp_path / "y"]))


def test_hosts_with_other_settings_are_told_so(tmp_path):
    pyarrow.csv.write_csv(shop_log(), file := tmp_path / "log.csv")
    with pytest.raises(RecpodError, match=r"data\.min_item_events 3.*the same command"):
        on_hosts([file], [tmp_path / "run"], of_the_last={"min_item_events": 3})


def test_the_run_is_locked_while_they_parse(tmp_path, monkeypatch):
    pyarrow.csv.write_csv(shop_log(), file := tmp_path / "log.csv")
    out, write_files = tmp_path / "run", parsing.write_files

    def beside_another_job(*arguments):
        with pytest.raises(RecpodError, match="Another process"), RunFolder(out, Hosts()).locked():
            pass
        return write_files(*arguments)

    monkeypatch.setattr(parsing, "write_files", beside_another_job)
    assert on_hosts([file], [out])[0].frame is None


def test_a_bad_row_is_named_and_the_next_job_removes_the_draft(tmp_path):
    lines = shop_log().to_pandas().to_csv(index=False).splitlines()
    lines[-9] += ",1,2"
    (file := tmp_path / "log.csv").write_text("\n".join(lines))
    with pytest.raises(RecpodError, match=f"log.csv, line {len(lines) - 8}"):
        on_hosts([file], [tmp_path / "run"])
    file.write_text("\n".join(lines[:-9]))
    on_hosts([file], [tmp_path / "run"])
    assert not any((tmp_path / "run").iterdir())
