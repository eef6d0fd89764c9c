"""One host of a large pod, rehearsed without the others."""

import pytest

from pocketpod import cli
from tests import support


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--as-host 1", "--as-host=1 needs the mode dry"),
        ("--mode dry --as-host 4", "the last host of v5e:4x4 is host 3"),
        ("--mode dry --as-host=-1", "a whole number from 0 on"),
        ("--mode dry --as-host first", "a whole number from 0 on"),
        ("--mode dry --as-host 1 --hosts 4", "Leave one out"),
    ],
)
def test_flags_that_cannot_work_are_refused(capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["run", "--topology", "v5e:4x4", *flags.split(), __file__])
    assert message in capsys.readouterr().err


def test_the_cases_of_one_host():
    result = support.python(
        *("-m", "pocketpod", "run", "--topology=v5p:8x16x16", "--mode=dry", "--as-host=5"),
        *("-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "tests/on_hosts/alone.py"),
        *("-p", "tests.on_hosts.initialized", "--capture=no"),
        cwd=support.ROOT,
        JAX_PLATFORMS=None,
        PYTEST_ADDOPTS=None,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "This is host 5 of 512, without the others." in result.stderr


def test_configure_makes_a_process_host_0_without_jax_distributed():
    code = """
        import jax, pocketpod
        from jax.experimental import multihost_utils
        pocketpod.configure("v5e:4x4", slices=2, mode="dry", as_host=0)
        multihost_utils.sync_global_devices("here")
        print(jax.process_index(), jax.process_count(), multihost_utils.broadcast_one_to_all(7))
    """
    assert support.python("-c", f"if True:{code}").stdout == "0 8 7\n"
