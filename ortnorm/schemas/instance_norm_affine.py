"""Instance and group norm."""

from ortnorm.schemas.common import PaddedNormOp
from ortnorm.schemas.dtypes import FLOAT_BINDINGS
from ortnorm.schemas.schema import UNVERSIONED, Array, declare_range, declare_schema


@declare_schema
class InstanceNormAffine[T](PaddedNormOp[T]):
    SCHEMA_VERSION = UNVERSIONED
    INPUTS = ("x", "gamma", "beta", "activation_a", "activation_b", "residual", "pads")
    TYPE_BINDINGS = FLOAT_BINDINGS

    groups: int = declare_range(0, 2**31, default=0)

    def compute_reference(self: "InstanceNormAffine[Array]") -> list[Array]:
        return [self.apply_epilogue(self.normalize_groups(self.x, self.groups))]
