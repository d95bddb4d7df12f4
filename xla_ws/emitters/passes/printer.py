"""Writes partitions as a Gluon module that a person can read."""

import ast
import functools
import textwrap
from collections.abc import Iterator, Sequence
from importlib import resources

from xla_ws.dtypes import DType, gluon_name
from xla_ws.emitters.ir import program, synchronized, terms
from xla_ws.emitters.ir.program import Block, Program, Statement, find
from xla_ws.emitters.ir.synchronized import CONSUMER_INDEX, Barrier, Partition
from xla_ws.emitters.ir.terms import Buffer, Fragment, Value, Window
from xla_ws.targets.mma import WARP
from xla_ws.utils.printable import printable

_IMPORTS = {
    "tl": "from triton import language as tl",
    "gluon": "from triton.experimental import gluon",
    "gl": "from triton.experimental.gluon import language as gl",
    "hopper": "from triton.experimental.gluon.language.nvidia import hopper",
    "tma": "from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma",
    "ampere": "from triton.experimental.gluon.language.nvidia import ampere",
    "async_copy": "from triton.experimental.gluon.language.nvidia.ampere import async_copy",
    "libdevice": "from triton.language.extra import libdevice",
}
_EVICT_FIRST = "gl.CachePolicy(eviction_policy='evict_first')"
_PRELUDES = "xla_ws.emitters.hopper", "xla_ws.emitters", "xla_ws.emitters.portable"
_INDENT = "    "
_WIDEST_IN_8_BITS = 128
"""Triton has no instruction of 256 columns for int8, and issues two of these."""

type Line = tuple[str, Statement | None]
"""A line of a partition's body, and the statement that it stands for."""


def print_gluon(tile_program: Program, partitions: Sequence[Partition]) -> str:
    """The imports, the helpers in use, a function for each partition, and the kernel."""
    if len(partitions) == 1:
        functions, kernel_body = [], _body(partitions[0])
    else:
        functions = [_function(p.name, _parameters(p), _body(p)) for p in partitions]
        kernel_body = list(_launch(partitions))
    bodies = tuple(partition.body for partition in partitions)
    allocations = _allocations(bodies, partitions[0].warps)
    arguments = [argument.name for argument in tile_program.arguments]
    functions.append(_function(tile_program.name, arguments, [*allocations, *kernel_body]))

    helpers, names = _helpers(_names("\n".join(functions)))
    imports = "\n".join(line for name, line in _IMPORTS.items() if name in names)
    return "\n\n\n".join([imports, *helpers, *functions]) + "\n"


def print_block(block: Block, roles: bool = False) -> str:
    """A tile program at any stage, to be read. With `roles`, each line says who will run it."""

    def role(statement: Statement | None) -> str:
        name = statement.role.name if statement else None
        return f"{name or '':10}".lower() if roles else ""

    return "\n".join(role(statement) + text for text, statement in _block(block, by_warp=False))


def swizzle(shape: Sequence[int], dtype: DType, has_whole_rows: bool = False) -> int:
    """The bytes over which a tile's rows are swizzled in shared memory.

    A slice cannot cut through them, and a consumer takes 64 elements of a transposed tile.
    """
    row = (shape[-1] if has_whole_rows else min(shape[-1], 64)) * dtype.itemsize
    return min(row, 128) if row >= 32 and shape[-2] >= 8 else 0


def _helpers(names: set[str]) -> tuple[list[str], set[str]]:
    """The prelude's functions that some names lead to, and those names with the helpers' own."""
    helpers: list[str] = []
    for name, helper in reversed(_prelude().items()):  # A helper calls only earlier ones.
        if name in names:
            helpers.insert(0, helper)
            names = names | _names(helper)
    return helpers, names


@functools.cache
def _prelude() -> dict[str, str]:
    """The source of each function in the preludes, by its name."""
    text = "".join((resources.files(x) / "prelude.py").read_text() for x in _PRELUDES)
    lines = text.splitlines()
    functions = (node for node in ast.parse(text).body if isinstance(node, ast.FunctionDef))
    return {
        f.name: "\n".join(lines[f.decorator_list[0].lineno - 1 : f.end_lineno]) for f in functions
    }


def _names(source: str) -> set[str]:
    return {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}


def _function(name: str, parameters: list[str], lines: list[str]) -> str:
    head = textwrap.fill(
        f"def {name}({', '.join(parameters)}):", 100, subsequent_indent=2 * _INDENT
    )
    return "\n".join(["@gluon.jit", head, *(_INDENT + line for line in lines)])


def _parameters(partition: Partition) -> list[str]:
    if partition.copies == 1:
        return partition.captures
    return [*partition.captures, f"{CONSUMER_INDEX.name}: gl.constexpr"]


