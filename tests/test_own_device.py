"""On JAX's own device, against the plain path. `make test-gpu` makes that an NVIDIA GPU."""

import os

import jax
import pytest
from hypothesis import example, given, settings

import recpod
from recpod.distributed.devices import Devices
from recpod.hardware.rules import choose
from recpod.hardware.settings import HardwareConfig
from recpod.ops.attention_check import TOLERANCE, made_up, target_error
from recpod.ops.target import Target
from samples import SMALL_HSTU, attention_cases, cli, shop_log, shop_rows

pytestmark = pytest.mark.gpu


def test_jax_has_the_device_that_was_asked_for():
    asked = os.environ["JAX_PLATFORMS"].split(",")[0]
    assert jax.default_backend() == {"cuda": "gpu"}.get(asked, asked)


def test_the_doctor_passes():
    done = cli("doctor")
    assert done.returncode == 0, done.stdout + done.stderr


@settings(max_examples=12)
@given(attention_cases(700))
@example(((1, 2048, 4, 128), "bfloat16", True, 0.001))
def test_the_rules_attention_equals_the_reference(case):
    shape, precision, timed, cuts = case
    devices = Devices()
    way = choose(devices.accelerator, HardwareConfig()).settings.attention
    inputs = made_up(shape, jax.numpy.dtype(precision), timed, cuts)
    assert target_error(Target(devices.platform, way), *inputs) < TOLERANCE[precision]


@pytest.mark.parametrize(
    ("data", "small", "metric"), [(shop_log, SMALL_HSTU, "ndcg@10"), (shop_rows, {}, "auc")]
)
def test_bfloat16_scores_within_the_interval_of_plain_float32(tmp_path, data, small, metric):
    plain = {"hardware.precision": "float32", "hardware.attention": "plain"}
    wanted, reduced = (
        recpod.train(data(), tmp_path / str(run), epochs=8, settings=small | hardware)
        for run, hardware in enumerate([plain, {"hardware.precision": "bfloat16"}])
    )
    low, high = wanted["intervals"]["validation"][metric]
    assert low < reduced["validation"][metric] < high
    weakest = min(baseline[metric] for baseline in reduced["baselines"].values())
    assert reduced["test"][metric] > weakest
