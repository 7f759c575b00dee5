import json

import pytest

from recpod.checks import examination, machine, on_devices
from recpod.checks.finding import Finding
from recpod.hardware.child_process import Outcome
from samples import cli


def plug_in_a_tpu(root, *files):
    (slot := root / "sys/bus/pci/devices/0000:00:04.0").mkdir(parents=True)
    (slot / "vendor").write_text("0x1ae0\n")
    (slot / "device").write_text("0x006f\n")
    (root / "dev/vfio").mkdir(parents=True)
    for name in files:
        (root / "dev" / name).touch()


def failures(findings):
    return [
        result for result in findings if isinstance(result, Finding) and result.status == "failed"
    ]


@pytest.mark.slow
def test_the_command_checks_the_kernels_and_fails_for_a_folder_it_cannot_write(
    tmp_path, monkeypatch
):
    (tmp_path / "file").touch()
    monkeypatch.setenv("RECPOD_HOME", str(tmp_path / "file/home"))
    done = cli("doctor", "--json")
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    assert done.returncode == 1
    assert [name for name in checks if checks[name]["status"] != "ok"] == ["folders"]
    assert "Set RECPOD_HOME" in checks["folders"]["remedy"]
    assert {"versions", "devices", "attention in float32", "interaction"} <= set(checks)


@pytest.mark.parametrize(
    ("files", "missing", "allowed", "remedy"),
    [
        (["vfio/0"], "tpu", True, "pip install 'recpod[tpu]'"),
        ([], None, True, "--privileged"),
        (["vfio/0", "vfio/vfio"], None, False, "sudo chmod a+rw"),
        (["vfio/0", "vfio/1"], None, True, None),
    ],
)
def test_a_tpu_that_cannot_be_opened_gets_its_remedy(
    tmp_path, monkeypatch, files, missing, allowed, remedy
):
    assert machine.plugged_in(tmp_path) == {}
    plug_in_a_tpu(tmp_path, *files)
    monkeypatch.setattr(machine, "missing_extra", lambda platform: missing)
    monkeypatch.setattr(machine.os, "access", lambda *_: allowed)  # root may open anything
    (finding,) = machine.access(tmp_path, machine.plugged_in(tmp_path))
    assert finding.status == ("failed" if remedy else "ok")
    assert not remedy or remedy in finding.remedy


def test_a_version_that_jax_or_recpod_refuses_is_named(monkeypatch):
    assert not failures(machine.versions())
    real, odd = machine._version, {"flax": "0.1", "libtpu": "0.0.1"}
    monkeypatch.setattr(machine, "_version", lambda name: odd.get(name) or real(name))
    remedies = " ".join(finding.remedy for finding in failures(machine.versions()))
    assert "pip install 'flax" in remedies and "pip install 'libtpu==" in remedies


def test_an_idle_accelerator_and_a_wrong_kernel_fail(monkeypatch):
    monkeypatch.setattr(on_devices, "verify_kernel", lambda *_: 0.0)
    monkeypatch.setattr(on_devices, "interaction", lambda x: on_devices.plain_interaction(x) + 1)
    idle, wrong = failures(on_devices.findings(["gpu"]))
    assert "and not the gpu" in idle.detail and "JAX_PLATFORMS" in idle.remedy
    assert (wrong.name, wrong.detail) == ("interaction", "off by 1 from the plain path")


def test_a_check_that_ends_its_process_is_named(tmp_path, monkeypatch):
    results = ["devices", Finding("devices", "ok", "v6e-4"), "SparseCore"]
    monkeypatch.setattr(examination, "run_in_child", lambda *_: Outcome(results, "signal SIGABRT"))
    result = examination.examine(tmp_path)
    assert not result["passed"]
    assert result["checks"][-1] == {
        "name": "SparseCore",
        "status": "failed",
        "found": "signal SIGABRT",
        "remedy": "Report this with these lines.",
    }
