/* MX and NVFP4: minifloats under 8-bit scales. Also the casts to and from E8M0. */
#include <float.h>
#include <math.h>

#include "reference.h"

enum { BIAS = 127, NOT_A_NUMBER = 255 };

static const ref_float e4m3 = {
    .exponent_bits = 4, .mantissa_bits = 3, .bias = 7, .specials = REF_NAN_AT_TOP};

uint8_t ref_to_exponent(double value, ref_mode mode, bool saturate) {
    if (!(value > 0))
        return value == 0 && saturate ? 0 : NOT_A_NUMBER;
    if (isfinite(value)) {
        int power = ilogb(value);
        if (mode == REF_HALF_EVEN && ldexp(value, -power) >= 1.5)
            power++;
        if (power <= BIAS)
            return (uint8_t)(power < -BIAS ? 0 : power + BIAS);
        saturate = saturate || mode == REF_TOWARD_ZERO;
    }
    return saturate ? NOT_A_NUMBER - 1 : NOT_A_NUMBER;
}

float ref_from_exponent(uint8_t code) { return code == NOT_A_NUMBER ? NAN : ldexpf(1, code - BIAS); }

float ref_global_scale(const float *x, int64_t count) {
    float largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmaxf(largest, fabsf(x[i]));
    return largest == 0 ? 1 : fminf(1 / largest * (6 * 448), FLT_MAX);
}

ref_status ref_microscale(const float *x, const ref_layout *layout, const ref_float *element,
                          float global_scale, uint8_t *scales, int32_t *codes) {
    for (int64_t block = 0; block < ref_block_count(layout); block++) {
        float largest = 0, scale;
        for (int64_t n = 0, i; (i = ref_element_of(layout, block, n)) >= 0; n++) {
            if (!isfinite(x[i]))
                return REF_NOT_FINITE;
            largest = fmaxf(largest, fabsf(x[i]));
        }
        if (global_scale == 0) {
            double wanted = ldexp(largest, -ilogb(ref_largest(element)));
            scales[block] = ref_to_exponent(wanted, REF_TOWARD_ZERO, true);
            scale = ref_from_exponent(scales[block]);
        } else {
            uint64_t bits = ref_encode(&e4m3, largest / 6 * global_scale, REF_HALF_EVEN, 0, false);
            if (isnan(ref_decode(&e4m3, bits)))
                return REF_SCALE_TOO_LARGE;
            scales[block] = bits == 0 ? 1 : (uint8_t)bits;
            scale = (float)ref_decode(&e4m3, scales[block]) / global_scale;
        }
        for (int64_t n = 0, i; (i = ref_element_of(layout, block, n)) >= 0; n++)
            codes[i] = (int32_t)ref_encode(element, x[i] / scale, REF_HALF_EVEN, 0, true);
    }
    return REF_OK;
}
