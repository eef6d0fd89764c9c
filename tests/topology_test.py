"""Devices and meshes against libtpu's, and the names of topologies."""

import hashlib
import json
import re
import types

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest
from jax.experimental import mesh_utils, topologies

from pocketpod import topology
from tests.support import ROOT, attached, in_mode, output_of

LIBTPU = [
    json.loads(line)
    for line in (ROOT / "tests/data/libtpu_topologies.jsonl").read_text().splitlines()
]
each_of_libtpus = pytest.mark.parametrize(
    "libtpu", LIBTPU, ids=[f"{row['name']}{row['keywords'] or ''}" for row in LIBTPU]
)


def digest(values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:12]


def outcome(make, *arguments, **keywords):
    try:
        mesh = make(*arguments, **keywords)
    except (AssertionError, NotImplementedError, ValueError) as refusal:
        return type(refusal).__name__
    return digest([device.id for device in getattr(mesh, "devices", mesh).flat])


def assert_like_libtpus(devices, libtpu):
    first = devices[0]
    assert (first.device_kind, first.num_cores) == (libtpu["kind"], libtpu["num_cores"])
    assert first.device_memory_bytes_limit == libtpu["hbm"]
    assert libtpu["devices"] == digest(
        [
            [d.id, d.host_index, d.coords, d.core_on_chip, getattr(d, "slice_index", None)]
            for d in devices
        ]
    )
    if libtpu["name"] == "v5p:2x2x2" and jax.__version_info__ < (0, 11):
        return  # The figures are from a JAX that has since learnt a ring order for this slice.
    for mesh in libtpu["meshes"]:
        shape, create = tuple(mesh["shape"]), mesh_utils.create_device_mesh
        names = tuple("abc"[: len(shape)])
        ours = {
            "result": outcome(create, shape, devices),
            "split": "split" in mesh
            and outcome(create, shape, devices, allow_split_physical_axes=True),
            "make_mesh": outcome(jax.make_mesh, shape, names, devices=devices),
            "shape": mesh["shape"],
        }
        assert {key: ours[key] for key in mesh} == mesh
        described = topologies.TopologyDescription(devices)
        assert outcome(topologies.make_mesh, described, shape, names) == mesh["result"]
    for mesh in libtpu["hybrid_meshes"]:
        shapes, granule = (tuple(mesh["ici"]), tuple(mesh["dcn"])), mesh["process_is_granule"]
        create = mesh_utils.create_hybrid_device_mesh
        assert outcome(create, *shapes, devices, process_is_granule=granule) == mesh["result"]


@each_of_libtpus
def test_compile_only_devices_and_their_meshes_are_libtpus(libtpu):
    devices = topologies.get_topology_desc(
        libtpu["name"], "pocketpod", **libtpu["keywords"]
    ).devices
    assert all(device.process_index == device.host_index for device in devices)
    assert_like_libtpus(devices, libtpu)


@each_of_libtpus
def test_attached_devices_and_their_meshes_are_libtpus(libtpu):
    name, keywords = libtpu["name"], libtpu["keywords"]
    if "chips_per_host_bounds" in keywords:
        name = name.replace(":2x4", "-8")
    with attached(name, keywords.get("num_slices", 1)) as devices:
        assert {device.process_index for device in devices} == {0}
        assert devices[-1].memory_stats()["bytes_limit"] == libtpu["hbm"]
        assert topologies.get_attached_topology().devices == devices
        assert_like_libtpus(devices, libtpu)


def test_a_program_runs_across_slices():
    with attached("v5e:2x2", slices=3):
        mesh = jax.sharding.Mesh(mesh_utils.create_hybrid_device_mesh((1, 4), (3, 1)), ("s", "d"))
        x = jax.device_put(np.arange(24).reshape(3, 8), jax.NamedSharding(mesh, jax.P("s", "d")))
        np.testing.assert_array_equal(x.sum(0), np.arange(24).reshape(3, 8).sum(0))


def test_spmd_on_more_devices_than_it_can_run_is_refused_and_a_smaller_one_runs():
    with attached("v5p:8x8x8") as devices, in_mode("spmd"):
        mesh = jax.sharding.Mesh(devices, "x")
        x = jax.device_put(np.arange(512), jax.NamedSharding(mesh, jax.P("x")))
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"512 devices.*at most 256"):
            x.sum()
        assert x.addressable_data(511) + 1 == 512


def test_contiguous_submeshes_give_each_host_a_box_of_the_mesh():
    devices = topologies.get_topology_desc("v4:4x4x4").devices
    mesh = mesh_utils.create_device_mesh((16, 4), devices, contiguous_submeshes=True)
    hosts = np.vectorize(lambda device: device.host_index)(mesh)
    for host in range(16):
        rows, columns = np.nonzero(hosts == host)
        assert (np.ptp(rows) + 1) * (np.ptp(columns) + 1) == 4
    with pytest.raises(ValueError, match="contiguous"):
        mesh_utils.create_device_mesh((2, 32), devices, contiguous_submeshes=True)


