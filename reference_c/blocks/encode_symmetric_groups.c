/* Q3_K and Q6_K: a signed scale for each group, itself quantized against the block's unit. */
#include <math.h>

#include "blocks.h"

static void round_scales(const blk_format *format, const float *scales, blk_parts *parts) {
    int groups = format->size / format->group, middle = 1 << (format->scale_bits - 1);
    float multiplier = -middle / blk_peak(scales, groups);
    parts->unit = 1 / multiplier;
    for (int g = 0; g < groups; g++) {
        int scale = blk_clip(blk_nearest(multiplier * scales[g]), -middle, middle - 1);
        parts->scales[g] = blk_stored(scale, format->scale_bits);
    }
}

/* A group whose stored scale is zero keeps the codes of its search. */
static void recode(const blk_format *format, const float *x, blk_parts *parts) {
    int bits = format->code_bits, middle = 1 << (bits - 1);
    float unit = blk_to_half(parts->unit);
    for (int i = 0; i < format->size; i++) {
        float step = unit * blk_signed(parts->scales[i / format->group], format->scale_bits);
        if (step != 0)
            parts->codes[i] = blk_clip(blk_nearest(x[i] / step), -middle, middle - 1) + middle;
    }
}

void blk_encode_symmetric_groups(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int length = format->group, groups = format->size / length, bits = format->code_bits;
    bool is_coarse = bits == 3; /* so few levels repay more care */
    float weight[BLK_MAX_SIZE], scales[BLK_MAX_GROUPS], group_weight[BLK_MAX_GROUPS];
    if (is_coarse && in->importance)
        blk_weigh(format, in, 2 * blk_sum_of_squares(in->x, format->size) / format->size, weight);
    else
        for (int i = 0; i < format->size; i++)
            weight[i] = in->importance ? in->importance[i] : in->x[i] * in->x[i];

    for (int g = 0; g < groups; g++) {
        blk_group group = {in->x + g * length, weight + g * length, length};
        int *codes = parts->codes + g * length;
        scales[g] = is_coarse && !in->importance ? blk_descend_symmetric(group, bits, codes)
                                                 : blk_sweep_symmetric(group, bits, codes);
        group_weight[g] = blk_sum(group.weight, length);
    }

    float largest = fabsf(blk_peak(scales, groups));
    if (is_coarse && in->importance) {
        blk_group all = {scales, group_weight, groups};
        parts->unit = blk_sweep_symmetric(all, format->scale_bits, parts->scales);
    } else if (!is_coarse && largest < blk_negligible) {
        *parts = (blk_parts){0};
    } else if (largest > 0) {
        round_scales(format, scales, parts);
    }
    recode(format, in->x, parts);
}
