"""Straight-line C for scalar values, over one element or several neighbouring ones.

On a CPU, neighbours are computed as explicit vectors. On a GPU only loads and stores are vectors.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from symcl.codegen.emit.cpu_maths import in_safe_pieces, own_definitions
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.kernel import KernelWriter, literal_text, memory_type, register_dtype, register_type
from symcl.graph.dtypes import is_float
from symcl.graph.scalar.table import Snippet
from symcl.graph.shapes.integers import (
    Integer,
    coefficient_of,
    exact_quotient,
    index,
    substitute,
    symbol_of,
    symbols_of,
)
from symcl.graph.traversal import postorder
from symcl.opt.ir.expansion import Binding
from symcl.opt.ir.tensors import Source, Tensor, address_of
from symcl.opt.ir.values import (
    ALWAYS,
    NEVER,
    Call,
    Checked,
    Choose,
    Convert,
    IndexValue,
    Literal,
    Read,
    Value,
    conditions,
    literal,
    walk,
    within,
)
from symcl.opt.scheduling.groups import CACHED, Member

_ROUND_TO_HALF = """
float round_to_half(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (half *)&bits);
    return vload_half(0, (half *)&bits);
}"""

# NVIDIA's assembler widens a negated short as if it could not wrap. Extending its sign by hand mends that.
_WRAP_SHORT = """
short wrap_short(short x) {
#ifdef __NV_CL_C_VERSION
    int wide = x;
    asm("prmt.b32 %0, %0, 0, 0x9910;" : "+r"(wide));
    return wide;
#else
    return x;
#endif
}"""

# PoCL's vector loads and stores of halves crash unless the whole vector is aligned, so they work on a private copy.
_HALF_VECTORS = """
INLINE_CALLS float$N load_half$N(global const half *place) {
    const ushort$N bits = vload$N(0, (global const ushort *)place);
    return vload_half$N(0, (const half *)&bits);
}
INLINE_CALLS void store_half$N(float$N x, global half *place) {
    ushort$N bits;
    vstore_half$N_rte(x, 0, (half *)&bits);
    vstore$N(bits, 0, (global ushort *)place);
}"""

# NVIDIA's driver would move each half of a vector on its own.
_ALIGNED_HALF_VECTORS = """
float$N load_half$N(global const half *place) {
    const ushort$N bits = *(global const ushort$N *)place;
    return vloada_half$N(0, (const half *)&bits);
}
void store_half$N(float$N x, global half *place) {
    ushort$N bits;
    vstorea_half$N_rte(x, 0, (half *)&bits);
    *(global ushort$N *)place = bits;
}"""


def lane_index(width: int) -> Integer:
    """Which of the neighbouring elements."""
    return index("lane", width)


@dataclass(frozen=True)
class Code:
    """Where a value is: one C name for all lanes, one name for each lane, or one `packed` vector."""

    dtype: str
    names: tuple[str, ...]
    packed: bool = False

    @property
    def uniform(self) -> bool:
        """Whether all lanes hold the same scalar."""
        return len(self.names) == 1 and not self.packed

    def lane(self, number: int) -> str:
        """One lane, as a scalar."""
        return f"{self.names[0]}.s{number:x}" if self.packed else self.names[0 if self.uniform else number]

    def vector(self, width: int) -> str:
        """All lanes, as a vector."""
        if self.packed or width == 1:
            return self.names[0]
        return f"(({register_type(self.dtype, width)})({', '.join(self.names)}))"


def _snippet(choices: Snippet | None, dtype: str) -> str | None:
    if choices is None or isinstance(choices, str):
        return choices
    return next((text for kinds, text in choices.items() if np.dtype(dtype).kind in kinds), None)


def _definitions(support: str, snippet: str, c_type: str) -> list[str]:
    """The row's C functions for one type, one by one, since rows may share some. None if the snippet calls none."""
    if "$T" in support and "_{T}" not in snippet:
        return []
    support = support.replace("$T", c_type).replace("$W", "ulong" if c_type.endswith("long") else "uint")
    return [part for part in re.split(r"(?<=\n})\n", support) if part.strip()]


def _mask_type(dtype: str, width: int) -> str:
    return register_type(f"int{np.dtype(register_dtype(dtype)).itemsize * 8}", width)


