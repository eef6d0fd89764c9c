"""`pocketpod plan` reads its flags as people type them, and refuses a bad one before any run."""

import pytest

from pocketpod import cli
from pocketpod.planning import pods, scoring, values
from pocketpod.planning.space import Point, Space


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("1,4", [1, 4]),
        (" 1, 2 ,4,", [1, 2, 4]),
        ("1..3,8,2", [1, 2, 3, 8]),
        ("8..32:8", [8, 16, 24, 32]),
        ("0.5,-1", [0.5, -1]),
        ("1e-3,01,1_0", ["1e-3", "01", "1_0"]),
        ("nan,inf", ["nan", "inf"]),
        ("full,2", ["full", "2"]),
        ("../a,b..c", ["../a", "b..c"]),
        ("(2,4),[[1,2],3],{a,b}", ["(2,4)", "[[1,2],3]", "{a,b}"]),
        (r"2\,4,a(,b", ["2,4", "a(", "b"]),
        (",--fast", ["", "--fast"]),
        ('x=1,"y",$(z) *', ["x=1", '"y"', "$(z) *"]),
    ],
)
def test_values_are_split_at_commas_and_keep_their_text(typed, expected):
    assert values.varied([f"name={typed}"]) == {"name": expected}
    assert [*map(type, values.varied([f"name={typed}"])["name"])] == [*map(type, expected)]


def test_only_a_name_in_braces_is_filled_and_only_once():
    words = ["--a={a}{b-c}", '{"k": {a}}', "{{a}}", "{}", "${a}"]
    assert values.placeholders(words) == ["a", "b-c", "a"]
    filled = values.fill(words, {"a": "{b-c}", "b-c": r"\1"})
    assert filled == [r"--a={b-c}\1", '{"k": {b-c}}', "{a}", "{}", "${a}"]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("v6e-16..256", "v6e-16 v6e-32 v6e-64 v6e-128 v6e-256"),
        ("v5e-1..v5e-8", "v5e-1 v5e-4 v5e-8"),
        ("v5p-128 .. 384, v4-8,", "v5p-128 v5p-256 v5p-384 v4-8"),
        ("v5e-16,v5e:4x4,v5e-8,v5e:2x4", "v5e-16 v5e-8 v5e:2x4"),
    ],
)
def test_a_range_of_topologies_doubles_and_no_pod_comes_twice(typed, expected):
    assert pods.names_in([typed]) == expected.split()


def test_work_and_prices_are_read_as_people_write_them():
    space = Space.of(["tpu7x-8,v5e-4"], [2], {"seq-len": ["1e3"]}, {})
    point = Point(space.pods[0], {"seq-len": "1e3"})
    assert scoring.Work.parse("{seq-len} × devices x 8_192 / chips", space).of(point) == 16_384_000
    prices = scoring.parse_prices("V5LITEPOD = $1.20, tpu7x=9", space)
    assert prices == {"v5e": 1.2, "tpu7x": 9}
    assert scoring.parse_prices("2", space) == {"v5e": 2, "tpu7x": 2}


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("--vary a=1 S", "a is varied but never used"),
        ("--largest a=1..4 --work a S", "a is varied but never used"),
        ("S --a={a}", "{a} is used but never varied"),
        ("--vary batch=1 S {bacth}", "Did you mean '{batch}'?"),
        ("S {a} --vary a=1,2", "before the script"),
        ("--vary a=1..101 --vary b=1..100 S {a} {b}", "at most 10,000 candidates"),
        ("--vary a=1..999999999999 S {a}", "at most 10,000 candidates"),
        ("--topology v5e-16..256 --slices 1..2001 S", "at most 10,000 candidates"),
        ("--vary a S {a}", "--vary takes a name and its values"),
        ("--vary a= S {a}", "--vary takes a name and its values"),
        ("--vary devices=1 S {devices}", "devices is given by the pod"),
        ("--largest a=8..1 S {a}", "the range 8..1 is empty"),
        ("--largest a=1-8 S {a}", "--largest takes whole numbers"),
        ("--largest a=1..8 --largest b=1..8 S {a} {b}", "Only one value can be made the largest"),
        ("--topology v6e-256..16 S", "is not a range of topologies"),
        ("--topology v5e-16..v6e-64 S", "is not a range of topologies"),
        ("--topology v6e-16..200 S", "Did you mean 'v6e-256'"),
        ("--slices two S", "--slices takes whole numbers"),
        ("--work 2+2 S", "has the factor '2+2'"),
        ("--work __import__('os') S", "has the factor"),
        ("--vary a=full --work a S {a}", "whose value 'full' is no number"),
        ("--price v5e=1,2 S", "with a decimal point"),
        ("--price v5e=-1 S", "is not valid"),
        ("--price h100=2 S", "'h100' is none"),
        ("--mode fold S", "'fold' is not one of dry"),
        ("--mode dry --vary b=8 B={b} python S", "put env before them"),
        ("--topology v5e16 S", "Did you mean 'v5e-16'?"),
        ("--hbm off S", "needs a limit"),
        ("--jobs 0 S", "--jobs='0' is not valid"),
        ("--timeout soon S", "--timeout='soon' is not valid"),
        ("--report S S", "is a file"),
        ("--vary a=1 --larget b=1..2 S {a} {b}", "Did you mean '--largest'?"),
        ("--report /proc/none S", "cannot be written"),
        ("-", "cannot read it from a pipe"),
        ("nowhere.py", "nowhere.py"),
    ],
)
def test_bad_arguments_are_refused_at_once(typed, message, capsys):
    with pytest.raises(SystemExit) as ended:
        cli.main(["plan", *(__file__ if word == "S" else word for word in typed.split())])
    assert ended.value.code == 2
    assert message in capsys.readouterr().err
