"""What a server was asked to do, and its fixed limits."""

import functools
import ipaddress
import math
import os
import re
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from recpod.errors import RecpodError, quote, suggest
from recpod.inference.limits import MAX_LENGTH
from recpod.store.settings import Tiers

MAX_HELD = 1 << 30
"""Bytes of all the requests in one worker."""
LARGE_BODY = 1 << 18
"""Bytes, above which a request is read, or a reply written, off the event loop."""
DRAIN_SECONDS = 30
LOAD_SECONDS = 3600
MODES = ("none", "explicit", "poll")
_RANGES = {
    "http_port": (0, 65535),
    "grpc_port": (0, 65535),
    "metrics_port": (0, 65535),
    "poll_seconds": (0.01, 86400),
    "workers": (1, 1024),
    "deadline": (0.001, 86400),
    "max_queue": (1, math.inf),
    "log_share": (0, 1),
    "history_length": (1, MAX_LENGTH),
}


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
    histories: str | None = field(repr=False)
    """A file or a URL, which may hold a password."""
    history_length: int
    history_age: int | None
    """Seconds."""
    run: Path | None = None
    """The run that is served, if it is one. The server fills it in."""

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                raise RecpodError(f"{_flag(name)} must be from {low} to {high}, not {value}.")
        mode = self.model_control_mode
        if mode not in MODES:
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
            if token is not None and not re.fullmatch("[!-~]+", token):
                raise RecpodError("A token is one or more ASCII characters, and has no spaces.")
        if self.admin_token is None and not self.is_on_loopback:
            raise RecpodError(
                f"Other machines can reach {self.host}, so the admin routes need a token. Set "
                "RECPOD_ADMIN_TOKEN, or give --admin-token-file."
            )
        if (self.tls_cert is None) != (self.tls_key is None) or (
            self.tls_client_ca and not self.tls_key
        ):
            raise RecpodError("TLS needs both --tls-cert and --tls-key.")
        self.tls()

    @functools.cached_property
    def is_on_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback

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
            paths = self.tls_cert, self.tls_key, self.tls_client_ca
            files = ", ".join(str(path) for path in paths if path)
            raise RecpodError(f"Cannot load {files} as PEM files for TLS: {error}.") from None
        return context

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


def numeric_host(host: str) -> str:
    """A name's address. IPv4 is preferred."""
    try:
        entries = socket.getaddrinfo(host or "0.0.0.0", 0, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise RecpodError(f"--host {quote(host)} is not an address: {error}.") from None
    addresses = [(family, address[0]) for family, *_, address in entries]
    ipv4 = [address for family, address in addresses if family == socket.AF_INET]
    return str(ipv4[0] if ipv4 else addresses[0][1])


def token_from(argument: str | None, variable: str) -> str | None:
    """The argument, or else the environment's variable.

    An empty one is kept, and refused later: it is more likely a lost secret than a choice.
    """
    token = os.environ.get(variable) if argument is None else argument
    return token and token.strip()


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
