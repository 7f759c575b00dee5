"""Against a stand-in for a broker that knows one thing: how to refuse a SASL login."""

import contextlib
import socketserver
import struct
import sys
import threading

import numpy as np
import pytest

from recpod import RecpodError
from recpod.cli.main import main
from recpod.store import Store
from recpod.store.store import open_config
from tables import hps_config

pytest.importorskip("confluent_kafka")
HANDSHAKE, VERSIONS, AUTHENTICATE = 17, 18, 36
UNSUPPORTED_VERSION, LOGIN_FAILED = 35, 58
REASON = "Authentication failed: Invalid username or password"
LOGIN = {"security.protocol": "SASL_PLAINTEXT", "sasl.mechanism": "PLAIN", "sasl.username": "ann"}


def text(value):
    return struct.pack(">h", len(value)) + value.encode()


class Refusing(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):
            while size := self.rfile.read(4):
                request = self.rfile.read(int.from_bytes(size, "big"))
                reply = request[4:8] + self.answer(*struct.unpack_from(">hh", request), request)
                self.wfile.write(struct.pack(">i", len(reply)) + reply)

    def answer(self, kind, version, request):
        if kind == VERSIONS:
            known = [(HANDSHAKE, 0, 1), (VERSIONS, 0, 0), (AUTHENTICATE, 0, 0)]
            head = struct.pack(">hi", UNSUPPORTED_VERSION if version else 0, len(known))
            return head + b"".join(struct.pack(">3h", *entry) for entry in known)
        if kind == HANDSHAKE:
            return struct.pack(">hi", 0, 1) + text("PLAIN")
        self.server.logins.add(tuple(request.split(b"\0")[-2:]))
        return struct.pack(">h", LOGIN_FAILED) + text(REASON) + bytes(4)


@pytest.fixture
def broker(monkeypatch):
    monkeypatch.setattr("recpod.store.hps.kafka.BROKER_SECONDS", 0.3)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Refusing) as server:
        server.daemon_threads, server.logins = True, set()
        server.url = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture
def update(tmp_path, monkeypatch, capsys):
    """Runs `recpod store update`, which must fail, and returns its error."""
    with Store(tmp_path / "s") as store:
        store.add("m/t", ([1], np.zeros((1, 2))))

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["recpod", "store", "update", f"{tmp_path}/s", *flags])
        with pytest.raises(SystemExit, match="2"):
            main()
        return capsys.readouterr().err

    return run


def test_the_command_sends_its_options_and_shows_the_brokers_reason(broker, update, tmp_path):
    file = tmp_path / "client.properties"
    file.write_text("# ours\n\nsasl.username=bob\nsasl.password = op=en\n")
    flags = [f"--kafka-option={name}={value}" for name, value in LOGIN.items()]
    error = update("--kafka", broker.url, f"--kafka-config={file}", *flags)
    assert "refused the login" in error and REASON in error and "op=en" not in error
    assert broker.logins == {(b"ann", b"op=en")}


def test_an_hps_config_can_hold_the_options(broker, tmp_path):
    source = {"type": "kafka", "brokers": broker.url, "options": LOGIN | {"sasl.password": "x"}}
    config = hps_config(tmp_path, [([1], np.zeros((1, 2)))], top={"update_source": source})
    with Store.from_hps(config) as store, pytest.raises(RecpodError, match="Kafka at"):
        store.feeds[0].catch_up()
    assert broker.logins == {(b"ann", b"x")}
    with open_config(config, warm=False) as store, pytest.raises(RecpodError, match="the login"):
        store.follow(broker.url, options={"sasl.password": "y"})
    assert (b"ann", b"y") in broker.logins


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--kafka-option=hunter2", "is not like NAME=VALUE"),
        ("--kafka-option=sasl.pasword=hunter2", 'property: "sasl.pasword"'),
        ("--kafka-config=absent.properties", "Cannot read absent.properties"),
    ],
)
def test_a_wrong_option_is_named_without_its_value(broker, update, flag, message):
    error = update("--kafka", broker.url, flag)
    assert message in error and "hunter2" not in error
