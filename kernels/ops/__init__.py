"""Each op's checks, allocation and autograd rule. Every route into a kernel passes through here."""
