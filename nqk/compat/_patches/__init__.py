"""What `nqk.patch` replaces in each library, and the versions that fit."""
