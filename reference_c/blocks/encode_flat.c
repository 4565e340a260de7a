/* Formats with one scale for the whole block. */
#include <math.h>

#include "blocks.h"

static blk_group weighted(const blk_format *format, const blk_input *in, float *weight) {
    blk_weigh(format, in, in->row_variance, weight);
    return (blk_group){in->x, weight, format->size};
}

/* Codes are truncated from (x - origin) / unit + bias, and stay 0 if the reciprocal overflows. */
static void truncate_codes(const blk_format *format, const float *x, float origin, float bias,
                           blk_parts *parts) {
    float multiplier = blk_reciprocal(parts->unit);
    for (int i = 0; isfinite(multiplier) && i < format->size; i++) {
        int code = (int)((x[i] - origin) * multiplier + bias);
        parts->codes[i] = blk_clip(code, 0, (1 << format->code_bits) - 1);
    }
}

/* Ties go away from zero. */
static int rounded_level(float x, float unit) {
    float multiplier = blk_reciprocal(unit);
    return isfinite(multiplier) ? (int)roundf(x * multiplier) : 0;
}

void blk_encode_symmetric(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int bits = format->code_bits, middle = 1 << (bits - 1);
    float weight[BLK_MAX_GROUP], peak = blk_peak(in->x, format->size);
    if (bits == 8) {
        parts->unit = fabsf(peak) / 127;
        for (int i = 0; i < format->size; i++)
            parts->codes[i] = blk_stored(rounded_level(in->x[i], parts->unit), bits);
    } else if (in->importance) {
        parts->unit = blk_sweep_symmetric(weighted(format, in, weight), bits, parts->codes);
    } else {
        parts->unit = peak / -middle;
        truncate_codes(format, in->x, 0, middle + 0.5f, parts);
    }
}

void blk_encode_offset(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int bits = format->code_bits;
    float weight[BLK_MAX_GROUP];
    if (in->importance) {
        parts->unit = blk_sweep_offset(weighted(format, in, weight), bits, blk_fine_sweep,
                                       parts->codes, &parts->offset_unit);
        return;
    }
    parts->offset_unit = blk_least(in->x, format->size);
    parts->unit = (blk_greatest(in->x, format->size) - parts->offset_unit) / ((1 << bits) - 1);
    truncate_codes(format, in->x, parts->offset_unit, 0.5f, parts);
}

void blk_encode_ternary(const blk_format *format, const blk_input *in, blk_parts *parts) {
    parts->unit = fabsf(blk_peak(in->x, format->size));
    for (int i = 0; i < format->size; i++)
        parts->codes[i] = rounded_level(in->x[i], parts->unit) + 1;
}

void blk_encode_binary(const blk_format *format, const blk_input *in, blk_parts *parts) {
    for (int i = 0; i < format->size; i++) {
        parts->unit += fabsf(in->x[i]);
        parts->codes[i] = in->x[i] >= 0;
    }
    parts->unit /= format->size;
}
