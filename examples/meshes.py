"""Shows which two-axis meshes a slice can form, without attaching it.

python meshes.py v5p:4x4x8
"""

import argparse
from typing import Any

from jax.experimental import mesh_utils, topologies


def main() -> None:
    parser = argparse.ArgumentParser(description="Shows which two-axis meshes a slice can form.")
    parser.add_argument("topology", nargs="?", default="v5p:4x4x8")
    devices: list[Any] = topologies.get_topology_desc(
        parser.parse_args().topology, "pocketpod"
    ).devices
    print(f"{len(devices)} devices on {len({d.process_index for d in devices})} hosts")
    for model in (n for n in range(1, len(devices) + 1) if len(devices) % n == 0):
        shape = (len(devices) // model, model)
        try:
            mesh = mesh_utils.create_device_mesh(shape, devices)
        except NotImplementedError:
            print(f"{shape}: refused, since it would split an axis of the torus")
        else:
            first, last = mesh[0, 0].coords, mesh[0, -1].coords
            print(f"{shape}: the second axis runs from chip {first} to chip {last}")


if __name__ == "__main__":
    main()
