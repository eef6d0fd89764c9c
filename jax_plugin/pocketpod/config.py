"""The settings: one table for the variables, `configure`'s keywords and the command's flags."""

import dataclasses
import functools
import math
import operator
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pocketpod.errors import did_you_mean

if TYPE_CHECKING:
    from pocketpod.topology import Topology

PLATFORM = "pocketpod"

RUN_VARIABLES = {
    name: f"POCKETPOD_{name.upper()}"
    for name in ("quiet", "fail_on", "hosts", "timeout", "fail_host", "restarts")
}
"""The variables of the flags of `pocketpod run` that are no settings. It does not pass them on."""

RUN_OPTIONS_VARIABLE = "_POCKETPOD_RUN"
"""The variable through which `pocketpod run` tells its processes what it wants of them."""

GUESSES = {
    **dict.fromkeys(("tpu", "pod", "chip", "devices", "accelerator_type"), ("topology",)),
    **{mode: ("mode", mode) for mode in ("dry", "fold", "spmd")},
    "dry_run": ("mode", "dry"),
}
"""Maps a name that people try for a flag or a variable to its setting, with a value if implied."""

SWITCH_VALUES = {
    **dict.fromkeys(("1", "true", "on", "yes"), True),
    **dict.fromkeys(("0", "false", "off", "no"), False),
}

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}


class SettingError(ValueError):
    """A setting has a value that pocketpod cannot use."""


@dataclasses.dataclass(frozen=True)
class Settings:
    topology: str = "v5e-8"
    slices: int = 1
    mode: str = "auto"
    hbm: int | Literal["off"] | None = None
    """Each device's memory in bytes, or None for the chip's."""
    dry_limit: int = 64 << 20
    dry_reads: str = "small"
    dry_overwrite: bool = False
    as_host: int | None = None
    """The one host that this process is, with all others absent, or None if it has the pod."""
    real_time: bool = False
    """Whether results are ready only when they would be on the pod."""
    pose_as_tpu: bool = True
    report: Path | None = None
    fold_batch_limit: int = 1 << 24
    """fold runs an op for one device after another if a batch for all would have more elements.

    It has no flag. Tests lower it, to send small arrays the way that a real model's go.
    """
    is_default_topology: bool = dataclasses.field(default=False, compare=False)
    """Whether `load` has taken the default topology, because the user has named none."""

    @property
    def is_dry(self) -> bool:
        return self.mode == "dry"

    @property
    def folds_large_meshes(self) -> bool:
        """Whether a program on many devices computes with all of its whole arrays."""
        return self.mode in ("auto", "fold")

    def limit_on(self, pod: "Topology") -> int | None:
        """Returns each device's memory in bytes, or None if it has no limit."""
        return None if self.hbm == "off" else self.hbm or pod.hbm_bytes_per_device


@dataclasses.dataclass(frozen=True)
class Setting:
    """Describes one field of Settings. `parse` raises a ValueError that says what is wrong."""

    name: str
    parse: Callable[[Any], object]
    example: str
    help: str

    @property
    def variable(self) -> str:
        return f"POCKETPOD_{self.name.upper()}"

    @property
    def is_switch(self) -> bool:
        return self.parse is parse_switch

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")


def _parse_topology(value: object) -> str:
    from pocketpod import topology

    if not isinstance(value, str):
        raise ValueError("It takes the name of a slice.")
    topology.describe(value)
    return value


def _parse_whole_number(value: Any, least: int) -> int:
    try:
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        number = least - 1
    if number < least or isinstance(value, bool):
        raise ValueError(f"It takes a whole number from {least} on.")
    return number


def _parse_word(value: object, words: tuple[str, ...]) -> str:
    word = str(value).strip().lower()
    if word not in words:
        listed = f"{', '.join(words[:-1])} or {words[-1]}"
        raise ValueError(f"It takes {listed}.{did_you_mean(word, words)}")
    return word


def _parse_hbm(value: object) -> int | Literal["off"]:
    if str(value).strip().lower() in ("off", "false", "none"):
        return "off"
    try:
        return parse_size(value)
    except ValueError:
        raise ValueError("It takes a size above zero, or off.") from None


def parse_size(value: object) -> int:
    text = str(value).strip().lower()
    size = re.fullmatch(r"(\d[\d_]*\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?))?b?", text)
    if size:
        number, prefix, binary = size.groups()
        unit = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
        if 1 <= float(number) * unit < 2**63:
            return round(float(number) * unit)
    raise ValueError("It takes a size above zero.")


