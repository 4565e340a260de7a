/* A cast takes the exact value and rounds it once. */
#include <math.h>

#include "reference.h"

static bool only_moves_bits(const ref_float *from, const ref_float *to) {
    return ref_width(to) == (ref_width(from) == 64 ? 64 : 32);
}

ref_status ref_cast(const ref_float *from, const void *x, int64_t count, const ref_float *to,
                    ref_mode mode, bool saturate, uint64_t seed, uint64_t first, void *out) {
    bool quiet = !only_moves_bits(from, to);
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = ref_load_bits(from, x, i);
        double value = ref_decode(from, bits);
        if (isnan(value) && to->specials == REF_ALL_FINITE)
            return REF_NOT_FINITE;
        uint32_t draw = mode == REF_STOCHASTIC ? ref_random(seed, first + (uint64_t)i) : 0;
        ref_store_bits(to, out, i,
                       isnan(value) ? ref_convert_nan(from, bits, to, quiet)
                                    : ref_encode(to, value, mode, draw, saturate));
    }
    return REF_OK;
}
