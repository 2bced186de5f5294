"""Finds the schemas. Each is the class whose name is its module's name in camel case."""

from importlib import import_module
from pkgutil import iter_modules

from ortnorm import schemas
from ortnorm.schemas.schema import Op


def _discover_ops() -> dict[str, type[Op]]:
    ops = {}
    for module in iter_modules(schemas.__path__):
        class_name = module.name.title().replace("_", "")
        op = getattr(import_module(f"{schemas.__name__}.{module.name}"), class_name, None)
        if op and "INPUTS" in vars(op):
            ops[class_name] = op
    return ops


OPS = _discover_ops()
