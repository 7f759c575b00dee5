import shutil

import pytest

import recpod
from clients import send


class Shop:
    """A server of one model, by its plain routes."""

    def __init__(self, server, name="shop"):
        self.server, self._prefix = server, f"/v1/models/{name}/"

    def ask(self, route, body=None, status=200, **options):
        answered, reply = send(self.server, self._prefix + route, body, **options)
        assert answered == status, reply
        return reply

    def ids(self, route="recommend", **body):
        return [item["id"] for item in self.ask(route, body)["items"]]

    def tell(self, user, *items, **fields):
        return self.ask("events", {"events": [{"user": user, "item": i, **fields} for i in items]})

    def history(self, user):
        return [event["item"] for event in self.ask(f"users/{user}")["events"]]


@pytest.fixture(scope="session")
def shop_of():
    return Shop


@pytest.fixture(scope="module")
def run(tmp_path_factory, blended_run):
    """A copy, since a server writes its histories into the run."""
    return shutil.copytree(blended_run, tmp_path_factory.mktemp("live") / "shop")


@pytest.fixture(scope="module")
def shop(run):
    with recpod.serve(run, http_port=0) as server:
        yield Shop(server)
