/* Whole tensors, block by block, with the rules for what cannot be stored. */
#include <math.h>
#include <stddef.h>

#include "blocks.h"

static void (*const encoders[])(const blk_format *, const blk_input *, blk_parts *) = {
    [BLK_SYMMETRIC] = blk_encode_symmetric,
    [BLK_OFFSET] = blk_encode_offset,
    [BLK_TERNARY] = blk_encode_ternary,
    [BLK_SYMMETRIC_GROUPS] = blk_encode_symmetric_groups,
    [BLK_OFFSET_GROUPS] = blk_encode_offset_groups,
    [BLK_UNEVEN] = blk_encode_uneven,
    [BLK_BINARY] = blk_encode_binary,
    [BLK_WORDS] = blk_encode_words,
    [BLK_MX] = blk_encode_float4,
    [BLK_NV] = blk_encode_float4,
};

static ref_status check_values(const blk_format *format, const float *x, int64_t count) {
    ref_status status = REF_OK;
    for (int64_t i = 0; i < count; i++) {
        if (!isfinite(x[i]))
            return REF_NOT_FINITE;
        if (fabsf(x[i]) > 0x1p30f && format->family != BLK_MX)
            status = REF_SCALE_TOO_LARGE;
    }
    return status;
}

static ref_status quantize_row(const blk_format *format, const float *x, int64_t columns,
                               const float *importance, uint8_t *bytes) {
    float variance = blk_sum_of_squares(x, columns) / columns;
    for (int64_t first = 0; first < columns; first += format->size, bytes += format->bytes) {
        bool is_weighted = importance && blk_peak(importance + first, format->size) != 0;
        blk_input in = {x + first, is_weighted ? importance + first : NULL, variance};
        blk_parts parts = {0};
        encoders[format->family](format, &in, &parts);
        if (isinf(blk_to_half(parts.unit)) || isinf(blk_to_half(parts.offset_unit)))
            return REF_SCALE_TOO_LARGE;
        blk_pack(format, &parts, bytes);
    }
    return REF_OK;
}

ref_status blk_quantize(const blk_format *format, const float *x, int64_t rows, int64_t columns,
                        const float *importance, uint8_t *bytes) {
    int64_t row_bytes = columns / format->size * format->bytes;
    ref_status status = check_values(format, x, rows * columns);
    for (int64_t r = 0; status == REF_OK && r < rows; r++)
        status = quantize_row(format, x + r * columns, columns, importance, bytes + r * row_bytes);
    return status;
}

float blk_restore(const blk_format *format, const blk_parts *parts, int i) {
    int code = parts->codes[i], g = i / format->group, scale = parts->scales[g];
    float step = parts->unit;
    if (format->family == BLK_OFFSET_GROUPS)
        return step * scale * code - parts->offset_unit * parts->offsets[g];
    if (format->family == BLK_MX || format->family == BLK_NV)
        return blk_float4_step(format, scale) * blk_doubled_float4[code];
    if (format->family == BLK_WORDS)
        return blk_word_step(format, parts, i) * blk_word_level(format, parts, i);
    if (format->scale_bits)
        step *= blk_signed(scale, format->scale_bits);
    switch (format->family) {
    case BLK_OFFSET:
        return step * code + parts->offset_unit;
    case BLK_TERNARY:
        return step * (code - 1);
    case BLK_BINARY:
        return step * (2 * code - 1);
    case BLK_UNEVEN:
        return step * blk_uneven_levels[code];
    default:
        return step * blk_signed(code, format->code_bits);
    }
}

void blk_dequantize(const blk_format *format, const uint8_t *bytes, int64_t blocks, float *out) {
    for (int64_t block = 0; block < blocks; block++) {
        blk_parts parts;
        blk_unpack(format, bytes + block * format->bytes, &parts);
        for (int i = 0; i < format->size; i++)
            *out++ = blk_restore(format, &parts, i);
    }
}
