"""The commands for a whole network: run and build."""

import io
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import convsmith as cs
from convsmith.cli.flags import Precision
from convsmith.cli.inputs import Photograph, known_shape, read_inputs, read_samples, sample_files, shapes_in
from convsmith.cli.output import Json, print_json
from convsmith.cli.ranges import MaxShapes, MinShapes, OptShapes, RangeFlags, ShapeSteps
from convsmith.engine.dims import range_of
from convsmith.engine.network import Types
from convsmith.engine.serialize.read import is_engine
from convsmith.errors import printable
from convsmith.frontends.compiler import unbuilt
from convsmith.frontends.onnx_models import read_onnx
from convsmith.graph.views import Shape
from convsmith.runtime.whole_files import refuse_to_replace, write_whole
from convsmith.settings import current_options
from convsmith.tuning.saved import EFFORTS

Dtype = Annotated[
    str | None, typer.Option(help="The type to compute in, such as float16 or int8; by default the model's.")
]
IoDtype = Annotated[str | None, typer.Option(help="The type of float inputs and outputs; by default the model's.")]
Calibrate = Annotated[
    Path | None, typer.Option(help="For --dtype int8: a folder of sample inputs, in any format that run reads.")
]
Resize = Annotated[
    str | None,
    typer.Option(help="A photograph's shorter side, or HxW, before a centre crop. By default it is stretched to fit."),
]
Mean = Annotated[
    str | None, typer.Option(help="Taken from a photograph's values, which go from 0 to 1; such as 0.485,0.456,0.406.")
]
Std = Annotated[str | None, typer.Option(help="What they are then divided by.")]
Kept = Annotated[list[str] | None, typer.Option(help="Nodes that --dtype leaves alone, with commas between.")]
Outputs = Annotated[list[str] | None, typer.Option(help="Cut the model at these values, with commas between.")]
Arch = Annotated[str | None, typer.Option(help="Build for this GPU, such as sm_75.")]
Tune = Annotated[str | None, typer.Option(help="off, estimate, quick or full.")]
Explain = Annotated[bool, typer.Option("--explain", help="List every step and kernel.")]
_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn")
_NO_RANGES = RangeFlags()
_SHAPES = "Such as 1x3x224x224 or 1_3_224_224; for several inputs, commas between, each perhaps as NAME=SHAPE."


def _options(**given: Any) -> AbstractContextManager[None]:
    return cs.options(**{name: value for name, value in given.items() if value})


def _names(given: Sequence[str] | None) -> list[str]:
    return [name.strip() for each in given or () for name in each.split(",") if name.strip()]


def _types(dtype: str | None, io_dtype: str | None, precision: str, kept: Sequence[str] | None) -> Types:
    return Types.checked(dtype, io_dtype, precision, _names(kept))


def _engine(
    model: Path,
    types: Types,
    samples: Path | None,
    in_shapes: str | None,
    photograph: Photograph,
    outputs: Sequence[str] | None,
    ranges: RangeFlags = _NO_RANGES,
) -> tuple[cs.Engine, list[Path]]:
    """With the files that it was made from. An engine file is not among them, as all of it is saved again."""
    if not (model.is_file() and is_engine(model)):
        read = read_onnx(model, _names(outputs) if outputs else None)
        batches = samples and read_samples(samples, read.inputs, in_shapes or ranges.opt or ranges.least, photograph)
        engine = unbuilt(read, types, batches, ranges.shapes(read.inputs))
        return engine, [*read.files, *(sample_files(samples) if samples else ())]
    if types._replace(seed=None) != Types() or samples or outputs or any(ranges):
        raise cs.InvalidProblem(
            f"{model} is an engine, whose ranges, outputs and types are settled; "
            "to change them, build it again from its model"
        )
    return cs.load(model), []


def _saved_shapes(engine: cs.Engine) -> list[Shape | None]:
    """An engine with ranges has its `opt` sizes."""
    if usual := {name: dim.opt for name, dim in engine.dims.items()}:
        shapes: list[Any] = [port.shape and tuple(usual.get(str(n), n) for n in port.shape) for port in engine.inputs]
        return [shape if all(isinstance(n, int) for n in shape or ()) else None for shape in shapes]
    return [*engine.shapes[0]] if engine.shapes else [None] * len(engine.inputs)


