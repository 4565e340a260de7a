/* Constants, conversions and reductions that the formats share. */
#include <math.h>
#include <string.h>

#include "blocks.h"

const float blk_negligible = 1e-15f;
const float blk_uneven_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                     1,    13,   25,  38,  53,  69,  89,  113};
const float blk_doubled_float4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* To nearest even below 2^22. From there on it wraps, as docs/numerics.md says. */
int blk_nearest(float value) {
    if (isnan(value))
        return 0;
    float shifted = value + 0x1.8p23f;
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    return (int)(bits % (1 << 23)) - (1 << 22);
}

int blk_clip(int value, int lowest, int highest) {
    return value < lowest ? lowest : value > highest ? highest : value;
}

int blk_low_byte(int value) { return (uint8_t)value; }

int blk_signed_byte(int value) { return blk_low_byte(value + 128) - 128; }

int blk_stored(int value, int bits) {
    return bits == 8 ? blk_low_byte(value) : value + (1 << (bits - 1));
}

int blk_signed(int stored, int bits) {
    return bits == 8 ? blk_signed_byte(stored) : stored - (1 << (bits - 1));
}

float blk_reciprocal(float value) { return value == 0 ? 0 : 1 / value; }

float blk_peak(const float *x, int count) {
    float peak = 0;
    for (int i = 0; i < count; i++)
        peak = fabsf(x[i]) > fabsf(peak) ? x[i] : peak;
    return peak;
}

float blk_least(const float *x, int count) {
    float least = x[0];
    for (int i = 1; i < count; i++)
        least = x[i] < least ? x[i] : least;
    return least;
}

float blk_greatest(const float *x, int count) {
    float greatest = x[0];
    for (int i = 1; i < count; i++)
        greatest = x[i] > greatest ? x[i] : greatest;
    return greatest;
}

float blk_sum(const float *x, int count) {
    float sum = 0;
    for (int i = 0; i < count; i++)
        sum += x[i];
    return sum;
}

float blk_sum_of_squares(const float *x, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += x[i] * x[i];
    return sum;
}

void blk_weigh(const blk_format *format, const blk_input *in, float variance, float *weight) {
    for (int i = 0; i < format->size; i++)
        weight[i] = in->importance[i] * sqrtf(variance + in->x[i] * in->x[i]);
}
