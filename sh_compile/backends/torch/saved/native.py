"""Blocks compiled ahead of time by AOTInductor, as libraries that need no compiler to load.

A *step* is one run of the model on some tokens of each row. A *block* is a part of the step's graph
that is compiled once, and called for each layer that has it.
"""

import functools
import hashlib
import itertools
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.export import ExportedProgram

from ....frontend.patches import exclusive, quietly
from ....layout.formats.torch_manifest import NATIVE, NativeCode, NativeStep
from ....passes import facts, fuses_every_site, pipeline, unsure_inputs
from ....progress import stage
from ..device import machine
from ..inductor import check_compiler, inductor_options
from ..kernels import built_kernels, load_kernels
from ..runner import Step, TorchRunner
from ..tuning import MANY_ROWS, named_variant, variant_name
from . import tracing


class Kind(NamedTuple):
    """A kind of step. Its code is compiled for these sizes, and takes others unless one is 1."""

    rows: int
    tokens: int


KINDS = {"single": Kind(1, 1), "batch": Kind(4, 1), "any": Kind(3, 128)}
LARGEST_BATCH = 24  # rows; more are better multiplied as a prompt's tokens are


class NativeRunner(TorchRunner):
    """Runs the native libraries of a saved folder, in place of compiling its graph."""

    def open(self, folder: Path, code: NativeCode) -> None:
        if code.kernels is not None:
            load_kernels(folder / code.kernels)
        library = functools.cache(lambda name: _Library(folder / name))
        _use_libraries(self, code.steps, library)
        if code.wide:  # the stored name of the embeddings step
            _use_libraries(self.embeddings_runner(), code.wide, library)
        kinds = {self.evict.kinds[group, False]: name for group, name in code.evictions.items()}
        self.evict.compiled = {kind: library(name).run for kind, name in kinds.items()}
        self.evict.worth_compiling = set(kinds)

    def _variant(self, rows: int, tokens: int) -> Step:
        decodes = tokens == 1 and rows <= LARGEST_BATCH
        kind = "any" if not decodes else "single" if rows == 1 else "batch"
        return self.variants.get(kind, self.uncompiled)

    def _has_all_code_for(self, rows: int) -> bool:
        return True


def _use_libraries(
    runner: TorchRunner, steps: dict[str, NativeStep], library: Callable[[str], "_Library"]
) -> None:
    vars(runner.split).update(runner.split.named_buffers())  # a module is slow to look them up
    for kind, step in steps.items():
        variant = named_variant(step.arrangement)
        compiled = {number for number, name in enumerate(step.libraries) if name}
        unsure = unsure_inputs(runner.split, runner.layout, dense=compiled)
        blocks = zip(step.libraries, facts(runner.split).blocks, unsure, strict=True)
        run = [
            functools.partial(library(name).run_mostly_dense, numbers)
            if name
            else pipeline.with_matmul_variant(block, variant).forward
            for name, block, numbers in blocks
        ]
        runner.variants[kind] = functools.partial(runner.split.forward, run)


class _Library:
    """Native code checks no strides, so its inputs must be contiguous. Its results are."""

    def __init__(self, path: Path) -> None:
        self.code = torch._C._aoti.AOTIModelContainerRunnerCpu(str(path.resolve()), 1)
        # Threads wait here and not inside the library, where they would hold the GIL. The thread
        # that is running the library needs the GIL to call operators that are written in Python.
        self.lock = threading.Lock()

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.run_mostly_dense(range(len(inputs)), *inputs)

    def run_mostly_dense(self, unsure: Iterable[int], *inputs: Tensor) -> Sequence[Tensor]:
        """Run on inputs that are contiguous, but for those that ``unsure`` numbers."""
        dense = list(inputs)
        for number in unsure:
            dense[number] = dense[number].contiguous()
        with self.lock:
            return self.code.run(dense)


def compile_natively(runner: TorchRunner, folder: Path, has_encoder: bool) -> NativeCode:
    """Compile every kind of step, and the evictions, into libraries in ``folder``.

    The embeddings step is compiled too for models that decode with it: encoder-decoders, and those
    whose images shift later positions.
    """
    check_compiler(runner.backend, runner.device)
    (folder / NATIVE).mkdir()
    evictor = runner.evict
    optional_io = runner.optional_io
    done = itertools.count(1)
    plain = None if optional_io.sources else runner
    decodes_embeddings = has_encoder and (optional_io.sources or optional_io.axes)
    embeddings = runner.embeddings_runner() if decodes_embeddings else None
    blocks = sum(
        len(facts(step_runner.split).blocks) * len(KINDS)
        for step_runner in (plain, embeddings)
        if step_runner
    )
    groups = {kind: group for (group, _), kind in evictor.kinds.items()}
    with stage("Compiling ahead of time") as advance:

        def library(*what: Any, threaded: bool = True) -> str:
            name = _compile(tracing.export(*what), folder, threaded)
            advance(next(done), blocks + len(evictor.worth_compiling))
            return name

        steps, embeddings_steps = (
            {
                name: _compile_step(step_runner, kind, library)
                for name, kind in KINDS.items()
                if step_runner
            }
            for step_runner in (plain, embeddings)
        )
        evictions = {}
        for kind in evictor.worth_compiling:
            group = runner.layout.groups[groups[kind]]
            inputs = tracing.eviction_inputs(group, torch.device("cpu"))
            evictions[groups[kind]] = library(evictor.functions[kind], inputs)
    built = built_kernels()
    kernels = _copy(built, folder) if built else None
    return NativeCode(
        machine=machine(), steps=steps, wide=embeddings_steps, evictions=evictions, kernels=kernels
    )


def _compile_step(runner: TorchRunner, kind: Kind, library: Callable[..., str]) -> NativeStep:
    """Compile all blocks. In a step of few tokens, even those that run once take time."""
    variant = runner.matmul_variant(kind.rows if kind.tokens == 1 else MANY_ROWS)
    examples = tracing.block_inputs(runner.split, runner.layout, *kind)
    # Beside the kernels and the matmuls, a decode step has too little work to repay waking threads.
    threaded = kind.tokens > 1 or not fuses_every_site(runner.split, runner.layout)
    library = functools.partial(library, threaded=threaded)
    libraries: list[str | None] = [
        library(pipeline.with_matmul_variant(block, variant).forward, examples[n], block.shapes)
        for n, block in enumerate(facts(runner.split).blocks)
    ]
    return NativeStep(arrangement=variant_name(variant), libraries=libraries)


def _copy(library: Path, folder: Path) -> str:
    """Copy a library into the folder, named for its contents: a process loads a path only once."""
    name = f"{NATIVE}/{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"
    shutil.copyfile(library, folder / name)
    return name


def _compile(program: ExportedProgram, folder: Path, threaded: bool) -> str:
    threads = {"cpp.dynamic_threads": True} if threaded else {"cpp.threads": 1}
    options = inductor_options() | threads
    with tempfile.TemporaryDirectory() as scratch, exclusive(), quietly():
        package = torch._inductor.aoti_compile_and_package(
            program, package_path=f"{scratch}/block.pt2", inductor_configs=options
        )
        with zipfile.ZipFile(package) as archive:
            archive.extractall(scratch)
        (library,) = Path(scratch).rglob("*.so")
        name = _copy(library, folder)
        # It lists the operations that the library leaves to torch.
        if (calls := library.with_suffix(".json")).exists():
            shutil.copyfile(calls, (folder / name).with_suffix(".json"))
    return name