def _file_names(names: Sequence[str]) -> list[str]:
    """A name from a model never becomes a path. The results differ even where case does not count."""
    taken: dict[str, str] = {}
    for name in names:
        stem = re.sub(r"[^\w.-]+", "_", name, flags=re.ASCII).strip("._")[:100] or "output"
        while stem.lower() in taken:
            stem += f"_{len(taken)}"
        taken[stem.lower()] = f"{stem}.npy"
    return list(taken.values())


def _summary(name: str, array: Any) -> dict[str, Any]:
    values = array.astype(np.float64)
    finite = values[np.isfinite(values)]
    summary = {"name": name, "shape": array.shape, "dtype": array.dtype.name, "not_finite": values.size - finite.size}
    summary |= {key: float(getattr(finite, key)()) if finite.size else None for key in ("min", "mean", "max")}
    if array.ndim == 2 and array.size and array.shape[1] >= 5 and array.dtype.kind not in "iub":
        summary["top_five"] = np.argsort(-values[0], kind="stable")[:5].tolist()
    return summary


def _line(summary: dict[str, Any]) -> str:
    facts = [f"{'x'.join(map(str, summary['shape'])) or 'scalar'} {summary['dtype']}"]
    if summary["min"] is not None:
        facts.append("from {min:.4g} to {max:.4g}, mean {mean:.4g}".format(**summary))
    if summary["not_finite"]:
        facts.append(f"{summary['not_finite']} values are infinite or NaN (--check says from where)")
    if "top_five" in summary:
        facts.append(f"the first row's top five are {summary['top_five']}")
    if "file" in summary:
        facts.append(f"saved as {summary['file']}")
    return f"output {printable(summary['name'])}: {'; '.join(facts)}"


def run(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine.")],
    input: Annotated[
        list[str] | None,
        typer.Option(
            help="FILE or NAME=FILE: .npy, .npz, ONNX .pb, raw binary or a photograph. May be repeated; "
            "an input without one is random."
        ),
    ] = None,
    in_shapes: Annotated[str | None, typer.Option(help=f"For open sizes. {_SHAPES}")] = None,
    resize: Resize = None,
    mean: Mean = None,
    std: Std = None,
    seed: Annotated[int, typer.Option(min=0, help="For random inputs, and the random operators of an ONNX model.")] = 0,
    dtype: Dtype = None,
    io_dtype: IoDtype = None,
    precision: Precision = "full",
    keep_float32: Kept = None,
    device: Annotated[str | None, typer.Option(help="auto, cuda, cuda:N, cpu or emulator.")] = None,
    arch: Arch = None,
    tune: Tune = None,
    save_outputs: Annotated[Path | None, typer.Option(help="A folder for one .npy file to each output.")] = None,
    explain: Explain = False,
    profile: Annotated[bool, typer.Option("--profile", help="Time each step.")] = False,
    trace: Annotated[Path | None, typer.Option(help="Write the profile here as a Chrome trace.")] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Compare each step with the CPU in float32, and name the first that overflows or drifts."
        ),
    ] = False,
    json: Json = False,
    calibrate: Calibrate = None,
    outputs: Outputs = None,
) -> None:
    """Run a network on files, a photograph or random data."""
    types, photograph = (
        _types(dtype, io_dtype, precision, keep_float32)._replace(seed=seed),
        Photograph(resize, mean, std),
    )
    with _options(device=device, arch=arch, tune=tune):
        engine, sources = _engine(model, types, calibrate, in_shapes, photograph, outputs)
    ports = engine.inputs
    shapes = shapes_in(in_shapes, ports) if in_shapes else [None] * len(ports) if input else _saved_shapes(engine)
    arrays, origins = read_inputs(ports, input or (), shapes, photograph, seed)
    photograph.require_used()
    saved = [save_outputs / name for name in _file_names([p.name for p in engine.outputs])] if save_outputs else []
    for path in filter(None, (*saved, trace)):
        refuse_to_replace(path, [model, *sources, *map(Path, origins)])
    by_name = {port.name: array for port, array in zip(ports, arrays, strict=True)}
    results = engine.flat_outputs(by_name)

    summaries = [_summary(port.name, result) for port, result in zip(engine.outputs, results, strict=True)]
    if save_outputs:
        save_outputs.mkdir(parents=True, exist_ok=True)
        for summary, result, path in zip(summaries, results, saved, strict=True):
            np.save(file := io.BytesIO(), result.astype(np.float32) if result.dtype.name in _NOT_IN_NUMPY else result)
            write_whole(path, file.getvalue())
            summary["file"] = str(path)
    reports: dict[str, Any] = {"explain": engine.explain(by_name)} if explain else {}
    if profile or trace:
        reports["profile"] = engine.profile(by_name)
        if trace:
            reports["profile"].save(trace)
    if check:
        reports["check"] = engine.check(by_name)

    inputs = [
        {"name": p.name, "shape": a.shape, "dtype": p.dtype, "from": o}
        for p, a, o in zip(ports, arrays, origins, strict=True)
    ]
    if json:
        print_json(
            {
                "device": engine.device,
                "inputs": inputs,
                "outputs": summaries,
                **{k: r.as_dict() for k, r in reports.items()},
            }
        )
    else:
        print(f"ran on {engine.device}")
        for port, array, origin in zip(ports, arrays, origins, strict=True):
            print(printable(f"input {port._replace(shape=array.shape)}, from {origin}"))
        print(*map(_line, summaries), *(f"\n{report}" for report in reports.values()), sep="\n")
    if check and not reports["check"].ok:
        raise typer.Exit(1)


