/* Rounding to an integer: a choice between the two integers around the magnitude. */
#include <math.h>

#include "reference.h"

static bool moves_away(ref_mode mode, bool negative, double nearer, double fraction,
                       uint32_t draw) {
    switch (mode) {
    case REF_HALF_EVEN:
        return fraction > 0.5 || (fraction == 0.5 && fmod(nearer, 2) == 1);
    case REF_HALF_AWAY:
        return fraction >= 0.5;
    case REF_HALF_UP:
        return negative ? fraction > 0.5 : fraction >= 0.5;
    case REF_FLOOR:
        return negative && fraction > 0;
    case REF_CEIL:
        return !negative && fraction > 0;
    case REF_STOCHASTIC:
        return draw < floor(fraction * 0x1p32);
    case REF_TOWARD_ZERO:
        break;
    }
    return false;
}

double ref_round_to_integer(double value, ref_mode mode, uint32_t draw) {
    if (isinf(value))
        return value;
    double nearer = floor(fabs(value));
    double fraction = fabs(value) - nearer; /* exact */
    return copysign(nearer + moves_away(mode, value < 0, nearer, fraction, draw), value);
}

void ref_round(const ref_float *format, const void *x, int64_t count, ref_mode mode,
               uint64_t seed, uint64_t first, void *out) {
    for (int64_t i = 0; i < count; i++) {
        uint64_t bits = ref_load_bits(format, x, i);
        double value = ref_decode(format, bits);
        uint32_t draw = mode == REF_STOCHASTIC ? ref_random(seed, first + (uint64_t)i) : 0;
        if (isnan(value))
            ref_store_bits(format, out, i, ref_convert_nan(format, bits, format, true));
        else
            ref_store(format, out, i, ref_round_to_integer(value, mode, draw), false);
    }
}
