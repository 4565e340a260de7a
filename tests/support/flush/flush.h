/* The CPU's switch that treats subnormals as zero, as a library built with -ffast-math sets it. */
#include <stdbool.h>

/* For the calling thread. False if this CPU has no such switch that we know. */
bool set_flushing(bool on);
