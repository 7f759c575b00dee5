"""One training run from end to end."""

import contextlib
import functools
import gc
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from recpod.bundle import heldout
from recpod.bundle.format import BUNDLE, METRICS, write_bundle
from recpod.config import Sections, build, with_defaults
from recpod.data.dataset import describe
from recpod.data.events.log import EventLog
from recpod.distributed.devices import Devices
from recpod.distributed.hosts import Hosts
from recpod.errors import RecpodError
from recpod.evaluation import findings
from recpod.evaluation.report import page
from recpod.evaluation.report import sections as report
from recpod.hardware.settings import HardwareConfig
from recpod.io import rejects
from recpod.io.output import write_rows
from recpod.models.sequence.hstu import HSTUConfig
from recpod.models.sequence.hstu_rank import HSTURankConfig
from recpod.ops.attention_check import verify_kernel
from recpod.ops.target import targeting
from recpod.tasks.histories import users
from recpod.tasks.registry import load
from recpod.training.loop import LoopRecord, fit
from recpod.training.profiling import profile
from recpod.training.run_folder import FORMAT, RunFolder, flat, write_json
from recpod.training.step import Stepper, Trained
from recpod.training.stopping import Stop
from recpod.training.warm_start.source import CARRIED
from recpod.workflows.job import Task, TrainingJob, prepare

log = logging.getLogger(__name__)

SELECTION = "selection"
"""In a refitted run: the ordinary run that chose its length, and that its scores are of."""


def hardware_settings(sections: Sections) -> HardwareConfig:
    """A batch that was chosen from the data is padded, since the user asked for no other."""
    hardware = build(HardwareConfig, sections["hardware"], "hardware")
    chosen = sections["train"].get("batch_size") is None
    return with_defaults(hardware, pad_batch=True) if chosen else hardware


def train(
    data: Any,
    items: Any,
    out: Path,
    name: str | None,
    sections: Sections,
    hosts: Hosts,
    profiled: bool,
) -> dict[str, Any]:
    """Nothing is written until the data and every setting have been checked."""
    with Stop().listening() as stop, hosts.together(), contextlib.ExitStack() as held:
        hardware, run = hardware_settings(sections), RunFolder(out, hosts)
        job = prepare(data, name, sections, run.earlier(), items)
        record = job.record
        facts = {"the model": record["model"], "data with the fingerprint": record["fingerprint"]}
        facts |= {"--profile": profiled} | flat(record["settings"] | {"hardware": asdict(hardware)})
        hosts.agree("reading the data", facts, "Give every host the same command and data.")
        if stepper := _stepper(job.task, hardware, run, profiled):
            held.enter_context(targeting(stepper.target))  # for validation too
        with run.claimed(record):
            if stepper and profiled:
                profile(stepper, run)
            if finished := _finished(run):
                return finished
            notes = *job.task.notes, *job.task.pretrained.notes, *run.describe()
            for line in [*describe(job.dataset.summary), *notes]:
                log.info(line)
            if job.dataset.rejects and hosts.rank == 0:
                write_rows(run.files.local / rejects.FILE, [rejects.as_table(job.dataset.rejects)])
                run.files.publish(rejects.FILE)
                log.info(f"The unreadable rows are in {run.files}/{rejects.FILE}.")
            if not job.task.train.refit:
                return _finish(run, _scored(job, stepper, run, stop))
            first = RunFolder(out / SELECTION, hosts)
            with first.claimed(record):
                metrics = _finished(first) or _finish(first, _scored(job, stepper, first, stop))
            epochs = metrics["train"]["best_step"] / stepper.steps_per_epoch if stepper else 0
            del stepper
            gc.collect()  # or its tables on the host would stay beside the refit's
            refit = _refit(job.on_everything(), hardware, epochs, run, stop)
            for file in (findings.CASES, page.FILE) if hosts.rank == 0 else ():
                run.files.write(file, first.files.read(file))
            return _finish(run, metrics | {"refit": refit})


def _finished(run: RunFolder) -> dict[str, Any] | None:
    if not (finished := run.finished()):
        return None
    where = f" on {run.hosts.name(finished[0])}" * bool(finished[0])
    log.info(f"{run.files} is already finished{where}.")
    return finished[1]


def _finish(run: RunFolder, metrics: dict[str, Any]) -> dict[str, Any]:
    if run.hosts.rank == 0:
        write_json(run.files, METRICS, metrics)
    return dict(run.hosts.gather("the end of the run", None if run.hosts.rank else metrics)[0])


