/* Preloaded into llama.cpp's programs, which exit without waiting for their logging thread. */
#include <threads.h>

__attribute__((destructor)) static void linger(void) {
    thrd_sleep(&(struct timespec){.tv_nsec = 200000000}, NULL);
}
