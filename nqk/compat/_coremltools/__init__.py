"""The helpers and the patch of `nqk.compat.coremltools`."""