def build(
    model: Annotated[Path, typer.Argument(help="An ONNX file, or an engine to build again.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default the model's name, with .engine.")
    ] = None,
    in_shapes: Annotated[
        list[str] | None, typer.Option(help=f"Once for each set of shapes to build for. {_SHAPES}")
    ] = None,
    dtype: Dtype = None,
    io_dtype: IoDtype = None,
    precision: Precision = "full",
    keep_float32: Kept = None,
    arch: Arch = None,
    tune: Tune = None,
    explain: Explain = False,
    json: Json = False,
    calibrate: Calibrate = None,
    resize: Resize = None,
    mean: Mean = None,
    std: Std = None,
    min_shapes: MinShapes = None,
    opt_shapes: OptShapes = None,
    max_shapes: MaxShapes = None,
    shape_steps: ShapeSteps = None,
    outputs: Outputs = None,
) -> None:
    """Compile a network into an engine file. With --arch this needs no GPU."""
    output = output or model.with_suffix(".engine")
    if output.is_dir() or not output.parent.is_dir():
        raise cs.InvalidProblem(f"--output is {output}; it must name a file in a folder that exists")
    with _options(arch=arch, tune=tune):
        types, photograph = _types(dtype, io_dtype, precision, keep_float32), Photograph(resize, mean, std)
        ranges = RangeFlags(min_shapes, opt_shapes, max_shapes, shape_steps)
        engine, sources = _engine(
            model, types, calibrate, in_shapes[0] if in_shapes else None, photograph, outputs, ranges
        )
        wants_tuning = current_options()[0].tune in EFFORTS
    photograph.require_used()
    refuse_to_replace(output, sources)
    if wants_tuning and not engine.device.startswith("cuda:"):
        raise cs.DeviceError("tuning times kernels, and so needs a GPU that can run them; without one, use --tune off")
    reports = []
    for shapes in [shapes_in(each, engine.inputs) for each in in_shapes or ()] or [_saved_shapes(engine)]:
        pairs = zip(engine.inputs, shapes, strict=True)
        engine.prepare(symbols := {p.name: cs.symbol(known_shape(p, shape), p.dtype) for p, shape in pairs})
        reports.append(engine.explain(symbols))
    engine.save(output)
    if json:
        print_json(
            {"file": str(output), "bytes": output.stat().st_size, "builds": [each.as_dict() for each in reports]}
        )
        return
    for report in reports:
        print(f"{report}\n" if explain else printable(f"{'; '.join(report.inputs)}: {len(report.steps)} steps"))
    if dims := engine.dims.values():
        print(printable(f"It takes {'; '.join(str(range_of(dim)) for dim in dims)}."))
    print(f"Wrote {output} ({output.stat().st_size / 1e6:.1f} MB) for {reports[0].device}.")
    if any(step.kind == "wait" for step in reports[0].steps):
        print("Its sizes depend on data, so it holds no GPU code; each segment is compiled when it first runs.")
    elif engine.device == "cpu":
        print("It holds no GPU code, which a GPU will compile when it loads it; --arch builds that here.")
