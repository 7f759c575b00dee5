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
    ours = secrets.token_bytes(_NONCE_BYTES)
    connection.sendall(ours)
    theirs = _receive(connection, _NONCE_BYTES)
    nonces = ours + theirs if as_hub else theirs + ours
    key = secret.encode(errors="surrogateescape")
    host_proof = hmac.digest(key, b"host" + nonces, "sha256")
    hub_proof = hmac.digest(key, b"hub" + nonces, "sha256")
    if not as_hub:
        connection.sendall(host_proof)
        return hmac.compare_digest(_receive(connection, _PROOF_BYTES), hub_proof)
    is_proven = hmac.compare_digest(_receive(connection, _PROOF_BYTES), host_proof)
    connection.sendall(hub_proof if is_proven else bytes(_PROOF_BYTES))
    return is_proven


def _receive(connection: socket.socket, count: int) -> bytes:
    received = b""
    while len(received) < count:
        piece = connection.recv(count - len(received))
        if not piece:
            raise ConnectionError("the connection was closed")
        received += piece
    return received
