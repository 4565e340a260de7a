"""One file for each kernel family: how nqk and its peers each do the job."""
