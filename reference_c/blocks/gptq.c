/* GPTQ onto a block format: its own search picks the scales, and the solver each code. */
#include <math.h>
#include <stddef.h>

#include "blocks.h"

typedef struct {
    const blk_format *format;
    const float *weight;
    int64_t rows, columns;
    uint8_t *bytes;
    float *solved;
} tensor;

static ref_status choose_scales(void *self, const float *importance) {
    tensor *t = self;
    bool has_search = t->format->code_bits < 8;
    return blk_quantize(t->format, t->weight, t->rows, t->columns, has_search ? importance : NULL,
                        t->bytes);
}

static int code_for(const blk_format *format, const blk_parts *parts, int i, float value) {
    int g = i / format->group, bits = format->code_bits;
    bool is_unsigned = format->family == BLK_OFFSET || format->family == BLK_OFFSET_GROUPS;
    float step = parts->unit, raised = value;
    if (format->scale_bits)
        step *= is_unsigned ? parts->scales[g] : blk_signed(parts->scales[g], format->scale_bits);
    if (format->family == BLK_OFFSET)
        raised = value - parts->offset_unit;
    if (format->family == BLK_OFFSET_GROUPS)
        raised = value + parts->offset_unit * parts->offsets[g];

    float quotient = step == 0 ? 0 : raised / step;
    if (format->family == BLK_UNEVEN)
        return blk_uneven_code(fminf(fmaxf(quotient, -200), 200));
    int level = (int)rintf(fminf(fmaxf(quotient, -1000), 1000)), half = 1 << (bits - 1);
    if (is_unsigned)
        return blk_clip(level, 0, 2 * half - 1);
    return blk_stored(blk_clip(level, bits == 8 ? -127 : -half, half - 1), bits);
}

static void choose_octet(void *self, int64_t index, const float *values, const float *importance) {
    tensor *t = self;
    uint8_t *block = t->bytes + index / t->format->size * t->format->bytes;
    int i = (int)(index % t->format->size);
    blk_parts parts;
    blk_unpack(t->format, block, &parts);
    float step = blk_word_step(t->format, &parts, i);
    blk_search_words(t->format, (blk_group){values, importance, 8}, i, step, true, &parts);
    blk_pack(t->format, &parts, block);
}

static float put(void *self, int64_t index, float value) {
    tensor *t = self;
    uint8_t *block = t->bytes + index / t->format->size * t->format->bytes;
    int i = (int)(index % t->format->size);
    blk_parts parts;
    blk_unpack(t->format, block, &parts);
    if (t->format->family != BLK_WORDS)
        parts.codes[i] = code_for(t->format, &parts, i, value);
    t->solved[index] = blk_restore(t->format, &parts, i);
    blk_pack(t->format, &parts, block);
    return t->solved[index];
}

ref_status blk_gptq(const blk_format *format, const float *weight, const double *hessian,
                    int64_t rows, int64_t columns, double damp, bool act_order, uint8_t *bytes,
                    float *solved, ref_gptq_result *result) {
    tensor t = {format, weight, rows, columns, bytes, solved};
    ref_stored_grid grid = {&t, choose_scales, put, format->family == BLK_WORDS ? choose_octet : NULL};
    return ref_gptq_onto(weight, hessian, rows, columns, &grid, damp, act_order, result);
}
