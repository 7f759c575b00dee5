"""What is sent to a host, and which of a host's files may be replaced or deleted."""

import json
import subprocess

import pytest

from recpod import RecpodError
from recpod.pod import Pod

PRIVATE = [".env", ".aws/credentials", "app/.env.local", "app/prod.env", "gcp-key.json", "id_rsa"]
PUBLIC = ["app/secrets.py", "app/monkey.json", "train.py"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def held(folder):
    files = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return {name: (folder / name).read_text() for name in files if not name.startswith(".recpod")}


@pytest.fixture
def there(project, tmp_path_factory):
    return tmp_path_factory.mktemp("there")


@pytest.mark.parametrize("git", [False, True])
def test_private_files_stay_at_home_unless_they_are_named_or_tracked(project, there, git, capsys):
    write(project, dict.fromkeys([*PRIVATE, *PUBLIC, ".python-version"], ""))
    if git:
        subprocess.run("git init -q && git add .python-version", shell=True, check=True)
    pod, sent = Pod(local=1, folder=str(there)), {*PUBLIC, *[".python-version"] * git}
    pod.sync(["app", "."])
    assert held(there).keys() == sent
    said = capsys.readouterr().err
    assert all(name.removesuffix("/credentials") in said for name in PRIVATE)
    pod.sync([".env"])
    assert " .env," not in capsys.readouterr().err
    pod.sync()
    assert held(there).keys() == {*sent, ".env"}


def test_a_version_that_sync_did_not_send_is_kept(project, there, capsys):
    names = ["sent", "edited", "data/theirs", "same"]
    write(project, dict.fromkeys(names, "1"))
    write(there, {"data/theirs": "their own", "same": "1"})
    (pod := Pod(local=1, folder=str(there))).sync()
    write(there, {"edited": "by the job"})
    write(project, dict.fromkeys(names, "22"))
    pod.sync()
    assert held(there) == dict.fromkeys(names, "22")
    kept = sorted((held(folder) for folder in (there / ".recpod-kept").iterdir()), key=list)
    assert kept == [{"data/theirs": "their own"}, {"edited": "by the job"}]
    assert capsys.readouterr().err.count(f"kept in {there}/.recpod-kept/") == 2


def test_only_old_jobs_that_recpod_wrote_are_cleared_away(project, monkeypatch):
    monkeypatch.setenv("RECPOD_HOME", str(project))
    ours = {f"20200101-{number:06}-abcd/0.json": '{"format": 1}' for number in range(3, 203)}
    others = {
        "2019/0.log": "the user's",
        "20200101-000001-abcd/notes.txt": "the user's",
        "20200101-000002-abcd/0.json": json.dumps({"format": 2}),
    }
    write(project / "jobs", ours | others)
    assert Pod(local=1).run(["true"]) == 0
    left = held(project / "jobs")
    assert left.items() >= others.items() and ours.keys() - left.keys() == {min(ours)}


def test_setup_does_not_clear_an_environment_that_it_did_not_make(there, project, monkeypatch):
    write(project, {"uv": "#!/bin/sh\nexit 1\n"})
    (project / "uv").chmod(0o755)
    monkeypatch.setenv("PATH", str(project), prepend=":")
    write(there, files := {".venv/pyvenv.cfg": "version = 3.8", ".venv/lib/patched.py": ""})
    with pytest.raises(RecpodError, match="replaces only one that it marked"):
        Pod(local=1, folder=str(there)).setup()
    assert held(there) == files
