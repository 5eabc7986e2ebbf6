"""The host side of the ordered kernels. spec/ordered.py states what each computes."""

from collections.abc import Iterator, Mapping
from typing import Any

from convsmith.errors import Unsupported
from convsmith.kernels.codegen.conv_config import MAX_GRID_X
from convsmith.kernels.codegen.source import Constants, assemble
from convsmith.kernels.core import pdl
from convsmith.kernels.elementwise.indexing import streaming_us
from convsmith.kernels.family import Family, NoConfig, Pins
from convsmith.program import parameters as fields
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import Field, ParameterBlock
from convsmith.program.program import Program
from convsmith.spec.elementwise import identity
from convsmith.spec.functions import FUNCTIONS
from convsmith.spec.ordered import DESCENDING, REPLACE, OrderedProblem
from convsmith.spec.sizes import ceil_div, largest, least, round_up, typical
from convsmith.spec.target import Target

_THREADS, _SHORT_SCAN = 256, 64
_LONGEST_RUN, _FAN_IN, _MAX_KEYS = 2048, 8, 2**30
_ELEMENTS = ("Result", "First", "Second", "Third", "Fourth")


class _Ordered(Family[OrderedProblem, NoConfig]):
    config_type = NoConfig

    def proposals(self, problem: OrderedProblem, target: Target, pins: Pins) -> Iterator[NoConfig]:
        yield NoConfig()

    def why_config_unsupported(self, problem: OrderedProblem, target: Target, config: NoConfig) -> str | None:
        return None

    def estimate(self, problem: OrderedProblem, target: Target, config: NoConfig) -> float:
        return streaming_us(problem.traffic_bytes, target)

    def launch(
        self,
        problem: OrderedProblem,
        target: Target,
        blocks: int,
        constants: Constants,
        parameters: Mapping[str, Field],
        threads: int = _THREADS,
        shared_bytes: int = 0,
        combines: bool = False,
    ) -> KernelSpec:
        if blocks > MAX_GRID_X:
            raise Unsupported(f"the {problem} has too many elements for one launch")
        arrays = fields.views(0, [(*tensor.strides, 0, 0, 0)[:4] for tensor in problem.tensors])
        block, name = (
            ParameterBlock.of({"arrays": arrays, **parameters}),
            f"{self.name}_{problem.operands[0].dtype.cuda_name}",
        )
        types = {alias: tensor.dtype.cuda_name for alias, tensor in zip(_ELEMENTS, problem.tensors, strict=False)}
        dependent = pdl.constants(target)["PDL"]
        source = assemble(
            name=name,
            header=f"ordered/{self.name}.cuh",
            types={"Compute": problem.compute_type.cuda_name, **types},
            constants={"PDL": dependent, **constants},
            parameters=block,
            threads=threads,
            epilogue=_combining(problem.function) if combines else "",
        )
        return KernelSpec(
            name, self.name, {}, source, block, (blocks, 1, 1), threads, shared_bytes, dependent=dependent
        )


def _combining(function: str) -> str:
    joined = "(void(a), b)" if function == REPLACE else FUNCTIONS[function].cuda.format("a", "b", T="Compute")
    return (
        "struct Epilogue {\n  using Compute = Config::Compute;\n"
        f"  static DEVICE Compute combine(Compute a, Compute b) {{ return {joined}; }}\n}};\n\n"
    )


def _counts(counts: dict[str, int]) -> dict[str, Field]:
    return {name: fields.integer(count, wide=True) for name, count in counts.items()}


class Scan(_Ordered):
    name = "scan"

    def build(self, problem: OrderedProblem, target: Target, config: NoConfig) -> Program:
        """A thread takes a whole row if that is short, or if neighbouring rows lie together and fill the GPU."""
        (outer, length, inner), compute_type = problem.result.shape, problem.compute_type
        has_many_rows = typical(inner) >= 32 and typical(outer * inner) >= _THREADS * target.sm_count
        lanes = 1 if typical(length) <= _SHORT_SCAN or has_many_rows else _THREADS
        parameters = {
            **_counts({"rows": outer * inner, "length": length}),
            "inner": fields.divisor(inner),
            "identity": fields.numbers([identity(problem.function, compute_type)], compute_type),
        }
        blocks, shared_bytes = ceil_div(outer * inner * lanes, _THREADS), lanes * compute_type.size_bytes
        launch = self.launch(problem, target, blocks, {"LANES": lanes}, parameters, _THREADS, shared_bytes, True)
        return Program.of(problem, [launch])


