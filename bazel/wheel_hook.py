"""Hatch's build hook: has Bazel build the package's generated files for this interpreter."""

import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from packaging import tags

_THIS_MACHINE = sysconfig.get_platform().replace("-", "_")
_FILE_GUARD = "pocketpod/file_guard/libpocketpod_file_guard.so"
# What //jax_plugin:generated builds, and the name of each file once installed.
GENERATED = {
    "pocketpod/_native.so": "pocketpod/_native" + sysconfig.get_config_var("EXT_SUFFIX"),
    _FILE_GUARD: _FILE_GUARD,
    "pocketpod/xla_protos.binpb": "pocketpod/xla_protos.binpb",
}


class BazelHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        self._scratch = tempfile.TemporaryDirectory(prefix="pocketpod-wheel-")
        scratch = Path(self._scratch.name)
        built = _build(root, scratch)
        for output, installed in GENERATED.items():
            copy = (root / "jax_plugin" if version == "editable" else scratch) / installed
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)  # A running process may have the old library mapped.
            shutil.copyfile(built / output, copy)
            if version != "editable":
                build_data["force_include"][str(copy)] = installed
        python = f"cp{sys.version_info.major}{sys.version_info.minor}"
        platform = _THIS_MACHINE if version == "editable" else _platform_tag(built, scratch)
        build_data["tag"] = f"{python}-{python}{sys.abiflags}-{platform}"
        build_data["pure_python"] = False

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()


def _build(root: Path, scratch: Path) -> Path:
    """Builds without a server and leaves nothing in `root`, which may be read-only or temporary."""
    fetch = runpy.run_path(str(root / "bazel/fetch.py"))
    subprocess.run(
        [
            *fetch["bazel_command"](),
            "--batch",
            f"--output_base={scratch}/output",
            "--host_jvm_args=-XX:TieredStopAtLevel=1",
            "build",
            f"--symlink_prefix={scratch}/bazel-",
            "//jax_plugin:generated",
        ],
        cwd=root,
        env={**os.environ, "POCKETPOD_PYTHON": sys.executable},
        check=True,
    )
    return scratch / "bazel-bin/jax_plugin"


def _platform_tag(built: Path, scratch: Path) -> str:
    """Returns the most widely usable platform tag that auditwheel allows the built libraries."""
    # Hatch needs the tag before it writes the wheel, and auditwheel reads nothing but wheels.
    draft = scratch / f"pocketpod-0-py3-none-{_THIS_MACHINE}.whl"
    with zipfile.ZipFile(draft, "w") as archive:
        for output, installed in GENERATED.items():
            archive.write(built / output, installed)
        archive.writestr("pocketpod-0.dist-info/RECORD", "\n".join(GENERATED.values()))
    audit = subprocess.check_output([sys.executable, "-m", "auditwheel", "show", "--json", draft])
    tag: str = json.loads(audit)["overall_tag"]
    # A compiler that is newer than its system can lead to a tag that this very machine refuses.
    return tag if tag in tags.platform_tags() else _THIS_MACHINE
