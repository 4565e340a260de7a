"""The C reference against code that this project did not write."""