class Sort(_Ordered):
    name = "sort"

    def build(self, problem: OrderedProblem, target: Target, config: NoConfig) -> Program:
        """The launches write to the two halves of the workspace in turn."""
        (rows, length), count = problem.operands[0].shape, problem.result.shape[1]
        if length > _MAX_KEYS:
            raise Unsupported(f"the {problem} has rows of more than 2^30 keys")
        run, entry_bytes = min(1 << largest(length - 1).bit_length(), _LONGEST_RUN), 2 * problem.compute_type.size_bytes
        spans = [run]  # of a run, after each launch
        while spans[-1] < largest(length):
            spans.append(spans[-1] * _FAN_IN)
        levels = [(ceil_div(length, span), least(span, count)) for span in spans]
        half_bytes = round_up(max((largest(rows * a * b) for a, b in levels[:-1]), default=0) * entry_bytes, 256)
        launches, workspace = [], len(problem.tensors)
        for number, (written_runs, written_kept) in enumerate(levels):
            runs, kept = levels[max(number - 1, 0)]
            counts = {"length": length, "span": spans[max(number - 1, 0)], "places": rows * runs * kept}
            parameters = {
                **_counts(counts | {"written_runs": written_runs, "written_kept": written_kept}),
                "runs": fields.divisor(runs),
                "kept": fields.divisor(kept),
                "source": fields.view(workspace, offset_bytes=(number + 1) % 2 * half_bytes),
                "destination": fields.view(workspace, offset_bytes=number % 2 * half_bytes),
            }
            constants = {
                "RUN": 0 if number else run,
                "FAN_IN": _FAN_IN,
                "DESCENDING": problem.function == DESCENDING,
                "IS_LAST": number + 1 == len(levels),
            }
            sizes: Any = (_THREADS, 0) if number else (min(max(run // 2, 32), 512), run * entry_bytes)
            blocks = ceil_div(counts["places"], _THREADS) if number else rows * runs
            launches.append(self.launch(problem, target, blocks, constants, parameters, *sizes))
        return Program.of(problem, launches, min(len(levels) - 1, 2) * half_bytes)


class Scatter(_Ordered):
    name = "scatter"

    def build(self, problem: OrderedProblem, target: Target, config: NoConfig) -> Program:
        result, blocks = problem.result, ceil_div(problem.result.size, _THREADS)
        parameters = _counts({"elements": result.size, "updates": problem.operands[1].shape[0]})
        parameters["inner"] = fields.divisor(result.shape[1])
        return Program.of(problem, [self.launch(problem, target, blocks, {}, parameters, combines=True)])


class Search(_Ordered):
    name = "search"

    def build(self, problem: OrderedProblem, target: Target, config: NoConfig) -> Program:
        parameters = _counts({"places": (places := problem.result.size), "counts": problem.operands[0].size})
        return Program.of(problem, [self.launch(problem, target, ceil_div(places, _THREADS), {}, parameters)])


class Suppress(_Ordered):
    name = "suppress"

    def build(self, problem: OrderedProblem, target: Target, config: NoConfig) -> Program:
        (images, classes, limit), box_bytes = problem.result.shape, 4 * problem.compute_type.size_bytes
        parameters = {
            **_counts({"candidates": problem.operands[0].shape[1], "limit": limit}),
            "classes": fields.divisor(classes),
            "kept": fields.view(len(problem.tensors)),
        }
        shared_bytes = _THREADS * (box_bytes + _THREADS // 8 + 4) + 16  # a Round
        launch = self.launch(problem, target, images * classes, {}, parameters, shared_bytes=shared_bytes)
        return Program.of(problem, [launch], problem.result.size * box_bytes)


class Advance(_Ordered):
    name = "advance"

    def build(self, problem: OrderedProblem, target: Target, config: NoConfig) -> Program:
        return Program.of(problem, [self.launch(problem, target, 1, {}, {}, threads=32)])


FAMILIES = (Scan(), Sort(), Scatter(), Search(), Suppress(), Advance())
