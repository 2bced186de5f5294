"""One module for each op: its typed inputs, attributes, layouts, shape rule and NumPy reference.

The package build imports these modules, so they depend on NumPy alone.
"""
