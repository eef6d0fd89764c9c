"""Colocated Python in one process."""

import jax
import pytest
from jax.experimental import colocated_python, topologies

from tests.on_hosts.colocated import *  # noqa: F403
from tests.support import failure_of, output_of

COUNT = """
    import jax
    from jax.experimental.colocated_python import colocated_cpu_devices
    print(len(set(colocated_cpu_devices(jax.devices()))))
"""


def test_no_setting_is_needed_up_to_64_devices():
    assert output_of(COUNT, POCKETPOD_TOPOLOGY="v5e:8x8") == "64"


def test_above_that_the_message_says_what_to_set():
    assert "Set JAX_NUM_CPU_DEVICES=128" in failure_of(COUNT, POCKETPOD_TOPOLOGY="v5e:8x16")
    assert output_of(COUNT, POCKETPOD_TOPOLOGY="v5e:8x16", JAX_NUM_CPU_DEVICES="128") == "128"


def test_xlas_flag_for_the_number_of_cpu_devices_is_kept():
    failure = failure_of(COUNT, XLA_FLAGS="--xla_force_host_platform_device_count=3")
    assert "8 pod devices, and there are 3" in failure


def test_compile_only_devices_have_none():
    jax.devices()
    with pytest.raises(ValueError, match="compile-only"):
        colocated_python.colocated_cpu_devices(topologies.get_topology_desc("v5e:2x2").devices)
