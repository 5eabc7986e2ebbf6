"""Our own readers on damaged input: each gives our error or a right result, and quickly."""

import copy
import json
import random
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import convsmith as cs
from convsmith.bench.layers import read_suite
from convsmith.cli.flags import LayerFlags
from convsmith.cli.inputs import shapes_in
from convsmith.graph.model import Port
from convsmith.tuning import saved
from tests.models import noise

pytestmark = pytest.mark.usefixtures("no_gpu")
HERE = Path(__file__).parent
PIECES = [*"0123456789x,_=-+.() \t\n\0\"'#;e", *"\u00d7\u00b2\u0663", "\x1b[2J", "nan", "1e999", "9" * 5000, "/"]
VALUES = [None, True, 0, -1, 3, 2**40, 10**400, 0.5, float("nan"), "", "n", "\x1b[2J", [], [0], [[]], {}, {"a": 1}]


def garbled(text, rng):
    letters = list(text)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(letters) + 1)
        letters[at : at + rng.randint(0, 2)] = rng.choices(PIECES, k=rng.randint(0, 2))
    return "".join(letters)


def places_in(tree):
    for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield tree, key
        if isinstance(value, dict | list):
            yield from places_in(value)


def altered(tree, rng, part=lambda tree: tree):
    tree = copy.deepcopy(tree)
    holder, key = rng.choice(list(places_in(part(tree))))
    if rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice(VALUES)
    return tree


def test_shape_strings(seed):
    rng, ports = random.Random(seed), [Port("a", ("n", 3), "float32"), Port("b", None, "float32")]
    for _ in range(40):
        flags = {"input": "2x4x9x9", "weight": "6x4x3x3", "stride": "2,1", "padding": "1,0,2,1", "dilation": "1"}
        name = rng.choice(list(flags))
        layer = LayerFlags(**flags | {name: garbled(flags[name], rng)}, config=[garbled("split_k=4", rng)])
        with suppress(cs.Error):
            operator, symbols, keywords = layer.call()
            assert cs.explain(operator, *symbols, **keywords).device == "cpu"
        with suppress(cs.Error):
            layer.options()
        with suppress(cs.Error):
            shapes = shapes_in(garbled("a=2x3,b=4_5", rng), ports)
            assert all(size >= 0 for shape in shapes for size in shape or ())


def test_tables_of_taps_and_of_layers(seed, convsmith, tmp_path):
    rng, table, image = random.Random(seed), tmp_path / "table.csv", tmp_path / "in.npy"
    np.save(image, noise(5, 6))
    for _ in range(6):
        table.write_text(garbled("1, 2, 1\n0, 0.5, 0\n-1, -2, -1\n", rng))
        message = convsmith(f"filter {image} {tmp_path / 'out.npy'} --kernel {table}", fails=None)
        assert message.startswith("error: ") or np.load(tmp_path / "out.npy").shape == (5, 6)
        header = "name,n,c,h,w,k,r,s,pad_h,pad_w,stride_h,stride_w,dil_h,dil_w,groups"
        table.write_text(garbled(f"{header}\nlayer,1,8,9,9,8,3,3,1,1,1,1,1,1,1\n", rng))
        with suppress(cs.Error):
            assert all(min(layer.outputs) > 0 for layer in read_suite(str(table)))


@pytest.fixture(scope="module", params=[("format-1.engine", "sm_75"), ("format-1-int8.engine", "sm_90")], ids=str)
def engine_file(request, tmp_path_factory):
    """A released file, saved again with this build's cubins."""
    (name, arch), path = request.param, tmp_path_factory.mktemp("engine") / "e"
    with cs.options(arch=arch):
        cs.load(HERE / name).save(path)
        assert cs.load(path, rebuild=False).explain().launches
    return path, arch


def test_an_engine_file_with_damaged_bytes(engine_file, seed, tmp_path):
    rng, path, x = random.Random(seed), tmp_path / "e", noise(2, 3, 5, 7)
    whole, wanted = engine_file[0].read_bytes(), cs.load(engine_file[0])(x)
    for _ in range(5):
        at = rng.randrange(len(whole))
        path.write_bytes(whole[:at] + rng.randbytes(rng.randint(0, 2)) + whole[at + 1 :])
        with suppress(cs.ModelError):
            np.testing.assert_equal(cs.load(path)(x), wanted)


@pytest.mark.parametrize("in_kit", [False, True])
def test_an_engine_file_with_an_altered_index(engine_file, in_kit, tmp_path, request):
    """These get past the checksums, and may describe another network. Only our own errors may come of them."""
    rng, path, outcomes = random.Random(0), tmp_path / "e", set()
    with zipfile.ZipFile(engine_file[0]) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    for _ in range(20 + 5 * request.config.getoption("seeds")):
        index = altered(json.loads(members["engine.json"]), rng, lambda tree: tree["kit"] if in_kit else tree)
        with zipfile.ZipFile(path, "w") as archive:
            for member, content in (members | {"engine.json": json.dumps(index)}).items():
                archive.writestr(member, content)
        try:
            with cs.options(arch=engine_file[1] if in_kit else None):
                engine = cs.load(path, rebuild=False)
            engine.explain() if in_kit else engine.flat_outputs(noise(2, 3, 5, 7))
            outcomes.add("ran")
        except cs.Error:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


def test_tuning_exports(seed, cache, convsmith, tmp_path):
    rng, path = random.Random(seed), tmp_path / "export.json"
    export = json.loads((HERE / "tuning-format-1.json").read_text())
    for _ in range(5):
        path.write_text(json.dumps(altered(export, rng)) if rng.random() < 0.8 else garbled(json.dumps(export), rng))
        before = saved.records()
        if convsmith(f"cache import {path}", fails=None).startswith("error: "):
            assert saved.records() == before
        assert convsmith("cache list").replace("\n", "").isprintable()
