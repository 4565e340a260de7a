/* MXFP4 and NVFP4: 4-bit floats under a scale of one byte. */
#include <math.h>

#include "blocks.h"

enum { FLOAT8_TOP_BINADE = 0x78, FLOAT8_LARGEST = 0x7E, FLOAT8_NAN = 0x7F };

static int power_of_two_scale(float largest) {
    if (largest == 0)
        return 0;
    /* The double logarithm has bits to spare, so any C library's rounds to the same float. */
    int exponent = (int)floorf((float)log2(largest));
    return blk_clip(exponent + 125, 0, 255);
}

/* Ties go up. Subnormals never carry, and the whole top binade becomes the largest value. */
static int float8_scale(float largest) {
    float scale = largest / 6;
    if (scale < 0x1p-6f)
        return blk_clip((int)(scale * 512 + 0.5f), 0, 7);
    int exponent, eighths = (int)roundf(16 * frexpf(scale, &exponent));
    int code = 8 * (exponent + 5) + eighths;
    return code < FLOAT8_TOP_BINADE ? code : FLOAT8_LARGEST;
}

float blk_float4_step(const blk_format *format, int scale) {
    if (format->family == BLK_MX)
        return ldexpf(1, scale - 128);
    if (scale == FLOAT8_NAN)
        return 0;
    int exponent = scale / 8 % 16, eighths = scale % 8;
    return exponent == 0 ? ldexpf(eighths, -10) : ldexpf(8 + eighths, exponent - 11);
}

/* The first of equally near codes. */
static int nearest_code(float x, float step) {
    int best = 0;
    for (int code = 1; code < 16; code++)
        if (fabsf(blk_doubled_float4[code] * step - x) < fabsf(blk_doubled_float4[best] * step - x))
            best = code;
    return best;
}

void blk_encode_float4(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int length = format->group;
    for (int g = 0; g < format->size / length; g++) {
        float largest = fabsf(blk_peak(in->x + g * length, length));
        parts->scales[g] =
            format->family == BLK_MX ? power_of_two_scale(largest) : float8_scale(largest);
        float step = blk_float4_step(format, parts->scales[g]);
        for (int i = g * length; i < (g + 1) * length; i++)
            parts->codes[i] = nearest_code(in->x[i], step);
    }
}
