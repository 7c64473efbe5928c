"""Basic blocks: straight-line statements for values of the loop IR, over one element or several neighbouring ones.

On a CPU, neighbours are computed as explicit vectors. On a GPU only loads and stores are vectors.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from symcl.codegen.emit import narrow_floats, ptxas
from symcl.codegen.emit.c_types import literal_text, register_bytes, register_type
from symcl.codegen.emit.cpu_maths import in_safe_pieces, own_function
from symcl.codegen.emit.indices import Indices
from symcl.codegen.emit.statements import Assign, Body, Declare, Evaluate, If, Let
from symcl.codegen.emit.writer import KernelWriter
from symcl.graph.dtypes import DTYPES, is_float, is_narrow_float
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


def lane_index(width: int) -> Integer:
    """Which of the neighbouring elements."""
    return index("lane", width)


@dataclass(frozen=True)
class Lanes:
    """A value in a kernel's registers: one C name for all lanes, one name for each lane, or one `packed` vector."""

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


def _mask_type(dtype: str, width: int) -> str:
    return register_type(f"int{register_bytes(dtype) * 8}", width)


def _is_inside(read: Read) -> bool:
    """Whether the element exists even where the mask fails."""
    return not conditions(
        c for place, n in zip(read.position, read.tensor.shape, strict=True) for c in within(place, n)
    )


