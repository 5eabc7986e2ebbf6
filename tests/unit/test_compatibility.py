"""Programs for a released version keep working. `python -m tests.unit.test_compatibility` pins what is new."""

import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

import convsmith as cs
from convsmith.cli.app import app

PINNED = Path(__file__).with_name("public-interface.json")
POSITIONAL = ("positional_only", "positional_or_keyword")


def parameters_of(function):
    """Each one's name, its kind, and its default if it has one."""
    return [
        [each.name, each.kind.name.lower(), *[repr(each.default)] * (each.default is not each.empty)]
        for each in inspect.signature(function).parameters.values()
    ]


def described(path, value):
    if inspect.ismodule(value):
        for name in value.__all__:
            yield from described(f"{path}.{name}", getattr(value, name))
    elif inspect.isclass(value):
        yield from ((f"{path} is a {base.__name__}", []) for base in value.__mro__[1:-1] if base.__name__[0] != "_")
        members = dict.fromkeys(getattr(value, "__annotations__", ())) | vars(value)
        for base in value.__mro__[1:]:  # a private base of ours is part of the class
            members |= vars(base) if base.__module__.startswith("convsmith") and base.__name__[0] == "_" else {}
        for name, member in members.items():
            if not name.startswith("_") or name == "__call__":
                yield from described(f"{path}.{name}", getattr(value, name, member))
    else:
        yield path, parameters_of(value) if inspect.isroutine(value) else []


def commands(path, command):
    def entry(each, name):
        kind = "keyword_only" if name.startswith("-") else "positional_only"
        return [name, kind, *[repr(each.default)] * (not each.required)]

    yield path, [entry(each, name) for each in command.params for name in (*each.opts, *each.secondary_opts)]
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(f"{path} {name}", inner)


def interface():
    modules = {"convsmith": cs, "convsmith.torch": cs.torch, "convsmith.onnx.Backend": cs.onnx.Backend}
    return dict([*(e for each in modules.items() for e in described(*each)), *commands("convsmith", get_command(app))])


def keeps_working(old, new):
    def spelled(parameters):
        return [[each[0] * (each[1] != "positional_only"), *each[1:]] for each in parameters]

    old, new = spelled(old), spelled(new)
    before, now = ([each for each in parameters if each[1] in POSITIONAL] for parameters in (old, new))
    optional = all(len(each) == 3 or each[1].startswith("var") for each in new if each not in old)
    return optional and now[: len(before)] == before and all(each in new for each in old)


def broken_by(now):
    pinned = json.loads(PINNED.read_text())
    return [name for name, old in pinned.items() if name not in now or not keeps_working(old, now[name])]


def test_every_pinned_name_and_parameter_still_works():
    now = interface()
    assert broken_by(now) == []
    assert now.keys() <= json.loads(PINNED.read_text()).keys(), __doc__


@pytest.mark.parametrize(
    ("new", "works"),
    [
        (lambda a, b=1, c=2, *, d=3: 0, True),
        (lambda a, c=2, b=1: 0, False),
        (lambda a, b=2: 0, False),
        (lambda x, b=1: 0, False),
        (lambda a, *, b=1: 0, False),
        (lambda a, b=1, *, d: 0, False),
    ],
)
def test_what_counts_as_a_break(new, works):
    assert keeps_working(parameters_of(lambda a, b=1: 0), parameters_of(new)) == works


def test_importing_is_quick_and_loads_no_library():
    script = (
        "import sys, time; start = time.process_time(); import convsmith; print(time.process_time() - start < 0.3); "
        "convsmith.conv2d; print({'torch', 'onnx', 'cuda.bindings', 'PIL', 'typer'} & sys.modules.keys())"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "True\nset()\n"


if __name__ == "__main__":
    if broken := broken_by(entries := interface()):
        sys.exit(f"These would break released programs: {broken}")
    PINNED.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n}\n")
