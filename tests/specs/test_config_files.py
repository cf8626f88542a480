import codecs
import json
import random
import re

import pytest

from fusefield import ConfigError, load_config
from fusefield.config.commented_json import MAX_DEPTH
from fusefield.config.files import MAX_FILE_BYTES, MAX_PARENTS

AWKWARD_TEXT = ["#", "//", "/*", "*/", ",]", ",}", '"', "\\", "{", "[", "é", "🙂", "NaN", " ", "a"]


@pytest.fixture
def load(tmp_path):
    def write_and_load(content):
        path = tmp_path / "config.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return write_and_load


def write_files(folder, files):
    for name, config in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(config))


def random_text(rng):
    return "".join(rng.choices(AWKWARD_TEXT, k=rng.randrange(4)))


def random_object(rng, depth=3):
    return {random_text(rng): random_value(rng, depth - 1) for _ in range(rng.randrange(4))}


def random_value(rng, depth):
    if depth and rng.random() < 0.25:
        return random_object(rng, depth)
    if depth and rng.random() < 0.3:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    real = rng.gauss(0, 1) * 10 ** rng.randrange(-20, 20)
    return rng.choice([None, True, False, rng.randrange(-99, 99), real, random_text(rng)])


def tokens_of(value, rng):
    if not isinstance(value, dict | list):
        return [json.dumps(value, ensure_ascii=rng.random() < 0.5)]
    is_object = isinstance(value, dict)
    tokens = []
    for item in value:
        tokens += tokens_of(item, rng)
        tokens += [":", *tokens_of(value[item], rng), ","] if is_object else [","]
    if rng.random() < 0.5:
        tokens = tokens[:-1]
    return ["{", *tokens, "}"] if is_object else ["[", *tokens, "]"]


def spell(value, rng, block_comments=False):
    """`value` as JSON with random white space, comments and trailing commas."""

    def gap():
        remark = random_text(rng)
        gaps = ["", "", "", " ", "\t", "\f", "\n", "\r\n", f"#{remark}\n", f"//{remark}\r\n"]
        if block_comments:
            gaps += ["/**/", f"/*{remark.replace('*', '')}\n**/"]
        return rng.choice(gaps)

    return gap() + "".join(token + gap() for token in tokens_of(value, rng))


@pytest.fixture
def commentjson():
    return pytest.importorskip("commentjson")


def test_agrees_with_commentjson_on_its_dialect(load, commentjson):
    rng = random.Random(1)
    for _ in range(150):
        config = random_object(rng)
        data = spell(config, rng).encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"]))
        # By repr, so that 1, 1.0 and True differ, and so does the order of keys.
        assert repr(load(data)) == repr(commentjson.loads(data)) == repr(config), data


def test_accepts_and_refuses_the_same_typing_errors_as_commentjson(load, commentjson):
    rng = random.Random(2)
    n_accepted = 0
    for _ in range(400):
        text = spell(random_object(rng), rng).replace("*", "") + "\n"
        at = rng.randrange(len(text))
        text = text[:at] + rng.choice(["", *',,:"[]{}#/\\-+.e0\n']) + text[at + rng.randrange(2) :]
        try:
            expected = commentjson.loads(text)
        except Exception:
            expected = None
        if isinstance(expected, dict):
            assert load(text) == expected, text
            n_accepted += 1
        else:
            with pytest.raises(ConfigError):
                load(text)
    assert 50 < n_accepted < 350


def test_block_comments_may_stand_between_any_tokens(load):
    rng = random.Random(3)
    for _ in range(200):
        config = random_object(rng)
        text = spell(config, rng, block_comments=True)
        assert load(text) == config, text


