/* IQ4_NL and IQ4_XS: sixteen fixed levels, closer together near zero. */
#include <math.h>

#include "blocks.h"

/* Ties go up, and NaN goes to the top. */
int blk_uneven_code(float value) {
    const float *levels = blk_uneven_levels;
    int above = 1;
    while (above < 15 && !(value < levels[above]))
        above++;
    return value - levels[above - 1] < levels[above] - value ? above - 1 : above;
}

/* Puts the peak on 127, and then on each of -134 to -120. */
static float search_scale(blk_group group) {
    float peak = blk_peak(group.x, group.count), scale = 0, gain = 0;
    if (fabsf(peak) < blk_negligible)
        return 0;
    for (int k = 0; k < 16; k++) {
        float multiplier = k == 0 ? 1 / (peak / 127) : (k - 135) / peak, cross = 0, square = 0;
        for (int i = 0; i < group.count; i++) {
            float level = blk_uneven_levels[blk_uneven_code(multiplier * group.x[i])];
            cross += group.weight[i] * level * group.x[i];
            square += group.weight[i] * level * level;
        }
        if (square > 0 && (k == 0 || cross * cross > gain * square)) {
            scale = cross / square;
            gain = scale * cross;
        }
    }
    return scale;
}

void blk_encode_uneven(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int length = format->group, groups = format->size / length;
    float weight[BLK_MAX_SIZE], scales[BLK_MAX_GROUPS] = {0};
    if (in->importance)
        blk_weigh(format, in, blk_sum_of_squares(in->x, format->size) / (format->size / 2), weight);
    else
        for (int i = 0; i < format->size; i++)
            weight[i] = in->x[i] * in->x[i];
    for (int g = 0; g < groups; g++)
        scales[g] = search_scale((blk_group){in->x + g * length, weight + g * length, length});

    parts->unit = groups == 1 ? scales[0] : blk_peak(scales, groups) / -32;
    for (int g = 0; groups > 1 && g < groups; g++) {
        int scale = blk_clip(blk_nearest(blk_reciprocal(parts->unit) * scales[g]), -32, 31);
        parts->scales[g] = blk_stored(scale, format->scale_bits);
        scales[g] = parts->unit * scale;
    }
    /* Unlike the K-quants, the codes do not see the unit's rounding to float16. */
    for (int i = 0; i < format->size; i++)
        parts->codes[i] = blk_uneven_code(blk_reciprocal(scales[i / length]) * in->x[i]);
}
