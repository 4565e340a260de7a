"""The blocks and the patch behind `nqk.compat.bitsandbytes`."""
