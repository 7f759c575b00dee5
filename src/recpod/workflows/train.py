"""One training run from end to end."""

import contextlib
import functools
import gc
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from recpod.bundle import heldout
from recpod.bundle.format import BUNDLE, METRICS, SELECTION, write_bundle
from recpod.config import Sections, build, with_defaults
from recpod.data.dataset import describe
from recpod.distributed.devices import Devices
from recpod.distributed.hosts import Hosts
from recpod.errors import RecpodError
from recpod.evaluation import findings, lists
from recpod.evaluation.evaluate import Evaluator, evaluate
from recpod.evaluation.report import page
from recpod.fs.folder import MANIFEST
from recpod.hardware.settings import HardwareConfig
from recpod.io import rejects
from recpod.io.output import write_rows
from recpod.messages import counted
from recpod.ops.attention_check import verify_kernel
from recpod.ops.target import targeting
from recpod.tasks.plan import TrainingPlan
from recpod.tasks.registry import load, predictor_of
from recpod.training.loop import LoopRecord, Review, fit
from recpod.training.profiling import profile
from recpod.training.run_folder import FORMAT, RunFolder, settings_by_name, write_json
from recpod.training.step import Stepper, TrainedModel
from recpod.training.stopping import StopRequest
from recpod.training.warm_start.source import WARM_STATE, SourceRun
from recpod.workflows.job import TrainingJob, make_job
from recpod.workflows.parsing import shared_out

log = logging.getLogger(__name__)

_UNSHARED = "unshared"
"""An empty file in a selection that some host of a job could not read."""


class RunInputs(NamedTuple):
    """What a run is given besides its settings."""

    data: Any
    items: Any
    users: Any
    test: Any
    model: str | type | None

    def job(self, sections: Sections, earlier: dict[str, Any] | None = None) -> TrainingJob:
        return make_job(self.data, self.model, sections, earlier, self.items, self.test, self.users)


def hardware_settings(sections: Sections) -> HardwareConfig:
    """A batch that was chosen from the data is padded, since the user asked for no other."""
    hardware = build(HardwareConfig, sections["hardware"], "hardware")
    batch_is_asked = sections["train"].get("batch_size") is not None
    return hardware if batch_is_asked else with_defaults(hardware, pad_batch=True)


def train(
    inputs: RunInputs, out: Path, sections: Sections, hosts: Hosts, profiled: bool
) -> dict[str, Any]:
    """Nothing is written until the data and every setting have been checked."""
    with StopRequest().listening() as stop, hosts.together(), contextlib.ExitStack() as stack:
        hardware, run = hardware_settings(sections), RunFolder(out, hosts)
        earlier = run.existing_record()
        job = inputs._replace(data=shared_out(inputs.data, run)).job(sections, earlier)
        record = job.record
        facts = {"the model": record["model"], "data with the fingerprint": record["fingerprint"]}
        facts |= {"--profile": profiled} | settings_by_name(
            record["settings"] | {"hardware": asdict(hardware)}
        )
        hosts.agree("reading the data", facts, "Give every host the same command and data.")
        stepper = _make_stepper(job.plan, hardware, run, profiled)
        if stepper:
            stack.enter_context(targeting(stepper.target))  # for validation too
        with run.claimed(record):
            if stepper and profiled:
                profile(stepper, run)
            if metrics := _finished(run):
                return metrics
            _announce(job.plan, run)
            if not job.plan.train.refit:
                return _finish(run, _train_and_score(job, stepper, run, stop))
            selection = RunFolder(out / SELECTION, hosts)
            with selection.claimed(record):
                metrics = _finished(selection) or _finish(
                    selection, _train_and_score(job, stepper, selection, stop)
                )
            epochs = metrics["train"]["best_step"] / stepper.steps_per_epoch if stepper else 0
            del stepper
            gc.collect()  # or its tables on the host would stay beside the refit's
            refit = _refit(job, selection, hardware, epochs, run, stop)
            if hosts.rank == 0:
                for file in filter(selection.files.has, (findings.CASES, lists.FILE, page.FILE)):
                    run.files.write(file, selection.files.read(file))
                log.info(f"The report is {run.files}/{page.FILE}.")
            return _finish(run, metrics | {"refit": refit})


def score_on_validation(inputs: RunInputs, out: Path, sections: Sections, review: Review) -> float:
    """Train as `train` does, but leave test alone. `train` can later finish the run in `out`."""
    with StopRequest().listening() as stop, contextlib.ExitStack() as stack:
        run = RunFolder(out, Hosts())
        job = inputs.job(sections, run.existing_record())
        plan = job.plan
        stepper = _make_stepper(plan, hardware_settings(sections), run, False)
        if stepper:
            stack.enter_context(targeting(stepper.target))
        stack.enter_context(run.claimed(job.record))
        if plan.train.refit:
            run = RunFolder(out / SELECTION, run.hosts)
            stack.enter_context(run.claimed(job.record))
        trained, _, _ = _learn(job, stepper, run, stop, review=review)
        if trained:
            evaluator = plan.evaluator(trained)
        else:
            _export(job, None, run, refitted=False)
            exported = load(run.files.local / BUNDLE)
            evaluator = exported.evaluator(plan.setup.dataset.content, plan.data)
        return plan.validation_scores(evaluator)[plan.main_metric].value


