"""Give the small operations around a quantized cache to the C++ kernels, which saves their calls.

    packed, scales = encode(rotate(k), rotate(v))    ->    native_store(keys, ..., k, v, index)
    write_slots_(keys, index, packed); ...
    rotate(fused_attention(rotate(q), ...))                fused_attention(q, ..., rotated=True)

A quantized cache holds its vectors *rotated* (``ops/quantize.py``). The state must already be
updated in place, so the order of the nodes matters. Whatever has other readers stays as it is, as
the keys of a 4-bit cache do for their residuals.
"""

from typing import NamedTuple

import torch
from torch import fx
from torch.fx import Node

from sh_compile.kernels import FUSED_ATTENTION, NATIVE_STORE, encode_by_kernel, rotate_by_kernel
from sh_compile.ops import slots
from ...ir import before, graphs, origin
from ...ir.nodes import aten, result_number, source

OUTPUT = 0  # among the results of `fused_attention`


class Write(NamedTuple):
    """``write_slots_(state, index, entries(result, read_slots(state, index), real))``."""

    result: Node  # of the encoding
    entries: Node
    write: Node


def fuse_quantization(gm: fx.GraphModule) -> fx.GraphModule:
    for site in graphs.find(gm, FUSED_ATTENTION):
        _fuse_rotations(site)
    for encoding in graphs.find(gm, encode_by_kernel):
        writes = _find_writes(encoding)
        if writes is not None:
            _fuse_writes(gm, encoding, writes)
    gm.recompile()
    return gm


def _fuse_rotations(site: Node) -> None:
    query = site.kwargs["query"]
    assert isinstance(query, Node)
    outputs = [user for user in site.users if result_number(user) == OUTPUT]
    back = _only_reader(outputs[0], rotate_by_kernel) if len(outputs) == 1 else None
    if back is None or not _is_private_rotation(query):
        return
    site.kwargs = {**site.kwargs, "query": source(query), "rotated": True}
    back.replace_all_uses_with(outputs[0])
    _erase_unread(query, back)


def _find_writes(encoding: Node) -> list[Write] | None:
    """Return the writes of the keys, the values and their scales, if nothing else reads them."""
    writes = []
    for result in sorted(encoding.users, key=result_number):
        entries = _only_reader(result, slots.entries)
        write = None if entries is None else _only_reader(entries, slots.write_slots_)
        if entries is None or write is None:
            return None
        # A ring also attends to what a write displaces. Inductor would move that read after the
        # kernel, and copy the whole ring to keep it right.
        if _only_reader(source(entries, 1), slots.entries) is None:
            return None
        writes.append(Write(result, entries, write))
    return writes if len(writes) == 4 else None


def _fuse_writes(gm: fx.GraphModule, encoding: Node, writes: list[Write]) -> None:
    given = encoding.all_input_nodes  # the keys and the values
    rotated = all(map(_is_private_rotation, given))
    vectors = list(map(source, given)) if rotated else given
    keys, values, key_scales, value_scales = (source(each.write) for each in writes)
    last = max(writes, key=lambda each: each.write)
    with before(gm, last.write, origin(last.write).group) as emit:
        new_keys, new_values = (emit(aten.to.dtype, x, torch.float32) for x in vectors)
        emit(
            NATIVE_STORE,
            keys=keys,
            values=values,
            key_scales=key_scales,
            value_scales=value_scales,
            new_keys=new_keys,
            new_values=new_values,
            index=source(last.write, 1),
            real=source(last.entries, 2),
            bits=encoding.args[1],
            rotated=rotated,
        )
    for result, entries, write in writes:
        _erase_unread(write, entries, source(entries, 1), result)
    _erase_unread(encoding, *given)


def _only_reader(node: Node, target: object) -> Node | None:
    readers = list(node.users)
    return readers[0] if len(readers) == 1 and readers[0].target is target else None


def _is_private_rotation(node: Node) -> bool:
    return node.target is rotate_by_kernel and len(node.users) == 1


def _erase_unread(*nodes: Node) -> None:
    for node in nodes:
        if not node.users:
            node.graph.erase_node(node)
