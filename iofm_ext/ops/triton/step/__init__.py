"""Kernels for the parts of a GPU step around the op, where launches cost more than arithmetic."""
