"""Reading the settings."""

import pytest

from pocketpod import SettingError, config


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("slices", " 2 ", 2),
        ("mode", "SPMD", "spmd"),
        ("hbm", "512MiB", 512 * 2**20),
        ("hbm", "1.5 gib", 3 * 2**29),
        ("hbm", "16GB", 16 * 10**9),
        ("hbm", "2Gi", 2 * 2**30),
        ("hbm", "1e9", 10**9),
        ("hbm", "4_096", 4096),
        ("hbm", "OFF", "off"),
        ("mode", " Dry", "dry"),
        ("dry_limit", "1 MiB", 2**20),
        ("dry_reads", "ERROR", "error"),
        ("dry_overwrite", "Yes", True),
        ("pose_as_tpu", "False", False),
        ("pose_as_tpu", "on", True),
        ("topology", "", "v5e-8"),
    ],
)
def test_variables_are_read_as_people_type_them(monkeypatch, name, text, value):
    monkeypatch.setenv(f"POCKETPOD_{name.upper()}", text)
    assert getattr(config.load({}), name) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("slices", "0"),
        ("slices", "two"),
        ("slices", "1.5"),
        ("mode", "fast"),
        ("dry_limit", "off"),
        ("dry_reads", "ones"),
        ("hbm", "-1GiB"),
        ("hbm", "0"),
        ("hbm", "lots"),
        ("hbm", "1__0"),
        ("hbm", "9" * 400),
        ("pose_as_tpu", "maybe"),
    ],
)
def test_a_bad_value_is_quoted_beside_a_good_one(monkeypatch, name, text):
    variable = f"POCKETPOD_{name.upper()}"
    monkeypatch.setenv(variable, text)
    with pytest.raises(SettingError, match=f"^{variable}='{text[:20]}") as raised:
        config.load({})
    monkeypatch.setenv(variable, str(raised.value).partition(f"For example: {variable}=")[2])
    assert config.load({}) != config.Settings() or name == "mode"


def test_arguments_win_over_variables(monkeypatch):
    monkeypatch.setenv("POCKETPOD_TOPOLOGY", "nonsense")
    monkeypatch.setenv("POCKETPOD_SLICES", "3")
    assert config.load({"topology": "v4-8", "slices": None}) == config.Settings("v4-8", 3)


def test_too_many_slices_name_the_most_that_fit():
    with pytest.raises(SettingError, match=r"^slices .* 256 such slices"):
        config.load({"topology": "v5e-256", "slices": 10**30})


def test_a_reports_folder_is_fixed_and_checked_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert config.load({"report": "out/"}).report == tmp_path / "out"
    assert config.load({"report": "~/a b"}).report == tmp_path / "home" / "a b"
    (tmp_path / "taken").touch()
    with pytest.raises(SettingError, match="taken is a file"):
        config.load({"report": "taken/out"})