@pytest.mark.parametrize(
    "text", ["{,}", '{"a": [,]}', '{"a": 1, "a": 2}', '{"a": 1} # no newline', '{"a": 1e999}']
)
def test_corners_of_commentjsons_dialect(load, commentjson, text):
    assert load(text) == commentjson.loads(text)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_encodings_and_line_ends(load, encoding, mark, newline):
    text = mark + newline.join(["// größe", "{", '"é": 1, # one', '"b": 2,', "}"])
    assert load(text.encode(encoding)) == {"é": 1, "b": 2}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "line 1, column 1: Expecting value, at the end of the file"),
        ("```json\n{}\n```", "line 1, column 1: Expecting value, at '```json'$"),
        ('/* a\nb */ {"a": 1 /* c */ "b": 2}', "line 2, column 22: Expecting ','"),
        ('{\r\n  "a": 1,,\r\n}', "line 3, column 1: Expecting property|line 2, column 9: Illegal"),
        ('{"a": ,}', "line 1, column 8: Expecting value"),
        ('{"a": 1/**/2}', "line 1, column 12: Expecting ','"),
        ("{\n  'a': 1}", "line 2, column 3: .* double quotes"),
        ('{"a": "b', "line 1, column 7: Unterminated string, at '\"b'$"),
        ('{"a": 1}\n /* open', "line 2, column 2: .* never closed"),
        ('{"a":\n NaN}', "line 2, column 2: NaN is not"),
        ('{"a": -Infinity}', "line 1, column 7: -Infinity is not"),
        ('{"a": ' + "9" * 5000 + "}", "line 1, column 7: A number may have at most"),
        ("{\n// größe\n}".encode("cp1252"), "line 2, column 6: Not valid UTF-8"),
        (codecs.BOM_UTF8 + b"{\n \xff}", "line 2, column 2: Not valid UTF-8"),
        ("{\n}".encode("utf-16")[:-1], "line 2, column 1: Not valid UTF-16"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_errors_name_file_line_and_column(load, content, message):
    with pytest.raises(ConfigError, match=rf"config\.json, ({message})"):
        load(content)


def test_the_top_level_must_be_an_object(load):
    with pytest.raises(ConfigError, match=r"config\.json holds \[1\], but must hold an object"):
        load("[1]")


def test_unreadable_files_are_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.json: .* No such file"):
        load_config(str(tmp_path / "absent.json"))
    with pytest.raises(ConfigError, match="Is a directory"):
        load_config(tmp_path)


def test_size_limit(load):
    assert load("{}".ljust(MAX_FILE_BYTES)) == {}
    with pytest.raises(ConfigError, match="at most 1,048,576 bytes"):
        load("{}".ljust(MAX_FILE_BYTES + 1))


def test_nesting_limit(load):
    def nested(depth):
        return '{"a":' * depth + "1" + "}" * depth

    assert load(nested(MAX_DEPTH)) == json.loads(nested(MAX_DEPTH))
    for depth in (MAX_DEPTH + 1, 10_000):
        with pytest.raises(ConfigError, match=f"column {5 * MAX_DEPTH + 1}: Nested more than"):
            load(nested(depth))


@pytest.mark.parametrize("unit", ['\\"', "/* ", "[", "]", '"\\\n', "1"])
def test_long_repetitive_damage_is_refused(load, unit):
    with pytest.raises(ConfigError, match="line"):
        load(unit * 100_000)


def test_damaged_bytes_give_a_config_or_a_config_error(load):
    rng = random.Random(4)
    n_refused = 0
    for _ in range(500):
        text = spell(random_object(rng), rng, block_comments=True)
        data = bytearray(text.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
        at = rng.randrange(len(data))
        data[at : at + rng.randrange(3)] = rng.randbytes(rng.randrange(3))
        try:
            assert type(load(bytes(data))) is dict
        except ConfigError:
            n_refused += 1
    assert 100 < n_refused < 500


def test_parents_are_recursive_and_relative_to_their_child(tmp_path):
    files = {
        "runs/child.json": {"parent": "../common/middle.json", "grid": {"levels": 8}},
        "runs/base.json": {"wrong": "folder"},
        "common/middle.json": {"parent": "base.json", "grid": {"size": 19}, "loss": None},
        "common/base.json": {"grid": {"levels": 16, "size": 15, "parent": "kept"}, "loss": "L2"},
    }
    write_files(tmp_path, files)
    expected = {"grid": {"levels": 8, "size": 19, "parent": "kept"}}
    assert load_config(tmp_path / "runs/child.json") == expected


@pytest.mark.parametrize(
    ("parent", "child", "merged"),
    [
        ({"a": "b"}, {"a": "c"}, {"a": "c"}),
        ({"a": "b"}, {"b": "c"}, {"a": "b", "b": "c"}),
        ({"a": "b", "b": "c"}, {"a": None}, {"b": "c"}),
        ({"a": ["b"]}, {"a": "c"}, {"a": "c"}),
        ({"a": "c"}, {"a": {"b": 0}}, {"a": {"b": 0}}),
        ({"a": {"b": "c"}}, {"a": {"b": "d", "c": None}}, {"a": {"b": "d"}}),
        ({"a": [{"b": "c"}]}, {"a": [None]}, {"a": [None]}),
        ({"e": None}, {"a": 1}, {"e": None, "a": 1}),
        ({}, {"a": {"bb": {"ccc": None}}}, {"a": {"bb": {}}}),
    ],
)
def test_a_child_is_a_merge_patch(tmp_path, parent, child, merged):
    write_files(tmp_path, {"base.json": parent, "child.json": {"parent": "base.json", **child}})
    assert load_config(tmp_path / "child.json") == merged


def test_a_cycle_of_parents_is_shown(tmp_path):
    write_files(tmp_path, {"a.json": {"parent": "b/b.json"}, "b/b.json": {"parent": "../a.json"}})
    with pytest.raises(ConfigError, match=r"cycle: .*a\.json -> .*b\.json -> .*a\.json$"):
        load_config(tmp_path / "a.json")


@pytest.mark.parametrize("name", ["gone.json", ".", "a\0b", "\ud800", "x" * 300], ids=range(5))
def test_a_missing_parent_names_both_files(load, name):
    message = rf"config\.json: parent is {re.escape(repr(name))}, but there is no file"
    with pytest.raises(ConfigError, match=message):
        load(json.dumps({"parent": name}))


@pytest.mark.parametrize("name", [None, 3, "", ["a.json"]])
def test_a_parent_must_be_a_file_name(load, name):
    with pytest.raises(ConfigError, match=r"parent is .*, but must be a file name"):
        load(json.dumps({"parent": name}))


def test_an_error_in_a_parent_names_the_parent(tmp_path, load):
    (tmp_path / "base.json").write_text("{\n  oops\n}")
    with pytest.raises(ConfigError, match=r"base\.json, line 2, column 3"):
        load('{"parent": "base.json"}')


def test_limit_on_the_chain_of_parents(tmp_path):
    files = {f"{i + 1}.json": {"parent": f"{i}.json"} for i in range(MAX_PARENTS + 1)}
    write_files(tmp_path, {"0.json": {"a": 1}, **files})
    assert load_config(tmp_path / f"{MAX_PARENTS}.json") == {"a": 1}
    with pytest.raises(ConfigError, match=f"at most {MAX_PARENTS} files"):
        load_config(tmp_path / f"{MAX_PARENTS + 1}.json")
