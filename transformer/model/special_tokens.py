"""The first ids of every vocabulary."""

# Packed batches need no padding token.
UNKNOWN, BEGIN, END = 0, 1, 2