def parse_duration(text: str, label: str) -> float:
    """Returns the seconds in a time such as "90" or "5m". A SettingError calls it `label`."""
    found = re.fullmatch(r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*([a-z]*)", text.strip().lower())
    seconds = float(found[1]) * _SECONDS.get(found[2], 0) if found else 0
    if not 0 < seconds < math.inf:
        advice = "It takes a time above zero, such as 90, 90s, 5m or 1h."
        raise SettingError(f"{label}={text!r:.100} is not valid. {advice}")
    return seconds


def parse_switch(value: object) -> bool:
    text = str(value).strip().lower()
    if text not in SWITCH_VALUES:
        raise ValueError("It takes 1 or 0 (also true, false, on, off).")
    return SWITCH_VALUES[text]


def _parse_report(value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value).strip() or "\0" in str(value):
        raise ValueError("It takes the path of a folder.")
    folder = Path(os.path.expanduser(value)).absolute()
    # A run should not find out at its end that it cannot keep its report.
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not os.path.isdir(existing):
        raise ValueError(f"It takes a folder, and {existing} is a file.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"The folder {existing} cannot be written to.")
    return folder


SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("topology", _parse_topology, "v5e:4x4", "one slice (default: v5e-8)"),
        Setting(
            "slices",
            functools.partial(_parse_whole_number, least=1),
            "2",
            "how many such slices (default: 1)",
        ),
        Setting(
            "mode",
            functools.partial(_parse_word, words=("auto", "spmd", "fold", "dry")),
            "fold",
            "auto, spmd, fold or dry (default: auto)",
        ),
        Setting("hbm", _parse_hbm, "512MiB", "each device's memory, or off (default: the chip's)"),
        Setting(
            "dry_limit",
            parse_size,
            "1MiB",
            "the largest array that a dry run computes (default: 64MiB)",
        ),
        Setting(
            "dry_reads",
            functools.partial(_parse_word, words=("small", "zeros", "error")),
            "error",
            "which of the others read as zeros: small for those up to 64KiB, zeros for all, error "
            "for none (default: small)",
        ),
        Setting(
            "dry_overwrite",
            parse_switch,
            "1",
            "let a dry run overwrite and delete files that were there before it (default: off)",
        ),
        Setting(
            "as_host",
            functools.partial(_parse_whole_number, least=0),
            "0",
            "in a dry run, be this one of the pod's hosts, without the others",
        ),
        Setting(
            "real_time",
            parse_switch,
            "1",
            "in a dry run, make results ready when they would be on the pod (default: off)",
        ),
        Setting("pose_as_tpu", parse_switch, "0", "answer to the platform name tpu (default: on)"),
        Setting("report", _parse_report, "out", "a folder for report.json and report.html"),
    )
}


def variable(name: str) -> str | None:
    """Returns the value of an environment variable, or None if it is unset or blank."""
    return os.environ.get(name, "").strip() or None


def names_mode(settings: Settings) -> bool:
    """Returns whether the user has chosen the mode, and has not just been given the default."""
    return settings.mode != Settings.mode or SETTINGS["mode"].variable in os.environ


def parse(name: str, value: object, label: str) -> Any:
    """Parses a value of the setting `name`. A SettingError calls the setting `label`."""
    setting = SETTINGS[name]
    try:
        return setting.parse(value)
    except ValueError as error:
        if "Did you mean" in str(error):
            raise SettingError(f"{label}: {error}") from None
        example = f"For example: {label}={setting.example}"
        raise SettingError(f"{label}={value!r:.100} is not valid. {error} {example}") from None


def load(
    given: Mapping[str, object], spell: Callable[[Setting], str] = lambda setting: setting.name
) -> Settings:
    """Returns the settings in `given`, then those in the environment, then the defaults.

    Args:
        given: values by name, in which None counts as absent.
        spell: what the user calls a setting that is in `given`, for error messages.
    """
    from pocketpod import topology

    values: dict[str, Any] = {}
    labels: dict[str, str] = {}
    for name, setting in SETTINGS.items():
        label, value = spell(setting), given.get(name)
        if value is None:
            label, value = setting.variable, variable(setting.variable)
        if value is None:
            continue
        values[name], labels[name] = parse(name, value, label), label
    settings = Settings(**values, is_default_topology="topology" not in values)
    try:
        pod = topology.describe(settings.topology, settings.slices)
    except ValueError as error:
        raise SettingError(f"{labels['slices']} is too large. {error}") from None
    if settings.real_time and not settings.is_dry:
        raise SettingError(
            f"{labels['real_time']} needs the mode dry, since this machine cannot compute as fast "
            "as the pod. Add --mode dry."
        )
    if settings.as_host is not None:
        asked = f"{labels['as_host']}={settings.as_host}"
        if not settings.is_dry:
            raise SettingError(
                f"{asked} needs the mode dry, since what the other hosts would compute is missing. "
                "Add --mode dry, or run all hosts with --hosts."
            )
        if settings.as_host >= pod.hosts:
            raise SettingError(f"{asked}: the last host of {pod.title} is host {pod.hosts - 1}.")
    return settings