def _scored(
    job: TrainingJob, stepper: Stepper | None, run: RunFolder, stop: Stop
) -> dict[str, Any]:
    """Train, export and evaluate. Only the first host's metrics are whole."""
    hosts, task = run.hosts, job.task
    trained, record, progress = _learn(job, stepper, run, stop)
    _export(job, trained, run, refitted=False)
    loaded = functools.cache(lambda: load(run.files.local / BUNDLE))
    if trained is None or not trained.large:
        del trained  # and with it the training state
        found = None if hosts.rank else task.evaluate(loaded(), loaded)
    else:
        found = task.evaluate(trained, loaded)
    if hosts.rank or not found:
        return {}
    metrics = {"format": FORMAT, "model": job.record["model"], "data": job.dataset.summary}
    metrics |= {**found.scores, "train": {**progress, "processes": hosts.count}}
    curves = page.Curves(record.losses, record.scores, stepper.steps_per_epoch if stepper else 1)
    notes = [*task.notes, *task.pretrained.notes]
    run.files.write(findings.CASES, findings.cases_bytes(found.cases))
    if "rank" in found.cases.column_names:
        metric = "ndcg@10"
        shown = [report.by_group(found.cases, metrics["model"], list(metrics["baselines"]))]
    else:
        metric, shown = "auc", [report.calibration(found.cases)]
    if found.shown:
        shown.append(report.coverage(report.Coverage(*found.shown[:4])))
        shown.append(report.examples([report.Example(*case) for case in found.shown.examples]))
    html = page.render(metrics, job.record["settings"], notes, curves, metric, shown)
    run.files.write(page.FILE, html)
    log.info(f"The report is {run.files}/{page.FILE}.")
    return metrics


def _refit(
    job: TrainingJob, hardware: HardwareConfig, epochs: float, run: RunFolder, stop: Stop
) -> dict[str, Any]:
    log.info("Refitting on all rows, for as many epochs as validated best.")
    for line in job.task.pretrained.notes:
        log.info(line)
    stepper = _stepper(job.task, hardware, run, False)
    steps = max(round(epochs * stepper.steps_per_epoch), 1) if stepper else 0
    trained, _, progress = _learn(job, stepper, run, stop, steps)
    _export(job, trained, run, refitted=True)
    return progress


def _stepper(
    task: Task, hardware: HardwareConfig, run: RunFolder, profiled: bool
) -> Stepper | None:
    if not task.objective:
        if profiled:
            raise RecpodError("This model only counts, so it has no step to profile.")
        return None
    if hardware.embedding == "disk":  # the run's own folder is not made yet
        beside = next(folder for folder in run.files.local.absolute().parents if folder.is_dir())
        hardware = with_defaults(hardware, table_folder=str(beside))
    devices, first = Devices(run.hosts, hardware=hardware), task.pretrained
    stepper = Stepper(task.objective, task.train, hardware, first.starts, devices, first.dense)
    if devices.platform != "cpu":
        log.info(f"Compiling for {devices.accelerator}.")
        if stepper.target.attention == "kernel" and isinstance(
            task.model, HSTUConfig | HSTURankConfig
        ):
            heads, precision = task.model.heads, stepper.hardware.precision
            verify_kernel(stepper.target, heads, task.model.width // heads, precision)
    stepper.fit_memory()
    if stepper.choice.remat or stepper.choice.options:  # only compiling shows a mistake in them
        stepper.compiled()
    return stepper


def _learn(
    job: TrainingJob, stepper: Stepper | None, run: RunFolder, stop: Stop, steps: int | None = None
) -> tuple[Trained | None, LoopRecord, dict[str, Any]]:
    """With `steps`, just so many, and no validation."""
    task, trained, record, resumed = job.task, None, LoopRecord(), 0
    if stepper:
        for line in () if steps else stepper.describe():
            log.info(line)
        length = f"at most {task.train.epochs} epochs of {stepper.steps_per_epoch:,}"
        length = f"{steps:,}" if steps else length
        log.info(f"Training {job.record['model']} on {stepper.devices.kind}: {length} steps.")
        state, record, resumed = fit(stepper, steps or task.validate, task.train, run, stop)
        trained = stepper.trained(state)
    progress = {
        "seconds": record.seconds,
        "examples_per_second": record.examples / record.step_seconds if record.examples else 0.0,
        "resumed_from_step": resumed,
        "steps": record.step,
        "best_step": record.best_step,
    }
    return trained, record, progress


def _export(job: TrainingJob, trained: Trained | None, run: RunFolder, refitted: bool) -> None:
    """The first host writes, a part of a table at a time, and the others give it their rows."""
    task, dataset, record, previous = job
    hosts, files, contents = run.hosts, run.files, task.contents(trained)
    if hosts.rank:
        while hosts.gather("the export")[0]:
            if trained:
                trained.read({})
        return

    def read(rows: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        hosts.gather("the export", True)
        return contents.read(rows)

    description = {
        "model": record["model"],
        "config": record["settings"]["model"],
        "data": record["settings"]["data"],
        "columns": dataset.roles.describe(),
        "source_columns": dataset.columns,
        "fingerprint": record["fingerprint"],
        "refitted": refitted,
        "warm_start": previous and previous.bundle.manifest["sha256"],
        "created": int(time.time()),
    }
    run.check_held()
    run.remove_bundle()
    whole = replace(contents, description=description | contents.description, read=read)
    write_bundle(files.local / BUNDLE, whole)
    hosts.gather("the export", False)
    if isinstance(dataset.content, EventLog):
        users.write_users(files.local, dataset.content)
    heldout.write(files.local, task.heldout)
    files.write(CARRIED, safetensors.numpy.save(task.carried(trained)))
    for name in (BUNDLE, users.FILE, heldout.FILE):
        files.publish(name)
