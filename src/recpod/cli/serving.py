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


TokenFile = Annotated[
    Path | None, _file("Read the inference token from this file instead of RECPOD_TOKEN.")
]


def export(
    run: options.Run,
    to: Annotated[Path, Option(metavar="REPOSITORY", help="The model repository's folder.")],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The model's name in the repository.")
    ],
    form: Annotated[
        Literal["recpod", "triton", "onnx"],
        Option(
            "--format",
            help="The format to write. Triton can serve `triton` too, and `onnx` holds the "
            "dense part of the model.",
        ),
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
        bool,
        Option(
            "--force",
            help="Export even if the model is worse, or its inputs or outputs have changed.",
        ),
    ] = False,
) -> None:
    """Export a run's model to a model repository.

    The model becomes the repository's next numbered version.
    """
    with on_sigterm(lambda: sys.exit(128 + signal.SIGTERM)):  # so that its draft is deleted
        version = api.export(
            run, to, name, format=form, quantize=quantize, index=index, delta=delta, force=force
        )
    print(version)


def serve(
    path: Annotated[
        Path,
        Argument(
            metavar="RUN|REPOSITORY", help="A run, a bundle, a model repository or an HPS config."
        ),
    ],
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="The name to serve a run under, or the one model to serve from a repository.",
        ),
    ] = None,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    http_port: Annotated[
        int, Option(metavar="P", help="The HTTP port. 0 picks a free port.")
    ] = 8000,
    grpc_port: Annotated[
        int | None,
        Option(
            metavar="P",
            help="The gRPC port. The default is 8001 if HTTP is on 8000, and otherwise a free "
            "port.",
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        Option(
            metavar="P",
            help="A separate port for metrics. The default is 8002 if HTTP is on 8000. The "
            "HTTP port always has /metrics too.",
        ),
    ] = None,
    model_control_mode: Annotated[
        Literal["none", "explicit", "poll"],
        Option(
            help="When models load: at the start (none), on request (explicit), or whenever "
            "the repository changes (poll)."
        ),
    ] = "none",
    load_model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="A model to load at the start in explicit mode, or * for all. Repeatable.",
        ),
    ] = None,
    poll_seconds: Annotated[
        float,
        Option(
            "--poll-seconds",
            "--repository-poll-secs",
            metavar="S",
            help="The seconds between checks of the repository in poll mode.",
        ),
    ] = 2.0,
    workers: Annotated[
        int,
        Option(
            metavar="N", help="The number of worker processes. They share the embedding tables."
        ),
    ] = 1,
    deadline: Annotated[
        float,
        Option(metavar="S", help="The deadline in seconds for a request that sets no timeout."),
    ] = 5.0,
    max_queue: Annotated[
        int,
        Option(metavar="N", help="The most requests that may wait for one model in one worker."),
    ] = 4096,
    cache: store.Cache = None,
    ram: store.Ram = None,
    ram_size: store.RamSize = None,
    backend_config: Annotated[
        str | None,
        Option(metavar="hps,ps=FILE", help="The HPS config for models that use the hps back end."),
    ] = None,
    token_file: TokenFile = None,
    admin_token_file: Annotated[
        Path | None, _file("Read the admin token from this file instead of RECPOD_ADMIN_TOKEN.")
    ] = None,
    tls_cert: Annotated[
        Path | None, _file("Serve over TLS with this PEM certificate chain.")
    ] = None,
    tls_key: Annotated[Path | None, _file("The private key of --tls-cert.")] = None,
    tls_client_ca: Annotated[
        Path | None, _file("Admit only clients whose certificate this authority has signed.")
    ] = None,
    request_log: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Log requests and replies to this folder, as Parquet."),
    ] = None,
    log_share: Annotated[
        float, Option(metavar="X", help="The share of requests to log, from 0 to 1.")
    ] = 1.0,
    histories: Annotated[
        str | None,
        Option(
            metavar="FILE|URL", help="Where to keep users' events: a SQLite file or a Redis URL."
        ),
    ] = None,
    history_length: options.HistoryLength = api.HISTORY_LENGTH,
    history_age: Annotated[
        str | None,
        Option(metavar="TIME", help="Delete events that are older than this, such as 90d."),
    ] = None,
) -> None:
    """Serve models over HTTP and gRPC.

    The server speaks plain JSON and the Open Inference Protocol, which Triton's clients use.
    """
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
        str | None,
        Option("--name", metavar="NAME", help="The model to check, if the server has several."),
    ] = None,
    version: Annotated[
        int | None,
        Option(metavar="N", help="The version to check. The default is the newest that is served."),
    ] = None,
    cases: Annotated[
        Path | None,
        Option(
            metavar="FOLDER",
            help="Take the cases from another run or from a model's request log. With a log "
            "and no --url, the logged replies are checked.",
        ),
    ] = None,
    rows: Annotated[int, Option(metavar="N", help="The most cases to replay.")] = 1000,
    tolerance: Annotated[float, Option(metavar="X", help="How much a score may differ.")] = 1e-4,
    min_recall: Annotated[
        float,
        Option(metavar="X", help="The share of the run's best items that the server must return."),
    ] = 1.0,
    token_file: TokenFile = None,
    tls_ca: Annotated[
        Path | None, _file("Trust this certificate when connecting to the server.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Check that a server gives the same scores as a run.

    It replays held-out cases, and exits with status 1 if the scores differ.
    """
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
    keep: Annotated[int, Option(metavar="N", help="How many versions of each model to keep.")] = 3,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="Prune only this model.")
    ] = None,
) -> None:
    """Delete old model versions that are not in use."""
    removed = api.prune(repository, keep=keep, name=name)
    print("\n".join(f"Deleted {path}." for path in removed) or "No version was deleted.")


def _token(file: Path | None) -> str | None:
    return None if file is None else decode_text_file(file.expanduser().read_bytes(), "replace")