def test_jaxs_bare_assertions_get_a_note_that_says_what_to_do():
    devices = topologies.get_topology_desc("v5p:2x2x4", num_slices=2).devices
    with pytest.raises(AssertionError, match=r"create_hybrid_device_mesh.*\(1, 16\).*\(2, 1\)"):
        jax.make_mesh((32,), ("x",), devices=devices)
    with pytest.raises(AssertionError, match="do not fill a box"):
        jax.make_mesh((6,), ("x",), devices=devices)


@pytest.mark.parametrize(
    ("name", "config", "bounds", "count"),
    [
        ("v5:2x2x1", "megacore", (2, 2, 1), 8),
        ("v6e:1x1", "default", (1, 1, 1), 2),
        ("tpu7x:1x1x1", "default", np.array([1, 1, 1]), 4),
    ],
)
def test_maxtexts_keywords(name, config, bounds, count):
    described = topologies.get_topology_desc(
        platform="tpu",
        topology_name=name,
        chip_config_name=config,
        chips_per_host_bounds=bounds,
        num_slices=np.int64(2),
        wrap=(False, False, False),
    )
    assert len(described.devices) == count


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"slices": 2}, "'slices' is not supported.*Did you mean 'num_slices'"),
        ({"num_slices": 10**30}, "at most 65,536 devices"),
        ({"num_slices": 1.5}, "whole number"),
        ({"wrap": [[True], [False, 1]]}, "a value for each axis"),
        ({"chips_per_host_bounds": (3, 1, 1)}, r"try \(2, 2, 1\)"),
    ],
)
def test_bad_keywords_are_refused_with_advice(keywords, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        topologies.get_topology_desc("v5e:4x4", "pocketpod", **keywords)


@pytest.mark.skipif(
    not hasattr(topologies.TopologyDescription, "serialize"), reason="This JAX cannot."
)
def test_a_topology_can_be_serialized_for_another_process(tmp_path):
    described = topologies.get_topology_desc("tpu7x:2x2x2", num_slices=2)
    (tmp_path / "pod").write_bytes(described.serialize())
    code = """
        import sys
        from jax.experimental.topologies import TopologyDescription
        with open(sys.argv[1], "rb") as file:
            print(TopologyDescription.deserialize(file.read()).devices[-1].id)
    """
    assert output_of(code, tmp_path / "pod") == "200015"
    deserialize = topologies.TopologyDescription.deserialize
    assert len(deserialize(topologies.get_attached_topology().serialize()).devices) == 8
    with pytest.raises(jax.errors.JaxRuntimeError, match="damaged"):
        deserialize(described.serialize().replace(b"2x2x2", b"2x2x4"))


@st.composite
def spellings(draw):
    """Draws a slice's canonical name, and one way to type it."""
    chip = draw(st.sampled_from(topology.chips()))
    shape = [2 * draw(st.integers(1, 8)) for _ in range(chip.axes)]
    space = st.sampled_from(["", " ", "\t "])
    words = [draw(st.sampled_from([chip.name, chip.device_kind])), draw(st.sampled_from(":="))]
    for length in shape:
        words += [str(length), draw(st.sampled_from("xX×"))]
    typed = "".join(draw(space) + word for word in words[:-1]) + draw(space)
    case = draw(st.sampled_from([str, str.upper, str.lower]))
    return f"{chip.name}:{'x'.join(map(str, shape))}", case(typed)


@hypothesis.given(spellings())
def test_every_spelling_of_a_slice_names_it(spelling):
    canonical, typed = spelling
    pod = topology.describe(typed)
    assert pod.name == canonical
    assert len({(site.coords, site.core_on_chip) for site in pod.sites}) == len(pod.sites)
    assert sorted(site.id for site in pod.sites) == list(
        range(pod.chips * pod.chip.devices_per_chip)
    )
    assert pod.hosts * 4 == pod.chips


@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.text() | st.from_regex(r"(v[3-7][ep]?|tpu7x)[-:]\d{1,5}(x\d{1,2}){0,3}", fullmatch=True)
)
def test_any_text_is_a_topology_or_gets_a_suggestion_that_is_one(text):
    try:
        name = topology.describe(text).name
    except ValueError as error:
        name = re.search(r"Did you mean '([^']+)'\?$", str(error))[1]
    assert topology.describe(name).sites


def test_mocks_of_devices_get_jaxs_own_refusal():
    def mock(x):
        return types.SimpleNamespace(
            coords=(x, x, 0), core_on_chip=0, device_kind="TPU v4", platform="tpu", client=object()
        )

    with pytest.raises(AssertionError):
        mesh_utils.create_device_mesh((2,), [mock(0), mock(1)])
