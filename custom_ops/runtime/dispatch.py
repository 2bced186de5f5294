"""The entry point of the kernel code, which is compiled for each instruction set but for no operating system."""

from collections.abc import Callable
from importlib import import_module

from custom_ops.dsl.ffi import export_function
from custom_ops.dsl.jit import create_switch
from custom_ops.runtime.context import KERNEL_ENTRY_SYMBOL, KernelContext, Stage
from custom_ops.runtime.node import Node
from custom_ops.runtime.tables import KERNELS
from ortnorm.schemas.registry import OPS


def _skip_stage(node: Node, context: KernelContext) -> None:
    pass


def _create_op_switch(stage: Stage) -> Callable[[int, tuple], None]:
    """An op's kernel is the module of `custom_ops.op_kernels` that has the same name as its schema's module."""
    modules = [import_module(f"custom_ops.op_kernels.{op.__module__.rpartition('.')[2]}") for op in OPS.values()]
    return create_switch([getattr(module, stage.name, _skip_stage) for module in modules])


_prepack_constants, _compute_outputs = map(_create_op_switch, Stage)


def _run_stage(context: KernelContext) -> None:
    op_index = KERNELS[context.kernel_index].op_index
    if context.stage == Stage.compute_outputs:
        _compute_outputs(op_index, (context.node, context))
    else:
        _prepack_constants(op_index, (context.node, context))


def export_kernel_functions(address: int) -> None:
    export_function(_run_stage, (KernelContext(address),), KERNEL_ENTRY_SYMBOL)
