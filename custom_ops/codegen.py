"""Turns Numba's LLVM IR into machine code for one instruction set."""

import re
from collections.abc import Collection

from llvmlite import binding as llvm

from custom_ops.dsl.integer_vector import define_pair_multiply_add
from custom_ops.dsl.link_constants import TUNING_SYMBOL, define_link_constant, define_store_fence
from custom_ops.microkernels.config import define_gemm_configs
from custom_ops.platform.targets import InstructionSet, get_target
from ortnorm.planning.tuning import TUNINGS


def create_target_machine(triple: str, instruction_set: InstructionSet) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        instruction_set.llvm_cpu, instruction_set.llvm_features, opt=3, reloc="pic", codemodel="small"
    )


def set_target(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)


def parse_module(source: str, instruction_set: InstructionSet) -> llvm.ModuleRef:
    """Parse `source`, and link in the constants of the instruction set."""
    # Debuggers and exceptions on Windows walk the stack by unwind tables, which llvmlite cannot request.
    module = llvm.parse_assembly(re.sub(r"^(define .*) \{$", r"\1 uwtable {", source, flags=re.MULTILINE))
    definitions = [
        define_link_constant(TUNING_SYMBOL, TUNINGS[instruction_set.isa]),
        define_gemm_configs(instruction_set.isa),
        define_pair_multiply_add(instruction_set.isa),
        define_store_fence(get_target().architecture.store_fence),
    ]
    module.link_in(llvm.parse_assembly("\n".join(definitions)))
    return module


def optimize_module(
    module: llvm.ModuleRef, machine: llvm.TargetMachine, exports: Collection[str], speed_level: int
) -> None:
    """This also removes everything that the functions in `exports` do not need."""
    set_target(module, machine)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=speed_level)
    options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