def _allocations(bodies: tuple[Block, ...], warps: int) -> Iterator[str]:
    for buffer in find(Buffer, bodies):
        kind = _shared_type([buffer.slots, *buffer.shape], buffer.dtype, buffer.has_whole_rows)
        yield f"{buffer.name} = gl.allocate_shared_memory({kind})"
        if buffer.fill is not None:
            layout = f"gl.BlockedLayout([1, 2], [2, 16], [{warps}, 1], [1, 0])"
            value = f"{list(buffer.shape)}, {buffer.fill}, {gluon_name(buffer.dtype)}, {layout}"
            yield f"{buffer.name}.index(0).store(gl.full({value}))"
            yield _statement(program.Fence())
    for barrier in find(Barrier, bodies):
        yield f"{barrier.name} = mbarrier.allocate_mbarrier({barrier.slots})"
        yield f"for slot in gl.static_range({barrier.slots}):"
        yield f"{_INDENT}mbarrier.init({barrier.name}.index(slot), count={barrier.count})"


def _shared_type(shape: Sequence[int], dtype: DType, has_whole_rows: bool = False) -> str:
    layout = f"gl.NVMMASharedLayout({swizzle(shape, dtype, has_whole_rows)}, {8 * dtype.itemsize})"
    return f"{gluon_name(dtype)}, {list(shape)}, {layout}"


def _launch(partitions: Sequence[Partition]) -> Iterator[str]:
    """The first partition keeps the kernel's own warps, and gets the registers that are left."""
    running = [(p, index) for p in partitions for index in range(p.copies)]
    yield "gl.warp_specialize("
    yield f"{_INDENT}["
    for partition, index in running:
        arguments = partition.captures
        if partition.copies > 1:
            arguments = [*arguments, str(index)]
        yield f"{2 * _INDENT}({partition.name}, ({', '.join(arguments)})),"
    yield f"{_INDENT}],"
    yield f"{_INDENT}worker_num_warps={[p.warps for p, _ in running[1:]]},"
    yield f"{_INDENT}worker_num_regs={[p.registers for p, _ in running[1:]]},"
    yield ")"


def _body(partition: Partition) -> list[str]:
    return [text for text, _ in listing(partition)]


def listing(partition: Partition) -> Iterator[Line]:
    """The lines of a partition's function: the layouts that it uses, and then its statements."""
    fragments = (x for used in find(Fragment, partition.body) for x in (used.whole, used))
    for name, fragment in {_term(x): x for x in fragments}.items():
        yield f"{name}: gl.constexpr = {_layout(fragment, partition.warps)}", None
    yield from _block(partition.body, partition.by_warp)