def _announce(plan: TrainingPlan, run: RunFolder) -> None:
    dataset, test_file = plan.setup.dataset, plan.setup.test_file
    for line in [*describe(dataset.summary), *plan.notes, *plan.initial.notes, *run.describe()]:
        log.info(line)
    rejected = dataset.rejects + (test_file.rejects if test_file else ())
    if rejected and run.hosts.rank == 0:
        write_rows(run.files.local / rejects.FILE, [rejects.as_table(rejected)])
        run.files.publish(rejects.FILE)
        log.info(f"The unreadable rows are in {run.files}/{rejects.FILE}.")


def _finished(run: RunFolder) -> dict[str, Any] | None:
    """The metrics of a run that has finished already."""
    finished = run.finished()
    if not finished:
        return None
    rank, metrics = finished
    where = f" on {run.hosts.name(rank)}" if rank else ""
    log.info(f"{run.files} is already finished{where}.")
    return metrics


def _finish(run: RunFolder, metrics: dict[str, Any]) -> dict[str, Any]:
    if run.hosts.rank == 0:
        write_json(run.files, METRICS, metrics)
    return dict(run.hosts.gather("the end of the run", {} if run.hosts.rank else metrics)[0])


def _train_and_score(
    job: TrainingJob, stepper: Stepper | None, run: RunFolder, stop: StopRequest
) -> dict[str, Any]:
    """Train, export and evaluate. Only the first host's metrics are whole."""
    hosts, plan, setup = run.hosts, job.plan, job.plan.setup
    trained, record, progress = _learn(job, stepper, run, stop)
    _export(job, trained, run, refitted=False)
    load_exported = functools.cache(lambda: load(run.files.local / BUNDLE))
    is_sharded = bool(trained and trained.large)
    previous_run: Evaluator | None = None
    if trained and is_sharded:
        evaluator = plan.evaluator(trained)
    elif hosts.rank:
        return {}
    else:
        del trained  # and with it the training state
        evaluator = load_exported().evaluator(setup.dataset.content, plan.data)
        if setup.source:
            earlier = predictor_of(setup.source.bundle)
            previous_run = earlier.evaluator(setup.dataset.content, plan.data)
    validation = plan.validation_scores(evaluator)
    results = evaluate(evaluator, plan.split, validation=validation, previous_run=previous_run)
    if hosts.rank:
        return {}
    if setup.source:
        results.scores["protocol"] |= setup.source.protocol
    metrics = {"format": FORMAT, "model": setup.spec.name, "data": setup.dataset.summary}
    if setup.test_file:
        metrics["test_data"] = setup.test_file.summary
    metrics |= {**results.scores, "train": {**progress, "processes": hosts.count}}
    report = page.render(
        metrics,
        job.record["settings"],
        [*plan.notes, *plan.initial.notes],
        page.Curves(record.losses, record.scores, stepper.steps_per_epoch if stepper else 1),
        plan.main_metric,
        plan.report_sections(results, load_exported, is_sharded),
    )
    run.files.write(findings.CASES, findings.cases_bytes(results.cases))
    if results.horizon_cases is not None:
        run.files.write(lists.FILE, findings.cases_bytes(results.horizon_cases))
    run.files.write(page.FILE, report)
    if not plan.train.refit:
        log.info(f"The report is {run.files}/{page.FILE}.")
    return metrics


def _refit(
    job: TrainingJob,
    selection: RunFolder,
    hardware: HardwareConfig,
    epochs: float,
    run: RunFolder,
    stop: StopRequest,
) -> dict[str, Any]:
    is_finished_here = selection.keeps and selection.files.has(METRICS)
    manifest = json.loads(selection.files.read(f"{BUNDLE}/{MANIFEST}")) if is_finished_here else {}
    manifest = next(filter(None, run.hosts.gather("the refit", manifest)))
    if job.plan.catches_up and _has_always_been_shared(selection):
        log.info("Training on the held-out events too, so that the served model knows the latest.")
        job = job.on_everything(manifest, SourceRun(str(selection.files)))
        epochs = job.plan.train.epochs or epochs
    else:
        log.info("Refitting on all rows, for as many epochs as validated best.")
        job = job.on_everything(manifest, None)
    for line in job.plan.initial.notes:
        log.info(line)
    stepper = _make_stepper(job.plan, hardware, run, False)
    steps = max(round(epochs * stepper.steps_per_epoch), 1) if stepper else 0
    trained, _, progress = _learn(job, stepper, run, stop, steps)
    _export(job, trained, run, refitted=True)
    return progress


