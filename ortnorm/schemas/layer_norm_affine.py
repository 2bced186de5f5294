"""Layer and RMS norm."""

from ortnorm.schemas.common import NormOp
from ortnorm.schemas.dtypes import FLOAT_BINDINGS
from ortnorm.schemas.schema import UNVERSIONED, Array, declare_schema


@declare_schema
class LayerNormAffine[T](NormOp[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "gamma", "beta", "activation_a", "activation_b", "residual")
    TYPE_BINDINGS = FLOAT_BINDINGS

    def compute_reference(self: "LayerNormAffine[Array]") -> list[Array]:
        return [self.apply_epilogue(self.normalize_axes(self.x, (-1,)))]
