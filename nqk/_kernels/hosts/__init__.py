"""Other libraries' arithmetic, for `nqk.compat`. docs/drop-ins.md states each convention."""