def _has_always_been_shared(selection: RunFolder) -> bool:
    """To go on from the selected model, every host must be able to read it. A refit that had to
    begin afresh must resume as such, on any hosts."""
    if selection.keeps and len(set(selection.keepers)) > 1:
        selection.files.write(_UNSHARED, b"")
    return not any(selection.hosts.gather("choosing the refit", selection.files.has(_UNSHARED)))


def _make_stepper(
    plan: TrainingPlan, hardware: HardwareConfig, run: RunFolder, profiled: bool
) -> Stepper | None:
    """None for a model without gradients."""
    if plan.objective is None:
        if profiled:
            raise RecpodError("This model only counts, so it has no step to profile.")
        return None
    if hardware.embedding == "disk":  # the run's own folder is not made yet
        beside = next(folder for folder in run.files.local.absolute().parents if folder.is_dir())
        hardware = with_defaults(hardware, table_folder=str(beside))
    devices, initial = Devices(run.hosts, hardware=hardware), plan.initial
    stepper = Stepper(plan.objective, plan.train, hardware, initial.starts, devices, initial.dense)
    if devices.platform != "cpu":
        log.info(f"Compiling for {devices.accelerator}.")
        heads = plan.setup.spec.attention_heads(plan.model)
        if heads and stepper.target.attention == "kernel":
            verify_kernel(stepper.target, *heads, stepper.hardware.precision)
    stepper.fit_memory()
    if stepper.choice.remat or stepper.choice.options:  # only compiling shows a mistake in them
        stepper.compiled()
    return stepper


def _learn(
    job: TrainingJob,
    stepper: Stepper | None,
    run: RunFolder,
    stop: StopRequest,
    steps: int | None = None,
    review: Review | None = None,
) -> tuple[TrainedModel | None, LoopRecord, dict[str, Any]]:
    """With `steps`, just so many, and no validation."""
    plan, trained, record, resumed_from = job.plan, None, LoopRecord(), 0
    if stepper:
        if steps:
            length = f"{steps:,}"
        else:
            length = (
                f"at most {counted(plan.train.epochs or 0, 'epoch')} of {stepper.steps_per_epoch:,}"
            )
            if stepper.devices.platform != "cpu" or not stepper.is_as_usual:
                for line in stepper.describe():
                    log.info(line)
        log.info(f"Training {job.record['model']} on {stepper.devices.kind}: {length} steps.")
        validate = steps or plan.validate
        state, record, resumed_from = fit(stepper, validate, plan.train, run, stop, review)
        trained = stepper.trained(state)
    plan.complete(trained)
    progress = {
        "seconds": record.seconds,
        "examples_per_second": record.examples / record.step_seconds if record.examples else 0.0,
        "resumed_from_step": resumed_from,
        "steps": record.step,
        "best_step": record.best_step,
    }
    return trained, record, progress


def _export(job: TrainingJob, trained: TrainedModel | None, run: RunFolder, refitted: bool) -> None:
    """The first host writes, a part of a table at a time, and the others give it their rows."""
    plan, record = job
    hosts, files, setup = run.hosts, run.files, plan.setup
    if hosts.rank:
        while hosts.gather("the export")[0]:
            if trained:
                trained.read({})
        return
    contents = plan.contents(trained)

    def read(rows: Mapping[str, np.ndarray]) -> Mapping[str, np.ndarray]:
        hosts.gather("the export", True)
        return contents.read(rows)

    description = {
        "task": setup.spec.task,
        "model": record["model"],
        "config": record["settings"]["model"],
        "data": record["settings"]["data"],
        "columns": setup.dataset.roles.describe(),
        "source_columns": setup.dataset.columns,
        "fingerprint": record["fingerprint"],
        "refitted": refitted,
        "warm_start": record["settings"]["pretrained"].get("warm_start"),
        "test_file": record["settings"]["test_file"]["fingerprint"],
        "created": int(time.time()),
        **contents.description,
    }
    run.check_held()
    run.remove_bundle()
    write_bundle(files.local / BUNDLE, replace(contents, description=description, read=read))
    hosts.gather("the export", False)
    run_files = plan.write_run_files(files.local)
    heldout.write(files.local, plan.heldout)
    if gate_cases := plan.gate_cases():
        heldout.write(files.local, gate_cases, heldout.GATE_FILE)
        run_files.append(heldout.GATE_FILE)
    files.write(WARM_STATE, safetensors.numpy.save(plan.warm_state(trained)))
    for name in (BUNDLE, *run_files, heldout.FILE):
        files.publish(name)
