"""Every kernel family's bytes, as digests that hold on any CPU.

To write them again, from the C reference: .venv/bin/python -m tests.digests
"""
