#include "flush.h"

#if defined(__x86_64__)
#include <xmmintrin.h>

bool set_flushing(bool on) {
    unsigned int both = 0x8040; /* MXCSR: flush to zero, denormals are zero */
    _mm_setcsr(on ? _mm_getcsr() | both : _mm_getcsr() & ~both);
    return true;
}
#elif defined(__aarch64__)
bool set_flushing(bool on) {
    unsigned long control, flush = 1UL << 24; /* FPCR.FZ */
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    __asm__ volatile("msr fpcr, %0" : : "r"(on ? control | flush : control & ~flush));
    return true;
}
#else
bool set_flushing(bool on) {
    (void)on;
    return false;
}
#endif
