"""Download or export the built-in models.

Each `ZooModel.group` names a module here that defines `build_model` and needs its own optional dependencies.
"""
