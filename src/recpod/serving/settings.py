"""What a server was asked to do, and its fixed limits."""

import ipaddress
import math
import os
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from recpod.errors import RecpodError, quote, suggest
from recpod.store.settings import Tiers

MAX_HELD = 1 << 30
"""Bytes of all the requests in one worker."""
LARGE_BODY = 1 << 18
"""Bytes, above which a request is read, or a reply written, off the event loop."""
DRAIN_SECONDS = 30
LOAD_SECONDS = 3600
MODES = ("none", "explicit", "poll")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`recpod.serve` describes each. `host` is numeric."""

    host: str
    http_port: int
    grpc_port: int
    metrics_port: int | None
    model_control_mode: Literal["none", "explicit", "poll"]
    load_models: tuple[str, ...]
    poll_seconds: float
    workers: int
    deadline: float
    max_queue: int
    tiers: Tiers
    hps_config: Path | None
    token: str | None = field(repr=False)
    admin_token: str | None = field(repr=False)
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_ca: Path | None
    request_log: Path | None
    log_share: float

    def __post_init__(self) -> None:
        for name, low, high in (
            *((f"{kind}_port", 0, 65535) for kind in ("http", "grpc", "metrics")),
            ("poll_seconds", 0.01, 86400),
            ("workers", 1, 1024),
            ("deadline", 0.001, 86400),
            ("max_queue", 1, math.inf),
            ("log_share", 0, 1),
        ):
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise RecpodError(f"{_flag(name)} must be from {low} to {high}, not {value}.")
        if (mode := self.model_control_mode) not in MODES:
            raise RecpodError(f"Unknown control mode {quote(mode)}. {suggest(str(mode), MODES)}")
        if self.load_models and mode != "explicit":
            raise RecpodError("--load-model goes with --model-control-mode explicit.")
        if self.workers > 1 and self.tiers.ram == "private" and self.tiers.ram_size is None:
            raise RecpodError(
                "With --workers, --ram private copies the tables for each. Use shared."
            )
        self._check_access()

    def _check_access(self) -> None:
        for token in (self.token, self.admin_token):
            if token is not None and not (token and all("!" <= each <= "~" for each in token)):
                raise RecpodError("A token is one or more ASCII characters, and has no spaces.")
        if self.admin_token is None and not ipaddress.ip_address(self.host).is_loopback:
            raise RecpodError(
                f"Other machines can reach {self.host}, so the admin routes need a token. Set "
                "RECPOD_ADMIN_TOKEN, or give --admin-token-file."
            )
        if (self.tls_cert is None) != (self.tls_key is None) or (
            self.tls_client_ca and not self.tls_key
        ):
            raise RecpodError("TLS needs both --tls-cert and --tls-key.")
        self.tls()

    def tls(self) -> ssl.SSLContext | None:
        if self.tls_cert is None:
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(self.tls_cert, self.tls_key, password="")
            if self.tls_client_ca:
                context.load_verify_locations(self.tls_client_ca)
                context.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            files = ", ".join(
                map(str, filter(None, (self.tls_cert, self.tls_key, self.tls_client_ca)))
            )
            raise RecpodError(f"Cannot load {files} as PEM files for TLS: {error}.") from None
        return context

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def numeric_host(host: str) -> str:
    """A name's IPv4 address, if it has one."""
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise RecpodError(f"--host {quote(host)} is not an address: {error}.") from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def token_from(given: str | None, variable: str) -> str | None:
    """An empty variable is an error later, since it is more likely a lost secret than a choice."""
    token = os.environ.get(variable) if given is None else given
    return token and token.strip()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
