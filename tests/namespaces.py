"""Machines for tests, as network namespaces."""

import os
import shutil
import subprocess
import sys

import pytest


def ip(command):
    return subprocess.run(["ip", *command.split()], capture_output=True, check=False).returncode


@pytest.fixture
def two_namespaces():
    """Yields a Python command for each of two namespaces, which only a veth pair connects."""
    names = [f"pocketpod-{os.getpid()}-{i}" for i in (1, 2)]
    try:
        commands = [f"netns add {name}" for name in names]
        commands.append(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for i, name in enumerate(names, 1):
            commands += [
                f"-n {name} addr add 10.9.0.{i}/24 dev wire",
                f"-n {name} link set wire up",
                f"-n {name} link set lo up",
            ]
        if not shutil.which("ip") or any(map(ip, commands)):
            pytest.skip("Network namespaces cannot be made here.")
        yield [["ip", "netns", "exec", name, sys.executable] for name in names]
    finally:
        for name in names if shutil.which("ip") else ():
            ip(f"netns delete {name}")
