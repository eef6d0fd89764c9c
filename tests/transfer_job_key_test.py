"""The key of a job's connections reaches all of its hosts, and nobody else."""

import concurrent.futures
import json
import threading
import time
import types
from unittest import mock

import pytest

from pocketpod import config
from pocketpod.hosts import bootstrap, job_key
from pocketpod.transfer import secret
from tests import jobs
from tests import transfer_reference as reference


def agree(typed_secrets, rewrite=lambda _, value: value):
    """Returns each host's key or error, and the store, for hosts that another launcher started."""
    stored, own, count = {}, threading.local(), len(typed_secrets)

    def host(index):
        own.secret = typed_secrets[index]
        store = types.SimpleNamespace(
            index=index,
            count=count,
            put=lambda name, value: stored.update({name: rewrite(name, value)}),
            folder=lambda _: stored.copy(),
            await_key=lambda *_: time.sleep(0.01),
        )
        try:
            return job_key.agree(bootstrap.StoreAllGather(store, lambda *_: None), index, count)
        except config.SettingError as error:
            return str(error)

    with (
        mock.patch.object(secret, "from_environment", side_effect=lambda: own.secret),
        concurrent.futures.ThreadPoolExecutor(count) as threads,
    ):
        return list(threads.map(host, range(count))), json.dumps(stored)


def test_hosts_get_a_fresh_key_that_is_not_in_the_store():
    keys, stored = agree([None] * 3)
    assert keys == [keys[0]] * 3
    assert len(keys[0]) == 32
    assert keys[0].hex() not in stored
    assert agree([None] * 3)[0] != keys


def test_a_typed_secret_is_stretched_into_the_key():
    drawn = bytes(range(32))
    with mock.patch.object(job_key.secrets, "token_bytes", return_value=drawn):
        keys, stored = agree(["word"] * 2)
    stretched = reference.server_key("word", reference.keyed_hash(drawn, b"salt")[:16])
    assert keys == [reference.keyed_hash(drawn, stretched)] * 2
    assert not any(hidden.hex() in stored for hidden in (drawn, stretched, keys[0]))


@pytest.mark.parametrize("other", [None, "random_" + "1" * 32])
def test_all_are_told_of_a_host_with_another_secret_or_none(other):
    usual = "random_" + "0" * 32
    for error in agree([usual, other, usual])[0]:
        assert (
            "secret 1 on hosts 0 and 2; secret 2 on host 1. Give each the same POCKETPOD_T" in error
        )


@pytest.mark.parametrize("public_key", ["09" + "00" * 31, "00" * 32, "0011", "no hex"])
def test_all_are_told_if_a_public_key_is_replaced_in_the_store(public_key):
    def rewrite(name, value):
        return json.dumps(public_key) if name == "pocketpod/0/1" else value

    for error in agree([None] * 2, rewrite)[0]:
        assert "writing to the coordinator's store" in error


def test_the_store_says_only_whether_a_host_has_a_typed_secret(monkeypatch):
    infos = []
    for value in ("word", " "):
        monkeypatch.setenv("POCKETPOD_TRANSFER_SECRET", value)
        infos.append(
            bootstrap.HostInfo("pod", "mode", "software", 1, "ip", "ip", job_key.source(2))
        )
    with pytest.raises(config.SettingError, match="POCKETPOD_TRANSFER_SECRET on host 0; none on "):
        bootstrap.check_agreement(infos)


def test_pocketpod_run_hands_over_a_key_that_no_other_process_can_find(tmp_path):
    spy = """\
import os, sys
assert not os.path.exists(f"/proc/self/fd/{int(sys.orig_argv[4])}"), "The pipe is still open."
from unittest import mock
from pocketpod import _native
made = mock.patch.object(_native, "Job", wraps=_native.Job).start()
"""
    code = """
        import psutil
        from pocketpod.compat import coordination
        from pocketpod.hosts.control_channel import CONTROL_CHANNEL

        key = bytes(made.call_args.args[3]).hex()
        assert key == CONTROL_CHANNEL.worker.key
        stored = str(coordination.current().folder("pocketpod"))
        assert "jaxlib" in stored
        seen = [stored, repr(CONTROL_CHANNEL.worker), str(os.environ)] + [
            str((process.cmdline(), process.environ()))
            for process in (psutil.Process(), psutil.Process().parent())
        ]
        assert not any(key in text for text in seen)
        if os.fork() == 0:
            os._exit(CONTROL_CHANNEL.worker is not None)
        assert os.wait()[1] == 0
        print(key, x.sum())
    """
    result = jobs.run(jobs.script(tmp_path, code, spy + jobs.PRELUDE))
    assert result.returncode == 0, result.stderr
    (first,), (second,) = (jobs.lines_of(host, result.stdout) for host in (0, 1))
    assert first == second
    assert first.endswith(" 2016.0")
