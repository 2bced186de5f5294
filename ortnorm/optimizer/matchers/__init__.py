"""Pattern matchers, which convert decompositions into plain records. No later stage inspects a decomposition."""
