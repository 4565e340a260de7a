"""The public functions: they check arguments, allocate, and turn a kernel's status into errors."""
