"""The work in a compiled GPU program, added up from its text."""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(?:, (.*))?$", re.MULTILINE)
_ARRAY = re.compile(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_COLLECTIVE = re.compile(r"all-|reduce-scatter|collective-")
# These only name a buffer, or wait for one.
_FREE = re.compile(r"parameter|constant|bitcast|tuple|get-tuple-element|opt-barrier|.*-done")
# An H100's peak rates: bytes a second in its memory and between cards, and operations a second.
MEMORY, LINK = 3e12, 450e9
RATES = {"float32": 67e12, "TF32": 495e12, "bfloat16": 989e12, "float16": 989e12}
_PRECISIONS = {"bf16": "bfloat16", "f16": "float16", "f32": "TF32"}


class Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    bytes: float


class Instruction(NamedTuple):
    name: str
    results: list[Array]
    opcode: str
    operands: list[Array]
    attributes: str
    sources: list[str]

    def called(self, key: str) -> list[str]:
        """The computations that an attribute names."""
        found = re.search(rf"\b{key}=(\{{.*?\}}|%[\w.-]+)", self.attributes)
        return re.findall(r"%([\w.-]+)", found[1]) if found else []


@dataclasses.dataclass
class Work:
    """One card's share of one call.

    Attributes:
        moved: Bytes of every kernel's operands and results. One that reads or rewrites a
            slice of an array is charged for that slice.
        exchanged: Bytes of the arrays that go through collectives, each at its larger end.
        products: Floating-point operations in matrix products, by precision.
        seconds: A roofline estimate: each launch at the peak rate that binds it, in sequence.
    """

    moved: float = 0
    launches: int = 0
    exchanged: float = 0
    seconds: float = 0
    products: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "Work", times: int = 1) -> None:
        self.moved += times * other.moved
        self.launches += times * other.launches
        self.exchanged += times * other.exchanged
        self.seconds += times * other.seconds
        self.products.update({name: times * x for name, x in other.products.items()})


def _arrays(text: str) -> list[Array]:
    found = []
    for dtype, bits, axes in _ARRAY.findall(text):
        shape = tuple(int(n) for n in axes.split(",") if n)
        found.append(Array(dtype, shape, math.prod(shape) * int(bits or 8) / 8))
    return found


def _instructions(body: str) -> list[Instruction]:
    parsed = _INSTRUCTION.findall(body)
    results = {name: _arrays(kind) for name, kind, *_ in parsed}
    return [
        Instruction(
            name,
            results[name],
            opcode,
            [x for operand in re.findall(r"%([\w.-]+)", operands) for x in results[operand]],
            attributes,
            re.findall(r"%([\w.-]+)", operands),
        )
        for name, _, opcode, operands, attributes in parsed
    ]


def _size(arrays: list[Array]) -> float:
    return sum(x.bytes for x in arrays)


def _product(x: Instruction) -> dict[str, int]:
    """The operations of a `dot` or a call to cuBLAS."""
    axes = re.search(r'lhs_contracting_dim\w*"?[=:][{\[](.*?)[}\]]', x.attributes)
    if not axes:
        return {}
    left = x.operands[0]
    depth = math.prod(left.shape[int(axis)] for axis in re.findall(r"\d+", axes[1]))
    is_exact = left.dtype == "f32" and "highest" in x.attributes.lower()
    precision = "float32" if is_exact else _PRECISIONS.get(left.dtype, left.dtype)
    return {precision: 2 * depth * math.prod(x.results[0].shape)}


def _untouched(kernel: list[Instruction]) -> float:
    """The bytes of a kernel's operands and results that lie outside the slices that it uses."""

    def users(name: str) -> list[tuple[Instruction, str]]:
        direct = [x for x in kernel if name in x.sources]
        return [
            y for x in direct for y in (users(x.name) if x.opcode == "bitcast" else [(x, name)])
        ]

    spared = 0.0
    for array in (x for x in kernel if x.opcode == "parameter"):
        whole, uses = _size(array.results), users(array.name)
        reads = [x for x, _ in uses if x.opcode in ("slice", "dynamic-slice")]
        writes = [x for x, y in uses if x.opcode == "dynamic-update-slice" and x.sources[0] == y]
        if uses and len(reads) + len(writes) == len(uses):
            spared += max(0, whole - sum(_size(x.results) for x in reads))
        spared += sum(whole - x.operands[1].bytes for x in writes)
    return spared


class Program:
    """A compiled module, as `as_text` prints it."""

    def __init__(self, text: str) -> None:
        found = _COMPUTATION.findall(re.sub(r", metadata=\{.*?\}", "", text))
        self.computations = {name: _instructions(body) for _, name, body in found}
        (self.entry,) = (name for is_entry, name, _ in found if is_entry)

    def work(self, computation: str | None = None) -> Work:
        """A branch counts at its costliest, and a loop of unknown length once."""
        total = Work()
        for x in self.computations[computation or self.entry]:
            if x.opcode == "conditional":
                branches = x.called("branch_computations") or x.called("true_computation")
                branches += x.called("false_computation")
                total.add(max(map(self.work, branches), key=lambda work: work.moved))
            elif x.opcode == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', x.attributes)
                total.add(self.work(*x.called("body")), int(trips[1]) if trips else 1)
            elif x.opcode in ("call", "async-start"):
                total.add(self.work(*x.called("to_apply"), *x.called("calls")))
            elif not _FREE.fullmatch(x.opcode):
                total.add(self._launch(x))
        return total

    def _launch(self, x: Instruction) -> Work:
        given, made = _size(x.operands), _size(x.results)
        if _COLLECTIVE.match(x.opcode):
            # The start of a gather or a permutation lists its operands among its results.
            made -= given * (x.opcode in ("all-gather-start", "collective-permute-start"))
            return Work(launches=1, exchanged=max(given, made), seconds=max(given, made) / LINK)
        if x.opcode in ("slice", "dynamic-slice", "dynamic-update-slice"):
            given = made = x.operands[1].bytes if "update" in x.opcode else made
        made -= given * (x.opcode == "fusion-start")
        if "cublas" in x.attributes:
            # Its other result is scratch space.
            made = x.results[0].bytes
        bodies = [self.computations[name] for name in x.called("calls")]
        work = Work(given + made - sum(map(_untouched, bodies)), 1)
        for part in self._fused(x):
            work.products.update(_product(part))
        computing = sum(n / RATES[precision] for precision, n in work.products.items())
        work.seconds = max(work.moved / MEMORY, computing)
        return work

    def _fused(self, x: Instruction) -> list[Instruction]:
        inner = [y for name in x.called("calls") for y in self.computations[name]]
        return [x, *(z for y in inner for z in self._fused(y))]
