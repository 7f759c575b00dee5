"""The commands that take a trained model to traffic."""

import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option
from typer.models import OptionInfo

from recpod import api
from recpod.cli import options, output, store
from recpod.config import decode_text_file
from recpod.errors import RecpodError, quote
from recpod.messages import showing_logs
from recpod.sigterm import exiting_on_sigterm, on_sigterm


def _file(description: str) -> OptionInfo:
    return Option(metavar="FILE", help=description, show_default=False)


TokenFile = Annotated[Path | None, _file("The token for inference, in place of RECPOD_TOKEN.")]


def export(
    run: options.Run,
    to: Annotated[Path, Option(metavar="REPOSITORY", help="The model repository's folder.")],
    name: Annotated[str, Option("--name", metavar="NAME", help="The model's name there.")],
    form: Annotated[
        Literal["recpod", "triton", "onnx"],
        Option("--format", help="For recpod; for Triton too; or the dense part as ONNX."),
    ] = "recpod",
    quantize: Annotated[
        Literal["int8"] | None, Option(help="Store the tables' rows in this type.")
    ] = None,
    index: Annotated[
        bool, Option("--index", help="Add an approximate index of the items.")
    ] = False,
    delta: Annotated[
        bool, Option("--delta", help="Write only the rows that differ from the latest version.")
    ] = False,
    force: Annotated[
        bool, Option("--force", help="Accept a worse model, or other inputs or outputs.")
    ] = False,
) -> None:
    """Write a run's model into a repository as the next numbered version."""
    with on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)):  # so that its draft is deleted
        version = api.export(
            run, to, name, format=form, quantize=quantize, index=index, delta=delta, force=force
        )
    print(version)


def serve(
    path: Annotated[
        Path,
        Argument(metavar="RUN|REPOSITORY", help="What to serve. It can also be an HPS config."),
    ],
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="A run's model name, or one model of a repository."),
    ] = None,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[int, Option(metavar="P", help="0 takes a free port.")] = 8000,
    grpc_port: Annotated[
        int | None, Option(metavar="P", help="8001 beside HTTP on 8000, and else a free port.")
    ] = None,
    metrics_port: Annotated[
        int | None, Option(metavar="P", help="8002 beside HTTP on 8000. HTTP has /metrics too.")
    ] = None,
    model_control_mode: Annotated[
        Literal["none", "explicit", "poll"],
        Option(help="Load at the start, when asked, or whenever the repository changes."),
    ] = "none",
    load_model: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Load it at the start, or * for all. Repeatable."),
    ] = None,
    poll_seconds: Annotated[
        float,
        Option(
            "--poll-seconds", "--repository-poll-secs", metavar="S", help="The time between polls."
        ),
    ] = 2.0,
    workers: Annotated[int, Option(metavar="N", help="Processes, which share the tables.")] = 1,
    deadline: Annotated[
        float, Option(metavar="S", help="The time for a request that sets no timeout.")
    ] = 5.0,
    max_queue: Annotated[
        int, Option(metavar="N", help="The most that may wait, for each model and worker.")
    ] = 4096,
    cache: store.Cache = None,
    ram: store.Ram = None,
    ram_size: store.RamSize = None,
    backend_config: Annotated[
        str | None, Option(metavar="hps,ps=FILE", help="The config of the hps back end.")
    ] = None,
    token_file: TokenFile = None,
    admin_token_file: Annotated[
        Path | None, _file("The token for the admin routes, in place of RECPOD_ADMIN_TOKEN.")
    ] = None,
    tls_cert: Annotated[Path | None, _file("The certificate's chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, _file("Its key.")] = None,
    tls_client_ca: Annotated[Path | None, _file("Admit only clients that this has signed.")] = None,
    request_log: Annotated[
        Path | None, Option(metavar="FOLDER", help="Write requests and replies here, as Parquet.")
    ] = None,
    log_share: Annotated[
        float, Option(metavar="X", help="The share of the requests to log.")
    ] = 1.0,
    histories: Annotated[
        str | None,
        Option(metavar="FILE|URL", help="Where users' events are kept: SQLite, or redis://..."),
    ] = None,
    history_length: options.HistoryLength = api.HISTORY_LENGTH,
    history_age: Annotated[
        str | None, Option(metavar="TIME", help="Delete events that are older, such as 90d.")
    ] = None,
) -> None:
    """Serve over HTTP and gRPC with the Open Inference Protocol, which Triton's clients speak."""
    if backend_config is not None and not backend_config.startswith("hps,ps="):
        raise RecpodError(f"--backend-config takes hps,ps=FILE, not {quote(backend_config)}.")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it logs each client that fails a handshake
    from recpod.serving.runtime import process_setup

    process_setup.tune_process()
    with (
        exiting_on_sigterm(),
        showing_logs(),
        api.serve(
            path,
            name=name,
            host=host,
            http_port=http_port,
            grpc_port=grpc_port,
            metrics_port=metrics_port,
            model_control_mode=model_control_mode,
            load_models=load_model or (),
            poll_seconds=poll_seconds,
            workers=workers,
            deadline=deadline,
            max_queue=max_queue,
            tiers=store.tiers_of(cache, ram, ram_size),
            hps_config=backend_config and backend_config.removeprefix("hps,ps="),
            token=_token(token_file),
            admin_token=_token(admin_token_file),
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            request_log=request_log,
            log_share=log_share,
            histories=histories,
            history_length=history_length,
            history_age=history_age,
        ) as server,
    ):
        process_setup.settle()
        server.wait()


def verify(
    run: options.Run,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help="The server's HTTP address.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The model, if the server has several.")
    ] = None,
    version: Annotated[
        int | None, Option(metavar="N", help="By default the newest served.")
    ] = None,
    cases: Annotated[
        Path | None,
        Option(
            metavar="FOLDER", help="Another run, or a model's request log, which needs no --url."
        ),
    ] = None,
    rows: Annotated[int, Option(metavar="N", help="The most cases to replay.")] = 1000,
    tolerance: Annotated[float, Option(metavar="X", help="How much a score may differ.")] = 1e-4,
    min_recall: Annotated[
        float, Option(metavar="X", help="The share of the best items that must be found.")
    ] = 1.0,
    token_file: TokenFile = None,
    tls_ca: Annotated[Path | None, _file("Trust this certificate.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compare a server's scores on held-out cases with the run's. Exits 1 if they differ."""
    result = api.verify(
        run,
        url,
        name=name,
        version=version,
        cases=cases,
        rows=rows,
        tolerance=tolerance,
        min_recall=min_recall,
        token=_token(token_file),
        tls_ca=tls_ca,
    )
    output.show(result, output.verification, as_json)
    raise typer.Exit(0 if result["passed"] else 1)


def prune(
    repository: Annotated[Path, Argument(metavar="REPOSITORY", help="The repository's folder.")],
    keep: Annotated[int, Option(metavar="N", help="How many versions of each model stay.")] = 3,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="Only this model.")] = None,
) -> None:
    """Delete old versions, but none that is in use."""
    removed = api.prune(repository, keep=keep, name=name)
    print("\n".join(f"Deleted {path}." for path in removed) or "No version was deleted.")


def _token(file: Path | None) -> str | None:
    return None if file is None else decode_text_file(file.expanduser().read_bytes(), "replace")
