"""Single-threaded tile functions over the microkernels. They know about caches; only `drivers` knows about threads."""
