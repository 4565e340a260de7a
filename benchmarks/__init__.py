"""nqk beside its peers. `make bench` runs the suite; `cases.py` lists what it times."""
