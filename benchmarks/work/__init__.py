"""One file for each kernel family: how nqk and its peers each do the job.

A peer's package is imported only as its call is set up, so that timing nqk alone needs none.
"""
