"""Who may ask what. The same rules hold on every protocol."""

import hmac

from recpod.inference.refusal import RefusedError
from recpod.serving.settings import Settings

OPEN, INFERENCE, USERS, ADMIN = range(4)


def authorize(settings: Settings, level: int, authorization: bytes | None) -> None:
    """The admin token opens every route. Without one, the admin routes take the other token.

    Where other machines can reach the server, users' data always needs one of the two.
    """
    needed = (settings.admin_token or settings.token) if level == ADMIN else settings.token
    if level == USERS and not settings.is_on_loopback:
        needed = needed or settings.admin_token
    if level == OPEN or needed is None:
        return
    scheme, _, credential = (authorization or b"").strip().partition(b" ")

    def holds(token: str | None) -> bool:
        same = token is not None and hmac.compare_digest(credential.strip(), token.encode())
        return same and scheme.lower() == b"bearer"

    if holds(needed) or holds(settings.admin_token):
        return
    if holds(settings.token):
        raise RefusedError(403, "This route needs the admin token.")
    raise RefusedError(401, "This route needs a valid token, as `Authorization: Bearer TOKEN`.")
