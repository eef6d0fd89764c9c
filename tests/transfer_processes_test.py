"""pocketpod.transfer between real processes."""

import contextlib
import os
import signal
import textwrap

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pocketpod import transfer
from tests import support
from tests.support import mesh_on, output_of, structs_like

VALUES = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)
PRELUDE = """
import os, sys, jax, numpy as np
from pocketpod import transfer
values = np.arange(1 << 20, dtype=np.int32).reshape(1024, 1024)
def start(*arguments):
    return transfer.start_transfer_server(jax.local_devices()[0].client, *arguments)
def on_all(*spec):
    return jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P(*spec))
"""
SENDER = (
    PRELUDE
    + """
server = start(*sys.argv[1:])
for uuid in range(3):
    server.await_pull(uuid, jax.device_put(values, on_all(None, "x")) + uuid)
print(server.address(), flush=True)
server.wait_until_pulled(2, timeout=200)
"""
)


@pytest.fixture(scope="module")
def server():
    with transfer.start_transfer_server(jax.devices()[0].client) as server:
        yield server


@contextlib.contextmanager
def running(code, *arguments, **variables):
    with support.start("-c", code, *arguments, **variables) as process:
        try:
            yield process
        finally:
            process.kill()


def by_rows():
    return structs_like(VALUES, lambda _: NamedSharding(mesh_on(), P(("y", "x"))))


@pytest.mark.parametrize(
    "variables",
    [{"POCKETPOD_TOPOLOGY": "v5p:4x4x4"}, {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}],
    ids=["pod", "cpu"],
)
def test_a_sender_on_another_topology_that_stalls_and_goes_on(server, variables):
    with running(SENDER, **variables) as sender:
        connection = server.connect(sender.stdout.readline())
        np.testing.assert_array_equal(connection.pull(0, by_rows()), VALUES)
        assert connection.transport == "local"
        sender.send_signal(signal.SIGSTOP)
        os.waitpid(sender.pid, os.WUNTRACED)
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"timed out after 0.2 s.*stalled"):
            connection.pull(1, by_rows(), timeout=0.2).block_until_ready()
        sender.send_signal(signal.SIGCONT)
        for uuid in (1, 2):
            np.testing.assert_array_equal(connection.pull(uuid, by_rows()), VALUES + uuid)
        assert (sender.wait(60), sender.stderr.read()) == (0, "")


def test_a_sender_that_dies(server):
    with running(SENDER) as sender:
        connection = server.connect(sender.stdout.readline())
        waiting = connection.pull(7, by_rows())
        connection.pull(0, by_rows()).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"UNAVAILABLE: .* closed the connection"):
        (waiting + 1).block_until_ready()


def test_a_process_ends_with_offers_and_pulls_pending_and_after_a_fork():
    code = """
        import warnings
        server = start()
        server.await_pull(1, values)
        never = server.connect(server.address()).pull(2, values) + 1
        with warnings.catch_warnings(action="ignore"):
            if os.fork() == 0:
                server.close()
                del server
                os._exit(0)
        print(os.wait()[1], np.asarray(server.connect(server.address()).pull(1, values))[0, 5])
    """
    assert output_of(PRELUDE + textwrap.dedent(code)) == "0 5"


def test_a_host_offers_only_its_own_shards_of_an_array_that_spans_hosts(server):
    code = """
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1],
            cluster_detection_method="deactivate",
        )
        server = start()
        spanning = jax.make_array_from_callback(values.shape, on_all("x"), values.__getitem__)
        server.await_pull(1, spanning)
        own = server.connect(server.address()).pull(1, spanning).addressable_shards[0]
        assert (np.asarray(own.data) == values[own.index]).all()
        server.await_pull(2, spanning)
        print(server.address(), flush=True)
        server.wait_until_pulled(2, timeout=200)
    """
    code, coordinator = PRELUDE + textwrap.dedent(code), f"127.0.0.1:{support.free_port()}"
    with (
        running(code, coordinator, 0, JAX_PLATFORMS="cpu") as first,
        running(code, coordinator, 1, JAX_PLATFORMS="cpu") as second,
    ):
        for host in (first, second):
            address = next(line for line in host.stdout if line.startswith("127."))
            with pytest.raises(jax.errors.JaxRuntimeError, match="only 1 of the 2 shards"):
                server.connect(address).pull(2, by_rows()).block_until_ready()


def test_across_two_network_namespaces(two_namespaces):
    here, there = two_namespaces
    code = """
        server = start("0.0.0.0:0")
        connection = server.connect(sys.argv[1])
        got = connection.pull(1, jax.ShapeDtypeStruct(values.shape, "i", sharding=on_all("x")))
        print((np.asarray(got) == values + 1).all(), connection.transport)
        connection.pull(2, values).block_until_ready()
    """
    with running(SENDER, "0.0.0.0:0", command=there) as sender:
        address = sender.stdout.readline()
        assert address.startswith("10.9.0.2:")
        assert output_of(PRELUDE + textwrap.dedent(code), address, command=here) == "True tcp"
        assert sender.wait(60) == 0
