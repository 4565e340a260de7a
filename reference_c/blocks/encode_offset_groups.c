/* Q2_K, Q4_K and Q5_K: a scale and an offset for each group, each quantized against a unit. */
#include <math.h>

#include "blocks.h"

static void weigh(const blk_format *format, const blk_input *in, float *weight) {
    int length = format->group;
    bool is_coarse = format->code_bits == 2;
    if (in->importance) {
        float power = (is_coarse ? 1 : 2) * blk_sum_of_squares(in->x, format->size);
        blk_weigh(format, in, power / format->size, weight);
        return;
    }
    for (int first = 0; first < format->size; first += length) {
        float base = is_coarse ? 0 : sqrtf(blk_sum_of_squares(in->x + first, length) / length);
        for (int i = first; i < first + length; i++)
            weight[i] = base + fabsf(in->x[i]);
    }
}

static float round_unsigned(blk_group group, int bits, int *bytes) {
    float top = blk_greatest(group.x, group.count), highest = (1 << bits) - 1;
    if (!(top > 0))
        return 0;
    for (int g = 0; g < group.count; g++)
        bytes[g] = blk_low_byte(blk_nearest(highest / top * group.x[g]));
    return top / highest;
}

/* Bits that spill land on whatever shares their byte. */
static void fit_to_fields(const blk_format *format, blk_excess excess, blk_parts *parts) {
    int bits = format->scale_bits, highest = (1 << bits) - 1;
    int *scales = parts->scales, *offsets = parts->offsets;
    for (int g = 0; g < format->size / format->group; g++) {
        if (bits == 4) {
            offsets[g] |= scales[g] >> 4;
        } else if (excess == BLK_CLIPS) {
            scales[g] = blk_clip(scales[g], 0, highest);
            offsets[g] = blk_clip(offsets[g], 0, highest);
        } else if (g < 4) {
            scales[g + 4] |= scales[g] >> 6 << 4;
            offsets[g + 4] |= offsets[g] >> 6 << 4;
        }
        scales[g] &= highest;
        offsets[g] &= highest;
    }
}

/* A group whose stored scale is zero keeps the codes of its search. */
static void recode(const blk_format *format, const float *x, blk_parts *parts) {
    float unit = blk_to_half(parts->unit), offset_unit = blk_to_half(parts->offset_unit);
    for (int i = 0; i < format->size; i++) {
        int g = i / format->group, highest = (1 << format->code_bits) - 1;
        float step = unit * parts->scales[g], raised = x[i] + offset_unit * parts->offsets[g];
        if (step != 0)
            parts->codes[i] = blk_clip(blk_nearest(raised / step), 0, highest);
    }
}

void blk_encode_offset_groups(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int length = format->group, groups = format->size / length;
    float weight[BLK_MAX_SIZE], group_weight[BLK_MAX_GROUPS];
    float scales[BLK_MAX_GROUPS], depths[BLK_MAX_GROUPS];
    blk_sweep sweep = in->importance ? blk_fine_sweep : format->sweep;
    weigh(format, in, weight);
    for (int g = 0; g < groups; g++) {
        blk_group group = {in->x + g * length, weight + g * length, length};
        float offset;
        scales[g] =
            blk_sweep_offset(group, format->code_bits, sweep, parts->codes + g * length, &offset);
        depths[g] = -offset;
        group_weight[g] = blk_sum(group.weight, length);
    }

    float (*quantize)(blk_group, int, int *) =
        in->importance ? blk_descend_unsigned : round_unsigned;
    int bits = format->scale_bits;
    parts->unit = quantize((blk_group){scales, group_weight, groups}, bits, parts->scales);
    parts->offset_unit = quantize((blk_group){depths, group_weight, groups}, bits, parts->offsets);
    fit_to_fields(format, in->importance ? format->weighted_excess : BLK_CLIPS, parts);
    recode(format, in->x, parts);
}