def _layout(f: Fragment, warps: int) -> str:
    if f.repeats > 1:
        whole = f"{_term(terms.Zeros(f.whole))}.reshape({[f.rows, f.columns, f.repeats]})"
        return f"gl.SliceLayout(2, {whole}.type.layout)"
    if f.vector:
        lanes, row_warps = min(f.row_threads, WARP), max(f.row_threads // WARP, 1)
        threads, by_warp = [WARP // lanes, lanes], [warps // row_warps, row_warps]
        return f"gl.BlockedLayout([1, {f.vector}], {threads}, {by_warp}, [1, 0])"
    if f.mma_version == 2:
        return f"gl.NVMMADistributedLayout([2, 0], [{warps}, 1], [16, 8])"
    columns = f.columns if f.depth == Fragment.depth else min(f.columns, _WIDEST_IN_8_BITS)
    return f"gl.NVMMADistributedLayout([3, 0], [{warps}, 1], [16, {columns}, {f.depth}])"


def _block(block: Block, by_warp: bool) -> Iterator[Line]:
    for statement in block:
        if statement.note:
            # A note can hold the user's text. It must not be able to end the comment.
            yield f"# {printable(statement.note)}", None
        if isinstance(statement, program.Loop | program.If):
            header, _ = _tidy(f"{_statement(statement)} pass").splitlines()
            yield header, statement
            yield from ((_INDENT + text, inner) for text, inner in _block(statement.body, by_warp))
        else:
            yield _tidy(_statement(statement, by_warp)), statement


def _tidy(code: str) -> str:
    """Drops the parentheses that are not needed."""
    return ast.unparse(ast.parse(code))


def _statement(s: Statement, by_warp: bool = False) -> str:
    """One line, with parentheses to spare."""
    barrier_prefix = "warp_" if by_warp else "mbarrier."
    match s:
        case program.Let():
            return f"{s.target.name} = {_term(s.value)}"
        case program.Loop():
            bounds = [s.start, s.stop] if s.step == 1 else [s.start, s.stop, s.step]
            kind = "gl.static_range" if s.unrolled else "range"
            return f"for {s.variable.name} in {kind}({_terms(bounds)}):"
        case program.If():
            return f"if {_term(s.condition)}:"
        case program.Copy(tensor=terms.Rows() as rows):
            return (
                f"copy({rows.pointer.name}[{_terms([rows.offsets, *s.at])}], to={_term(s.window)})"
            )
        case program.Copy(tensor=terms.Tensor() as tensor):
            return f"copy({tensor.name}[{_terms(s.at)}], to={_term(s.window)})"
        case program.Store():
            verb = "add" if s.adds else "store"
            value = f"{_term(s.value)}.T" if s.transposed else _term(s.value)
            return f"{verb}({value}, to={s.tensor.name}[{_terms(s.at)}])"
        case program.Write():
            return f"{_term(s.window)}.store({_term(s.value)})"
        case program.Put():
            mask = "" if s.mask is None else f", {_term(s.mask)}"
            return f"gl.store({_term(s.address)}, {_term(s.value)}{mask})"
        case program.Effect():
            return _term(s.call)
        case program.Mma():
            use = "" if s.accumulate else ", use_acc=False"
            operands = _terms([s.lhs, s.rhs, s.addend])
            return f"{s.target.name} = hopper.warpgroup_mma({operands}{use}, is_async=True)"
        case program.MmaWait():
            values = _terms(s.values)
            return f"{values} = hopper.warpgroup_mma_wait({s.pending}, deps=({values},))"
        case synchronized.Wait():
            return f"{barrier_prefix}wait({_slot(s.barrier, s.slot)}, {_term(s.parity)})"
        case synchronized.Arrive():
            when = "" if s.when is None else f", pred={_term(s.when)}"
            return f"{barrier_prefix}arrive({_slot(s.barrier, s.slot)}{when})"
        case synchronized.Expect():
            return f"mbarrier.expect({_slot(s.barrier, s.slot)}, {s.bytes})"
        case synchronized.CopyIn():
            barrier, window = _slot(s.barrier, s.window.slot), _term(s.window)
            policy = f", cache_policy={_EVICT_FIRST}" if s.evicts_first else ""
            return f"tma.async_load({s.tensor.name}, [{_terms(s.at)}], {barrier}, {window}{policy})"
        case synchronized.GatherIn(rows=rows):
            where = rows.pointer, rows.offsets, s.column, rows.width, rows.vector, rows.lanes
            return f"gather({_terms([*where, s.window])})"
        case synchronized.ArriveAfterGathers():
            return f"async_copy.mbarrier_arrive({_slot(s.barrier, s.slot)}, increment_count=False)"
        case synchronized.CopyOut():
            verb = "atomic_add" if s.adds else "store"
            return f"tma.async_{verb}({s.tensor.name}, [{_terms(s.at)}], {_term(s.window)})"
        case synchronized.CopyOutWait():
            return f"tma.store_wait({s.pending})"
        case synchronized.Prefetch():
            return _statement(s.copy)
        case synchronized.TileIn():
            return f"copy_tile({_terms([*s.source, s.window])})"
        case synchronized.CommitCopies():
            return "async_copy.commit_group()"
        case synchronized.WaitForCopies():
            return f"async_copy.wait_group({s.pending})"
        case synchronized.SyncThreads():
            return "gl.barrier()"
        case synchronized.WarpMma():
            function = "mma" if isinstance(s.lhs, Window) else "mma_from_registers"
            return f"{s.target.name} = {function}({_terms([s.lhs, s.rhs, s.addend])})"
        case program.Fence():
            return "hopper.fence_async_shared()"
    raise TypeError(f"{s} is not a statement")


def _slot(ring: Barrier | Buffer, slot: Value) -> str:
    return f"{ring.name}.index({_term(slot)})"


def _terms(values: Sequence[Value]) -> str:
    return ", ".join(map(_term, values))


def _term(t: Value) -> str:
    match t:
        case int():
            return f"({t})"
        case terms.Var() | terms.Pointer():
            return t.name
        case terms.Call():
            return f"({t.template.format(*map(_term, t.args))})"
        case Fragment() if t.repeats > 1:
            return f"{_term(t.whole)}_thinned_to_{t.rows}x{t.columns}x{t.repeats}"
        case Fragment(mma_version=2):
            return "layout"
        case Fragment(depth=depth) if depth != Fragment.depth:
            return f"layout_{t.columns}x{depth}"
        case Fragment():
            return f"vectors_{t.vector}" if t.vector else f"layout_{t.columns}"
        case terms.Zeros(fragment=f, dtype=dtype):
            return f"gl.zeros([{f.rows}, {f.columns}], {gluon_name(dtype)}, {_term(f)})"
        case terms.Arange(fragment=f, axis=0):
            return f"gl.arange(0, {f.rows}, gl.SliceLayout(1, {_term(f)}))[:, None]"
        case terms.Arange(fragment=f):
            return f"gl.arange(0, {f.columns}, gl.SliceLayout(0, {_term(f)}))[None, :]"
        case terms.Read():
            return f"{_term(t.window)}.load({_term(t.fragment)})"
        case Window():
            return _window(t)
    raise TypeError(f"{t} is not a value")


def _window(window: Window) -> str:
    text = _slot(window.buffer, window.slot)
    if window.overlaid:
        text += f".reinterpret({_shared_type(window.shape, window.dtype)})"
    for axis, (start, size) in enumerate(zip(window.start, window.shape, strict=True)):
        if size != window.buffer.shape[axis] and not window.overlaid:
            text += f".slice({_term(start)}, {size}, {axis})"
    return f"{text}.permute((1, 0))" if window.transposed else text