def _is_inside(read: Read) -> bool:
    """Whether the element exists even where the mask fails."""
    return not conditions(
        c for place, n in zip(read.position, read.tensor.shape, strict=True) for c in within(place, n)
    )


class Block:
    """Statements for one position of a group's loop indices, which `binding` gives in the template's variables."""

    loads_ahead = False

    def __init__(self, writer: KernelWriter, binding: Binding, width: int = 1, members: Iterable[Member] = ()) -> None:
        self.writer, self.binding, self.width = writer, binding, width
        self.lines: list[str] = []
        self.indices = Indices(writer, self.lines)
        self.codes: dict[Value, Code] = {}
        self.results: dict[Tensor, Code] = {}  # of the group's members that the template has computed
        self._bodies: Mapping[Tensor, Value] = {m.tensor: m.body for m in members if m.body and not m.reducer}
        self._loaded: dict[tuple[Tensor, Integer, frozenset[Integer]], Code] = {}
        self._packs = writer.setting.target.is_cpu and width > 1
        self._lane = symbol_of(lane_index(width)) if width > 1 else None

    def elsewhere(self, binding: Binding, members: Iterable[Member]) -> "Block":
        """A block for another position, which adds to the same statements and reuses their divisions and loads."""
        other = Block(self.writer, binding, self.width, members)
        other.lines, other.indices, other._loaded = self.lines, self.indices, self._loaded
        return other

    def take(self) -> str:
        """The statements written since the last call."""
        text = "\n".join(self.lines)
        self.lines.clear()
        return text

    def evaluate(self, value: Value) -> Code:
        """Write whatever the value still needs."""
        for pending in postorder([value], self._needs):
            if pending not in self.codes:
                self.codes[pending] = self._write(pending)
        return self.codes[value]

    def member(self, member: Member) -> Code:
        """The member's value at this position."""
        return self.results.get(member.tensor) or self.evaluate(self._bodies[member.tensor])

    def _needs(self, value: Value) -> Sequence[Value]:
        if value in self.codes:
            return ()
        if isinstance(value, Read) and value.tensor in self._bodies and value.tensor not in self.results:
            return (self._bodies[value.tensor],)
        return value.children

    def _write(self, value: Value) -> Code:
        operands = [self.codes[child] for child in value.children]
        if isinstance(value, Literal):
            return Code(value.dtype, (literal_text(value),))
        if isinstance(value, Read):
            if value.tensor in self.results or value.tensor in self._bodies:
                return self.results.get(value.tensor) or self.codes[self._bodies[value.tensor]]
            return self._load(value, operands)
        if isinstance(value, Call):
            return self._call(value, operands)
        if isinstance(value, Convert):
            return self._convert(operands[0], value.dtype)
        if isinstance(value, Choose):
            return self._choose(value, *operands)
        if isinstance(value, IndexValue):
            return self._index_value(value)
        assert isinstance(value, Checked)
        return self._checked(value, operands[0])

    def _name(self, c_type: str, expression: str) -> str:
        name = self.writer.fresh()
        self.lines.append(f"const {c_type} {name} = {expression};")
        return name

    def _lanes(self, dtype: str, uniform: bool, expression: Callable[[int], str]) -> Code:
        count = 1 if uniform else self.width
        return Code(dtype, tuple(self._name(register_type(dtype), expression(lane)) for lane in range(count)))

    def _computed(self, dtype: str, uniform: bool, expression: Callable[[int], str]) -> Code:
        """The result of arithmetic, lane by lane."""
        if dtype != "int16" or self.writer.setting.target.is_cpu:
            return self._lanes(dtype, uniform, expression)
        self.writer.require(_WRAP_SHORT)
        return self._lanes(dtype, uniform, lambda lane: f"wrap_short({expression(lane)})")

    def _vector(self, dtype: str, expression: str) -> Code:
        return Code(dtype, (self._name(register_type(dtype, self.width), expression),), packed=True)

    def _varies(self, integer: Integer) -> bool:
        return self._lane in symbols_of(integer)

    def at(self, integer: Integer, lane: int) -> Integer:
        """The integer in one lane."""
        return substitute(integer, {self._lane: lane}) if self._lane else integer

    def _conditions(self, members: Iterable[Integer]) -> frozenset[Integer]:
        """The conditions at this position, rid of the lane where all lanes agree."""
        bound = [substitute(member, self.binding) for member in members]
        return conditions(
            c // self.width if self._varies(c) and not self._varies(c // self.width) else c for c in bound
        )

    def _test(self, members: frozenset[Integer], lane: int) -> str:
        return self.indices.test(conditions(self.at(member, lane) for member in members))

    def _call(self, value: Call, operands: list[Code]) -> Code:
        function, dtype = value.function, operands[-1].dtype
        uniform = all(operand.uniform for operand in operands)
        vector = _snippet(function.vector, dtype) if self._packs and not uniform else None
        snippet = vector or _snippet(function.c, dtype)
        if snippet is None:
            raise TypeError(f"{function} has no OpenCL C for {dtype}. Cast its arguments to another dtype.")
        c_type, bits = register_type(dtype, self.width if vector else 1), np.dtype(dtype).itemsize * 8
        own = own_definitions(function, c_type) if self.writer.setting.target.is_cpu else []
        if own:
            snippet = function.name + "_{T}({0})"
        for definition in own or _definitions(function.support, snippet, c_type):
            self.writer.require(definition)
        names = {"T": c_type, "W": "ulong" if bits == 64 else "uint", "BITS": bits, "N": self.width}
        if vector:
            arguments = [operand.vector(self.width) for operand in operands]
            snippet = in_safe_pieces(function, snippet, c_type)
            return self._vector(value.dtype, snippet.format(*arguments, M=_mask_type(dtype, self.width), **names))
        return self._computed(
            value.dtype, uniform, lambda lane: snippet.format(*(x.lane(lane) for x in operands), **names)
        )

    def _convert(self, operand: Code, dtype: str) -> Code:
        if register_dtype(operand.dtype) == dtype:
            return Code(dtype, operand.names, operand.packed)
        # C leaves a float that does not fit undefined, where NumPy wraps it through a wider integer.
        wraps = is_float(operand.dtype) and dtype in ("int8", "int16", "uint8", "uint16", "uint32")
        if self._packs and operand.packed and dtype != "float16" and not wraps:
            vector, zero = operand.vector(self.width), f"({register_type(operand.dtype, self.width)})0"
            if dtype == "bool":
                return self._vector(dtype, f"-convert_int{self.width}({vector} != {zero})")
            return self._vector(dtype, f"convert_{register_type(dtype, self.width)}({vector})")
        if dtype == "float16":
            self.writer.require(_ROUND_TO_HALF)
        cast = f"({register_type(dtype)}){'(long)' * wraps}{{}}"
        form = {"bool": "{} != 0", "float16": "round_to_half((float){})"}.get(dtype, cast)
        return self._computed(dtype, operand.uniform, lambda lane: form.format(operand.lane(lane)))

    def _ramp(self, integer: Integer, dtype: str) -> str | None:
        """A vector of an integer that grows evenly from lane to lane."""
        step = coefficient_of(integer, self._lane) if self._packs and self._lane else None
        if not isinstance(step, int):
            return None
        self.writer.covers(integer)
        vector, steps = register_type(dtype, self.width), ", ".join(str(lane * step) for lane in range(self.width))
        return f"(({vector})(({register_type(dtype)}){self.indices.text(self.at(integer, 0))}) + ({vector})({steps}))"

    def _index_value(self, value: IndexValue) -> Code:
        integer = substitute(value.integer, self.binding)
        self.writer.covers(integer)
        if self._varies(integer) and value.dtype in ("int32", "int64") and (ramp := self._ramp(integer, value.dtype)):
            return self._vector(value.dtype, ramp)
        return self._lanes(value.dtype, not self._varies(integer), lambda n: self.indices.text(self.at(integer, n)))

    def _choose(self, value: Choose, inside: Code, outside: Code) -> Code:
        members, width = self._conditions(value.conditions), self.width
        if not members or members == NEVER:
            return outside if members else inside
        varies = any(map(self._varies, members))
        if self._packs and (inside.packed or outside.packed):
            yes, no = inside.vector(width), outside.vector(width)
            if not varies:
                return self._vector(value.dtype, f"{self._test(members, 0)} ? {yes} : {no}")
            lone = self._ramp(next(iter(members)), "int64") if len(members) == 1 else None
            flags = ", ".join(f"-({self._test(members, lane)})" for lane in range(width)) if lone is None else ""
            mask = f"{lone} >= (long{width})0" if lone else f"(int{width})({flags})"
            return self._vector(value.dtype, f"select({no}, {yes}, convert_{_mask_type(value.dtype, width)}({mask}))")
        uniform = not varies and inside.uniform and outside.uniform
        return self._lanes(
            value.dtype, uniform, lambda n: f"{self._test(members, n)} ? {inside.lane(n)} : {outside.lane(n)}"
        )

    def _checked(self, value: Checked, operand: Code) -> Code:
        self.writer.covers(value.check.extent)
        extent, word = self.indices.text(value.check.extent), f"{self.writer.status()} + {value.check.number}"

        def position(lane: int) -> str:
            given = operand.lane(lane)
            i = self._name("long", f"min({given}, (ulong)LONG_MAX)" if operand.dtype == "uint64" else given)
            wrong = self._name("int", f"{i} < -(long){extent} || {i} >= {extent}")
            self.lines.append(f"if ({wrong}) atomic_xchg({word}, convert_int_sat({i}));")
            return f"{wrong} ? 0 : {i} < 0 ? {i} + {extent} : {i}"

        return self._lanes(value.dtype, operand.uniform, position)

    def _is_vector_access(self, tensor: Tensor, address: Integer, strides: Iterable[Integer] = ()) -> bool:
        """Whether the lanes are neighbours in memory, aligned as a GPU needs them."""
        if self._lane is None or coefficient_of(address, self._lane) != 1:
            return False
        parts = (self.at(address, 0), tensor.offset, *strides)
        return self._packs or all(exact_quotient(part, self.width) is not None for part in parts)

    def _require_half_vectors(self) -> None:
        self.writer.require((_HALF_VECTORS if self._packs else _ALIGNED_HALF_VECTORS).replace("$N", str(self.width)))

    def _load(self, read: Read, lookups: list[Code]) -> Code:
        tensor = read.tensor
        if isinstance(tensor, Source) and tensor.by_value:
            return Code(read.dtype, (self.writer.buffer(tensor),))
        address, mask = substitute(address_of(read), self.binding), self._conditions(read.mask)
        if mask == NEVER:
            return self.evaluate(literal(0, read.dtype))
        if lookups:
            return self._new_load(read, address, mask, lookups)
        # Without its mask, a parameter that each tap of a window reads is loaded once. The `Choose` still selects.
        if mask and not self.loads_ahead and self.writer.setting.estimate(tensor.size) <= CACHED and _is_inside(read):
            mask = ALWAYS
        if (key := (tensor, address, mask)) not in self._loaded:
            self._loaded[key] = self._new_load(read, address, mask, lookups)
        return self._loaded[key]

    def _new_load(self, read: Read, address: Integer, mask: frozenset[Integer], lookups: list[Code]) -> Code:
        tensor, dtype, width = read.tensor, read.dtype, self.width
        buffer = self.writer.buffer(tensor)
        strides = [tensor.stride(axis) for axis, _ in read.lookups]

        def place(lane: int) -> str:
            found = zip(lookups, strides, strict=True)
            jumps = [f"(index_t){code.lane(lane)} * {self.indices.text(stride)}" for code, stride in found]
            return " + ".join([self.indices.text(self.at(address, lane)), *jumps])

        def pointer(lane: int) -> str:
            if mask and self.loads_ahead:
                return f"({self._test(mask, lane)} ? {buffer} + {place(lane)} : {self.writer.zeros(dtype)})"
            return f"({buffer} + {place(lane)})"

        def guarded(load: str, lane: int, lanes: int) -> str:
            branches = mask and not self.loads_ahead
            return f"{self._test(mask, lane)} ? {load} : ({register_type(dtype, lanes)})0" if branches else load

        together = not any(map(self._varies, mask)) and all(code.uniform for code in lookups)
        # NVIDIA's assembler can lose the odd lanes of a vector of shorts that all of a warp's work-items load.
        is_safe = dtype not in ("int16", "uint16") or self.writer.setting.target.is_cpu
        if together and is_safe and self._is_vector_access(tensor, address, strides):
            if dtype == "float16":
                self._require_half_vectors()
                load = f"load_half{width}({pointer(0)})"
            elif self._packs:
                load = f"vload{width}(0, {pointer(0)})"
            else:
                load = f"*(global const {memory_type(dtype)}{width} *){pointer(0)}"
            return self._vector(dtype, guarded(f"convert_int{width}({load})" if dtype == "bool" else load, 0, width))
        form = "vload_half(0, {})" if dtype == "float16" else "*{}"
        return self._lanes(
            dtype, together and not self._varies(address), lambda n: guarded(form.format(pointer(n)), n, 1)
        )

    def piece(self, read: Read) -> tuple[str, str, str] | None:
        """The buffer, the first lane's address and the mask of a read that is one aligned vector, if it is."""
        address, mask = substitute(address_of(read), self.binding), self._conditions(read.mask)
        if read.lookups or any(map(self._varies, mask)) or not self._is_vector_access(read.tensor, address):
            return None
        return self.writer.buffer(read.tensor), self.indices.text(self.at(address, 0)), self._test(mask, 0)

    def store(self, tensor: Tensor, address: Integer, code: Code) -> None:
        """Write a value to memory."""
        buffer, address = self.writer.buffer(tensor, writes=True), substitute(address, self.binding)
        if self._is_vector_access(tensor, address):
            width, pointer = self.width, f"{buffer} + {self.indices.text(self.at(address, 0))}"
            vector = f"convert_uchar{width}({code.vector(width)})" if tensor.dtype == "bool" else code.vector(width)
            if tensor.dtype == "float16":
                self._require_half_vectors()
                self.lines.append(f"store_half{width}({vector}, {pointer});")
            elif self._packs:
                self.lines.append(f"vstore{width}({vector}, 0, {pointer});")
            else:
                self.lines.append(f"*(global {memory_type(tensor.dtype)}{width} *)({pointer}) = {vector};")
            return
        form = f"vstore_half_rte({{1}}, {{0}}, {buffer});" if tensor.dtype == "float16" else f"{buffer}[{{0}}] = {{1}};"
        for lane in range(self.width if self._varies(address) else 1):
            self.lines.append(form.format(self.indices.text(self.at(address, lane)), code.lane(lane)))

    def _to_store(self, member: Member) -> Code:
        body = self._bodies.get(member.tensor)
        if isinstance(body, Convert) and (body.dtype, body.operand.dtype) == ("float16", "float32"):
            return self.results.get(member.tensor) or self.evaluate(body.operand)  # the store itself rounds
        return self.member(member)

    def store_members(self, members: Iterable[Member]) -> None:
        """Compute the members, then store them, so that no store holds up a load."""
        for member, code in [(member, self._to_store(member)) for member in members]:
            self.store(member.tensor, member.address, code)

    def variable(self, dtype: str, initial: Code, lanes: bool) -> Code:
        """Declare something to `assign` to, with a place for each lane if `lanes`."""
        if lanes and self._packs:
            code = Code(dtype, (self.writer.fresh("a"),), packed=True)
            self.lines.append(f"{register_type(dtype, self.width)} {code.names[0]} = {initial.vector(self.width)};")
            return code
        code = Code(dtype, tuple(self.writer.fresh("a") for _ in range(self.width if lanes else 1)))
        self.lines += [f"{register_type(dtype)} {name} = {initial.lane(n)};" for n, name in enumerate(code.names)]
        return code

    def assign(self, variable: Code, code: Code) -> None:
        """Give a variable a new value."""
        if variable.packed:
            self.lines.append(f"{variable.names[0]} = {code.vector(self.width)};")
        else:
            self.lines += [f"{name} = {code.lane(lane)};" for lane, name in enumerate(variable.names)]


class FetchBlock(Block):
    """For loads that are issued long before their use. A masked one reads a buffer of zeros instead.

    A branch or a select after the load would make the work-item wait for it there and then.
    """

    loads_ahead = True

    def _choose(self, value: Choose, inside: Code, outside: Code) -> Code:
        loads = [part for part in walk([value.inside]) if isinstance(part, Read | Literal | IndexValue)]
        masked = all(
            part.mask >= value.conditions and not (isinstance(part.tensor, Source) and part.tensor.by_value)
            if isinstance(part, Read)
            else part is literal(0, part.dtype)
            for part in loads
        )
        # An operand's formula only moves and casts elements, so a zero that is loaded stays zero.
        return (
            inside if masked and value.outside is literal(0, value.dtype) else super()._choose(value, inside, outside)
        )
