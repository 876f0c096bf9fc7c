"""The float64 oracle, the tolerance rule, and the cases of `fusedformer check`."""
