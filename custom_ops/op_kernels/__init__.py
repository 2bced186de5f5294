"""One kernel for each op. It validates the node, allocates the outputs, fills the descriptors and calls a driver.

An op kernel is the module with the same name as the op's schema. Its functions are named as the members of
`runtime.context.Stage`, and each takes `(node, context)`. The other modules have what op kernels share.
"""
