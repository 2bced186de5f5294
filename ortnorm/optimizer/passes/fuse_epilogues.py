"""Fuses the epilogue of every custom norm: the modulation, residual Add, activation and Pad that follow it."""

from ortnorm.optimizer.analysis.nodes import is_custom_op
from ortnorm.optimizer.matchers.rounding_sensitivity import RoundingSensitivity
from ortnorm.optimizer.rewriter import GraphRewriter
from ortnorm.optimizer.transforms.norm_epilogue import fuse_epilogue


def fuse_epilogues(rewriter: GraphRewriter) -> None:
    sensitivity = RoundingSensitivity(rewriter.analysis)
    for node in filter(is_custom_op, rewriter.iter_nodes()):
        fuse_epilogue(rewriter, sensitivity, node)
