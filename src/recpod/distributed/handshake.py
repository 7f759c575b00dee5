"""How both ends of a connection prove that they know the job's secret, without sending it."""

import hmac
import secrets
import socket

_NONCE_BYTES = _PROOF_BYTES = 32


def new_secret() -> str:
    return secrets.token_hex(32)


def authenticate(connection: socket.socket, secret: str, *, as_hub: bool) -> bool:
    """Whether the other end knows `secret`. A stranger is read no further than a few bytes.

    The host proves it first, so the hub gives a stranger nothing to try guesses against.
    """
    connection.sendall(ours := secrets.token_bytes(_NONCE_BYTES))
    theirs = _receive(connection, _NONCE_BYTES)
    nonces = ours + theirs if as_hub else theirs + ours
    key = secret.encode(errors="surrogateescape")
    of_host, of_hub = (hmac.digest(key, role + nonces, "sha256") for role in (b"host", b"hub"))
    if not as_hub:
        connection.sendall(of_host)
        return hmac.compare_digest(_receive(connection, _PROOF_BYTES), of_hub)
    known = hmac.compare_digest(_receive(connection, _PROOF_BYTES), of_host)
    connection.sendall(of_hub if known else bytes(_PROOF_BYTES))
    return known


def _receive(connection: socket.socket, count: int) -> bytes:
    received = b""
    while len(received) < count:
        if not (piece := connection.recv(count - len(received))):
            raise ConnectionError("the connection was closed")
        received += piece
    return received
