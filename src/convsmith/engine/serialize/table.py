"""The program table of an engine file: all that a launch needs, as 64-bit words that a C loader reads in one pass.

docs/engine-format.md specifies it. The writer and the reader below go through the same fields in the same order.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from convsmith.program.address import Address
from convsmith.program.launch import KernelSpec
from convsmith.program.parameters import ParameterBlock, Patch
from convsmith.program.program import Constant, Program
from convsmith.program.tensor_map import Im2col, TensorMap
from convsmith.spec.dtype import DType
from convsmith.spec.sizes import applied, expression_of
from convsmith.spec.tensor import TensorSpec
from convsmith.spec.terms import OPERATIONS, Range, SizeExpression, Term, in_order

T = TypeVar("T")
MAGIC, VERSION = b"CSMITHPT", 1
_CONSTANT, _SIZE, _FIRST_OPERATION = range(3)
_WORD = np.dtype("<i8")


class Blob(NamedTuple):
    """A member of the zip that is stored uncompressed."""

    name: str
    offset: int  # of its first byte, in the file
    size_bytes: int
    crc: int = 0  # the zip's own, for a loader that does not read the zip's directory


class Entry(NamedTuple):
    """One program, with the names that a caller knows its tensors by."""

    program: Program
    names: Sequence[str]
    ranges: Sequence[Range] = ()
    depends_on_values: bool = False  # of an input, which decide its shapes


class _Writer:
    def __init__(self) -> None:
        self.words: list[int] = []
        self.expressions: list[tuple[int, SizeExpression]] = []  # each with the word that must index it

    def put(self, *words: int) -> None:
        self.words += map(int, words)

    def put_bytes(self, content: bytes) -> None:
        self.put(len(content), *np.frombuffer(content + bytes(-len(content) % 8), _WORD).tolist())

    def put_values(self, *values: int) -> None:
        for value in values:
            self.expressions.append((len(self.words), expression_of(value)))
            self.put(0)

    def put_list(self, items: Sequence[T], put_one: Callable[[T], None]) -> None:
        self.put(len(items))
        for item in items:
            put_one(item)

    def put_address(self, address: Address) -> None:
        self.put(address.buffer)
        self.put_values(address.offset_bytes)

    def put_tensor(self, name: str, spec: TensorSpec, is_written: bool) -> None:
        self.put_bytes(name.encode(errors="surrogatepass"))
        self.put_bytes(spec.dtype.name.encode())
        self.put(is_written, spec.alignment_bytes, len(spec.shape))
        self.put_values(*spec.shape, *spec.strides)

    def put_map(self, recipe: TensorMap) -> None:
        self.put_address(recipe.address)
        self.put(recipe.element_bytes, recipe.rounds_to_tf32, len(recipe.sizes))
        self.put_values(*recipe.sizes, *recipe.strides_bytes)
        self.put_list(recipe.box, self.put)
        self.put(recipe.im2col is not None)
        if recipe.im2col:
            self.put(*recipe.im2col.lower, *recipe.im2col.upper, *recipe.im2col.steps)

    def put_launch(self, launch: KernelSpec, cubin: int, scalars: Sequence[float]) -> None:
        block = launch.parameters.with_scalars(scalars)
        self.put(cubin)
        self.put_bytes(launch.name.encode())
        self.put_values(*launch.grid, launch.shared_bytes)
        self.put(launch.threads, *launch.cluster, launch.dependent)
        self.put_bytes(block.image)
        self.put(len(block.patches))
        for patch in block.patches:
            self.put(patch.offset, patch.size_bytes)
            self.put_values(patch.value)
        self.put(len(block.pointers))
        for offset, address in block.pointers:
            self.put(offset)
            self.put_address(address)
        self.put(len(block.tensor_maps))
        for offset, recipe in block.tensor_maps:
            self.put(offset)
            self.put_map(recipe)


def _program_words(entry: Entry, cubin_of: Callable[[KernelSpec], int], blob_of: Mapping[Constant, int]) -> list[int]:
    program, body, head = entry.program, _Writer(), _Writer()
    body.put(len(program.tensors))
    for index, (name, spec) in enumerate(zip(entry.names, program.tensors, strict=True)):
        body.put_tensor(name, spec, index in program.written)
    body.put_values(program.workspace_bytes)
    body.put_list([blob_of[constant] for constant in program.constants], body.put)
    body.put_list(program.launches, lambda launch: body.put_launch(launch, cubin_of(launch), program.scalars))

    head.put(len(entry.ranges))
    for size in entry.ranges:
        head.put_bytes(size.name.encode())
        head.put(size.least, size.most, size.step)
    indices = {each: index for index, each in enumerate(in_order(expression for _, expression in body.expressions))}
    head.put(len(indices))
    for each in indices:
        if isinstance(each, Term):
            head.put(_FIRST_OPERATION + list(OPERATIONS).index(each.operation), indices[each.left], indices[each.right])
        elif isinstance(each, str):
            head.put(_SIZE, [size.name for size in entry.ranges].index(each), 0)
        else:
            head.put(_CONSTANT, each, 0)
    for word, expression in body.expressions:
        body.words[word] = indices[expression]
    return head.words + body.words


def encode(
    capability: int,
    blobs: Sequence[Blob],
    entries: Sequence[Entry],
    cubin_of: Callable[[KernelSpec], int],
    blob_of: Mapping[Constant, int],
) -> bytes:
    """The two last arguments give indices among the blobs."""
    table = _Writer()
    table.put(VERSION, capability, len(blobs))
    for blob in blobs:
        table.put_bytes(blob.name.encode())
        table.put(blob.offset, blob.size_bytes)
    programs = [_program_words(entry, cubin_of, blob_of) for entry in entries]
    table.put_list(programs, lambda words: table.put(len(words), *words))
    table.put(*(blob.crc for blob in blobs), *(entry.depends_on_values for entry in entries))
    content = MAGIC + np.array(table.words, _WORD).tobytes()
    return content + np.array(zlib.crc32(content), _WORD).tobytes()


class Decoded(NamedTuple):
    """A program as far as the table tells it. The rest is only for reports, and lies in engine.json."""

    tensors: tuple[TensorSpec, ...]
    written: tuple[int, ...]
    workspace_bytes: int
    constants: list[Blob]
    launches: list[tuple[Blob, KernelSpec]]  # each with its cubin, and with no family, config or source


class _Reader:
    def __init__(self, words: Sequence[int]) -> None:
        self._words, self._next, self._values = words, 0, list[int]()

    def take(self, count: int) -> Sequence[int]:
        if not 0 <= count <= len(self._words) - self._next:
            raise ValueError("its program table ends early")
        self._next += count
        return self._words[self._next - count : self._next]

    def word(self) -> int:
        return self.take(1)[0]

    def raw(self) -> bytes:
        size = self.word()
        return np.array(self.take((size + 7) // 8), _WORD).tobytes()[:size]

    def values(self, count: int) -> tuple[int, ...]:
        return tuple(self._values[index] for index in self.take(count))

    def listed(self, read_one: Callable[[], T]) -> list[T]:
        return [read_one() for _ in range(self.word())]

    def address(self) -> Address:
        return Address(self.word(), *self.values(1))

    def tensor(self) -> tuple[TensorSpec, bool]:
        _, dtype, (is_written, alignment_bytes, rank) = self.raw(), DType[self.raw().decode()], self.take(3)
        return TensorSpec(self.values(rank), self.values(rank), dtype, alignment_bytes), bool(is_written)

    def tensor_map(self) -> TensorMap:
        address, (element_bytes, rounds, rank) = self.address(), self.take(3)
        sizes, strides, box = self.values(rank), self.values(rank - 1), tuple(self.listed(self.word))
        im2col = Im2col(*(tuple(self.take(rank - 2)) for _ in range(3))) if self.word() else None
        return TensorMap(address, element_bytes, sizes, strides, box, im2col, bool(rounds))

    def launch(self, blobs: Sequence[Blob]) -> tuple[Blob, KernelSpec]:
        cubin, name, (x, y, z, shared_bytes) = blobs[self.word()], self.raw().decode(), self.values(4)
        threads, cluster, dependent = self.word(), (self.word(), self.word(), self.word()), bool(self.word())
        image, patches = self.raw(), tuple(self.listed(lambda: Patch(self.word(), self.word(), *self.values(1))))
        pointers = tuple(self.listed(lambda: (self.word(), self.address())))
        maps = tuple(self.listed(lambda: (self.word(), self.tensor_map())))
        block = ParameterBlock(image, pointers, maps, patches=patches)
        return cubin, KernelSpec(
            name, "", {}, "", block, (x, y, z), threads, shared_bytes, cluster, dependent=dependent
        )

    def program(self, blobs: Sequence[Blob], sizes: Mapping[str, int]) -> Decoded:
        given = [sizes[name] for name, _ in self.listed(lambda: (self.raw().decode(), self.take(3)))]
        operations, values = list(OPERATIONS), self._values
        for code, a, b in self.listed(lambda: self.take(3)):
            if code >= _FIRST_OPERATION:
                values.append(applied(operations[code - _FIRST_OPERATION], values[a], values[b]))
            else:
                values.append(given[a] if code == _SIZE else a)
        tensors, (workspace_bytes,) = self.listed(self.tensor), self.values(1)
        written = tuple(index for index, (_, is_written) in enumerate(tensors) if is_written)
        constants, launches = self.listed(lambda: blobs[self.word()]), self.listed(lambda: self.launch(blobs))
        return Decoded(tuple(spec for spec, _ in tensors), written, workspace_bytes, constants, launches)


def decode(content: bytes, sizes: Iterable[Mapping[str, int]] = ()) -> list[Decoded]:
    """Every program of a table. Each takes the next of these values for its open sizes, which may be open still."""
    table = _Reader(np.frombuffer(content, _WORD, offset=len(MAGIC)).tolist())
    if not content.startswith(MAGIC) or table.word() != VERSION:
        raise ValueError("its program table is of another kind")
    _capability, blobs = table.word(), table.listed(lambda: Blob(table.raw().decode(), *table.take(2)))
    each = iter(sizes)
    return table.listed(lambda: _Reader(table.take(table.word())).program(blobs, next(each, {})))
