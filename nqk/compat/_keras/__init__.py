"""The helpers and the patch of `nqk.compat.keras`."""