class Block:
    """A basic block for one position of a group's loop indices, which `binding` gives in the kernel's variables."""

    loads_ahead = False

    def __init__(self, writer: KernelWriter, binding: Binding, width: int = 1, members: Iterable[Member] = ()) -> None:
        self.writer, self.binding, self.width = writer, binding, width
        self.body = Body()
        self.indices = Indices(writer, self.body)
        self.values: dict[Value, Lanes] = {}
        self.results: dict[Tensor, Lanes] = {}  # of the group's members that are computed already
        self._bodies: Mapping[Tensor, Value] = {m.tensor: m.body for m in members if m.body and not m.reducer}
        self._loaded: dict[tuple[Tensor, Integer, frozenset[Integer]], Lanes] = {}
        self._is_vectorised = writer.heuristics.explicit_vectors and width > 1
        self._lane = symbol_of(lane_index(width)) if width > 1 else None

    def elsewhere(self, binding: Binding, members: Iterable[Member]) -> "Block":
        """A block for another position, which adds to the same statements and reuses their divisions and loads."""
        other = Block(self.writer, binding, self.width, members)
        other.body, other.indices, other._loaded = self.body, self.indices, self._loaded
        return other

    def take(self) -> Body:
        """The statements written since the last call."""
        taken = Body(self.body)
        self.body.clear()
        return taken

    def evaluate(self, value: Value) -> Lanes:
        """Write whatever the value still needs."""
        for pending in postorder([value], self._needs):
            if pending not in self.values:
                self.values[pending] = self._write(pending)
        return self.values[value]

    def member(self, member: Member) -> Lanes:
        """The member's value at this position."""
        return self.results.get(member.tensor) or self.evaluate(self._bodies[member.tensor])

    def _needs(self, value: Value) -> Sequence[Value]:
        if value in self.values:
            return ()
        if isinstance(value, Read) and value.tensor in self._bodies and value.tensor not in self.results:
            return (self._bodies[value.tensor],)
        return value.children

    def _write(self, value: Value) -> Lanes:
        operands = [self.values[child] for child in value.children]
        if isinstance(value, Literal):
            return Lanes(value.dtype, (literal_text(value),))
        if isinstance(value, Read):
            if value.tensor in self.results or value.tensor in self._bodies:
                return self.results.get(value.tensor) or self.values[self._bodies[value.tensor]]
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
        self.body.append(Let(name, expression, c_type))
        return name

    def _lanes(self, dtype: str, uniform: bool, expression: Callable[[int], str]) -> Lanes:
        count = 1 if uniform else self.width
        return Lanes(dtype, tuple(self._name(register_type(dtype), expression(lane)) for lane in range(count)))

    def _computed(self, dtype: str, uniform: bool, expression: Callable[[int], str]) -> Lanes:
        """The result of arithmetic, lane by lane."""
        if dtype != "int16" or not self.writer.heuristics.avoids_ptxas_faults:
            return self._lanes(dtype, uniform, expression)
        self.writer.require(ptxas.WRAP_SHORT)
        return self._lanes(dtype, uniform, lambda lane: f"wrap_short({expression(lane)})")

    def _vector(self, dtype: str, expression: str) -> Lanes:
        return Lanes(dtype, (self._name(register_type(dtype, self.width), expression),), packed=True)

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

    def _opaque(self, operand: Lanes) -> Lanes:
        self.writer.require(ptxas.OPAQUE)
        return self._lanes(operand.dtype, operand.uniform, lambda lane: f"opaque({operand.lane(lane)})")

    def _call(self, value: Call, operands: list[Lanes]) -> Lanes:
        if self.writer.heuristics.avoids_ptxas_faults:
            pairs = zip(value.operands, operands, strict=True)
            operands = [self._opaque(lanes) if ptxas.may_lose_negation(value, x) else lanes for x, lanes in pairs]
        function, dtype = value.function, operands[-1].dtype
        uniform = all(operand.uniform for operand in operands)
        vector = function.expression(dtype, vector=True) if self._is_vectorised and not uniform else None
        expression = vector or function.expression(dtype)
        if expression is None:
            raise TypeError(f"{function} has no OpenCL C for {dtype}. Cast its arguments to another dtype.")
        lanes, bits = self.width if vector else 1, DTYPES[dtype].bits
        if self.writer.heuristics.own_transcendentals:
            expression = own_function(function, dtype, lanes) or expression
        types = {"T": register_type(dtype, lanes), "W": "ulong" if bits == 64 else "uint"}
        for helper in expression.helpers:
            self.writer.require(helper.instantiated(**types))
        text, names = expression.text, {**types, "BITS": bits, "N": self.width}
        if vector:
            arguments, text = [x.vector(lanes) for x in operands], in_safe_pieces(function, text, dtype, lanes)
            return self._vector(value.dtype, text.format(*arguments, M=_mask_type(dtype, lanes), **names))
        return self._computed(value.dtype, uniform, lambda n: text.format(*(x.lane(n) for x in operands), **names))

    def _convert(self, operand: Lanes, dtype: str) -> Lanes:
        if DTYPES[operand.dtype].compute == dtype:
            return Lanes(dtype, operand.names, operand.packed)
        # C leaves a float that does not fit undefined, where NumPy wraps it through a wider integer.
        row = DTYPES[dtype]
        wraps = is_float(operand.dtype) and row.bits < {"i": 32, "u": 64}.get(row.kind, 0)
        if self._is_vectorised and operand.packed and not (wraps or is_narrow_float(dtype)):
            vector, zero = operand.vector(self.width), f"({register_type(operand.dtype, self.width)})0"
            if dtype == "bool":
                return self._vector(dtype, f"-convert_int{self.width}({vector} != {zero})")
            return self._vector(dtype, f"convert_{register_type(dtype, self.width)}({vector})")
        form = "{} != 0" if dtype == "bool" else f"({register_type(dtype)}){'(long)' * wraps}{{}}"
        if is_narrow_float(dtype):
            self.writer.require(narrow_floats.rounding(dtype))
            form = f"round_to_{dtype}({form})"
        return self._computed(dtype, operand.uniform, lambda lane: form.format(operand.lane(lane)))

    def _ramp(self, integer: Integer, dtype: str) -> str | None:
        """A vector of an integer that grows evenly from lane to lane."""
        step = coefficient_of(integer, self._lane) if self._is_vectorised and self._lane else None
        if not isinstance(step, int):
            return None
        self.writer.covers(integer)
        vector, steps = register_type(dtype, self.width), ", ".join(str(lane * step) for lane in range(self.width))
        return f"(({vector})(({register_type(dtype)}){self.indices.text(self.at(integer, 0))}) + ({vector})({steps}))"

    def _index_value(self, value: IndexValue) -> Lanes:
        integer = substitute(value.integer, self.binding)
        self.writer.covers(integer)
        if self._varies(integer) and value.dtype in ("int32", "int64") and (ramp := self._ramp(integer, value.dtype)):
            return self._vector(value.dtype, ramp)
        return self._lanes(value.dtype, not self._varies(integer), lambda n: self.indices.text(self.at(integer, n)))

    def _choose(self, value: Choose, inside: Lanes, outside: Lanes) -> Lanes:
        members, width = self._conditions(value.conditions), self.width
        if not members or members == NEVER:
            return outside if members else inside
        varies = any(map(self._varies, members))
        if self._is_vectorised and (inside.packed or outside.packed):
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

    def _checked(self, value: Checked, operand: Lanes) -> Lanes:
        self.writer.covers(value.check.extent)
        extent, word = self.indices.text(value.check.extent), f"{self.writer.status()} + {value.check.number}"

        def position(lane: int) -> str:
            given = operand.lane(lane)
            i = self._name("long", f"min({given}, (ulong)LONG_MAX)" if operand.dtype == "uint64" else given)
            wrong = self._name("int", f"{i} < -(long){extent} || {i} >= {extent}")
            self.body.append(If(wrong, [Evaluate(f"atomic_xchg({word}, convert_int_sat({i}))")]))
            return f"{wrong} ? 0 : {i} < 0 ? {i} + {extent} : {i}"

        return self._lanes(value.dtype, operand.uniform, position)

    def _is_vector_access(self, tensor: Tensor, address: Integer, strides: Iterable[Integer] = ()) -> bool:
        """Whether the lanes are neighbours in memory, aligned as a GPU needs them."""
        if self._lane is None or coefficient_of(address, self._lane) != 1:
            return False
        parts = (self.at(address, 0), tensor.offset, *strides)
        return self._is_vectorised or all(exact_quotient(part, self.width) is not None for part in parts)

    def _require_vector_access(self, dtype: str) -> None:
        for helper in narrow_floats.vector_access(dtype, self.width, not self._is_vectorised):
            self.writer.require(helper)

    def _load(self, read: Read, lookups: list[Lanes]) -> Lanes:
        tensor = read.tensor
        if isinstance(tensor, Source) and tensor.by_value:
            return Lanes(read.dtype, (self.writer.buffer(tensor),))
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

    def _place(self, address: Integer, lookups: Sequence[tuple[Lanes, Integer]], lane: int) -> str:
        """A lane's whole address, given each computed position with its stride."""
        jumps = [f"(index_t){code.lane(lane)} * {self.indices.text(stride)}" for code, stride in lookups]
        return " + ".join([self.indices.text(self.at(address, lane)), *jumps])

    def _new_load(self, read: Read, address: Integer, mask: frozenset[Integer], lookups: list[Lanes]) -> Lanes:
        tensor, dtype, width = read.tensor, read.dtype, self.width
        buffer = self.writer.buffer(tensor)
        strides = [tensor.stride(axis) for axis, _ in read.lookups]
        place = partial(self._place, address, list(zip(lookups, strides, strict=True)))

        def pointer(lane: int) -> str:
            if mask and self.loads_ahead:
                return f"({self._test(mask, lane)} ? {buffer} + {place(lane)} : {self.writer.zeros(dtype)})"
            return f"({buffer} + {place(lane)})"

        def guarded(load: str, lane: int, lanes: int) -> str:
            branches = mask and not self.loads_ahead
            return f"{self._test(mask, lane)} ? {load} : ({register_type(dtype, lanes)})0" if branches else load

        together = not any(map(self._varies, mask)) and all(code.uniform for code in lookups)
        is_safe = not (self.writer.heuristics.avoids_ptxas_faults and ptxas.may_lose_lanes(dtype))
        if together and is_safe and self._is_vector_access(tensor, address, strides):
            if is_narrow_float(dtype):
                self._require_vector_access(dtype)
                load = f"load_{dtype}x{width}({pointer(0)})"
            elif self._is_vectorised:
                load = f"vload{width}(0, {pointer(0)})"
            else:
                load = f"*(global const {DTYPES[dtype].c_type}{width} *){pointer(0)}"
            return self._vector(dtype, guarded(f"convert_int{width}({load})" if dtype == "bool" else load, 0, width))
        form = narrow_floats.load(dtype, "{}") if is_narrow_float(dtype) else "*{}"
        return self._lanes(
            dtype, together and not self._varies(address), lambda n: guarded(form.format(pointer(n)), n, 1)
        )

    def piece(self, read: Read) -> tuple[str, str, str] | None:
        """The buffer, the first lane's address and the mask of a read that is one aligned vector, if it is."""
        address, mask = substitute(address_of(read), self.binding), self._conditions(read.mask)
        if read.lookups or any(map(self._varies, mask)) or not self._is_vector_access(read.tensor, address):
            return None
        return self.writer.buffer(read.tensor), self.indices.text(self.at(address, 0)), self._test(mask, 0)

    def store_at(self, target: Read, code: Lanes) -> None:
        """Write a value to the element that a read would load."""
        lookups = [(self.evaluate(place), target.tensor.stride(axis)) for axis, place in target.lookups]
        self.store(target.tensor, address_of(target), code, lookups)

    def store(
        self, tensor: Tensor, address: Integer, code: Lanes, lookups: Sequence[tuple[Lanes, Integer]] = ()
    ) -> None:
        """Write a value to memory. Each of the `lookups` is a computed position with its stride."""
        buffer, address = self.writer.buffer(tensor, writes=True), substitute(address, self.binding)
        dtype, together = tensor.dtype, all(place.uniform for place, _ in lookups)
        if together and self._is_vector_access(tensor, address, (stride for _, stride in lookups)):
            width, pointer = self.width, f"{buffer} + {self._place(address, lookups, 0)}"
            vector = f"convert_uchar{width}({code.vector(width)})" if dtype == "bool" else code.vector(width)
            if is_narrow_float(dtype):
                self._require_vector_access(dtype)
                self.body.append(Evaluate(f"store_{dtype}x{width}({vector}, {pointer})"))
            elif self._is_vectorised:
                self.body.append(Evaluate(f"vstore{width}({vector}, 0, {pointer})"))
            else:
                self.body.append(Assign(f"*(global {DTYPES[dtype].c_type}{width} *)({pointer})", vector))
            return
        for lane in range(self.width if self._varies(address) or not together else 1):
            place, value = self._place(address, lookups, lane), code.lane(lane)
            if is_narrow_float(dtype):
                self.body.append(Evaluate(narrow_floats.store(dtype, value, place, buffer)))
            else:
                self.body.append(Assign(f"{buffer}[{place}]", value))

    def _to_store(self, member: Member) -> Lanes:
        body = self._bodies.get(member.tensor)
        if (
            isinstance(body, Convert)
            and is_narrow_float(body.dtype)
            and body.operand.dtype == DTYPES[body.dtype].compute
        ):
            return self.results.get(member.tensor) or self.evaluate(body.operand)  # the store itself rounds
        return self.member(member)

    def store_members(self, members: Iterable[Member]) -> None:
        """Compute the members, then store them, so that no store holds up a load."""
        for member, code in [(member, self._to_store(member)) for member in members]:
            self.store(member.tensor, member.address, code)

    def variable(self, dtype: str, initial: Lanes, per_lane: bool) -> Lanes:
        """Declare something to `assign` to, with a place for each lane or one for all."""
        if per_lane and self._is_vectorised:
            code = Lanes(dtype, (self.writer.fresh("a"),), packed=True)
            self.body.append(Declare(code.names[0], initial.vector(self.width), register_type(dtype, self.width)))
            return code
        code = Lanes(dtype, tuple(self.writer.fresh("a") for _ in range(self.width if per_lane else 1)))
        self.body += [Declare(name, initial.lane(n), register_type(dtype)) for n, name in enumerate(code.names)]
        return code

    def assign(self, variable: Lanes, code: Lanes) -> None:
        """Give a variable a new value."""
        if variable.packed:
            self.body.append(Assign(variable.names[0], code.vector(self.width)))
        else:
            self.body += [Assign(name, code.lane(lane)) for lane, name in enumerate(variable.names)]


class PrefetchBlock(Block):
    """A block for loads that are issued long before their use. A masked one reads a buffer of zeros.

    A branch or a select after the load would make the work-item wait for it there and then.
    """

    loads_ahead = True

    def _choose(self, value: Choose, inside: Lanes, outside: Lanes) -> Lanes:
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
