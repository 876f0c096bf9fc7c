"""The CPU kernels, cross-compiled for Arm and run under qemu. Python and torch stay on the host."""
