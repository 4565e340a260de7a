/* Activations as 8-bit integers with a scale for each block, restored to floats. */
#include <math.h>

#include "reference.h"

static float through(const ref_float *format, float value) {
    return (float)ref_decode(format, ref_encode(format, value, REF_HALF_EVEN, 0, false));
}

static void round_block(const float *x, int size, const ref_float *scale_format, float *out) {
    float largest = 0;
    bool is_finite = true;
    for (int i = 0; i < size; i++) {
        is_finite = is_finite && isfinite(x[i]);
        largest = fmaxf(largest, fabsf(x[i]));
    }
    float inverse = largest > 0 ? 127 / largest : INFINITY;
    float scale = INFINITY;
    if (is_finite)
        scale = scale_format ? through(scale_format, largest / 127) : 1 / inverse;
    for (int i = 0; i < size; i++) {
        if (isinf(scale)) {
            out[i] = NAN;
        } else if (isinf(inverse)) {
            out[i] = 0;
        } else {
            float steps = x[i] * inverse;
            int8_t code = (int8_t)ref_round_to_integer(steps, REF_HALF_EVEN, 0);
            out[i] = code * scale;
        }
    }
}

void ref_round_activations(const float *x, int64_t count, int size, const ref_float *scale_format,
                           float *out) {
    for (int64_t start = 0; start < count; start += size)
        round_block(x + start, size, scale_format, out + start);
}
