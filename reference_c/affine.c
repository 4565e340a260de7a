/* Affine quantization: values to codes and back. */
#include <math.h>
#include <stdlib.h>

#include "reference.h"

static bool is_wide(const ref_float *format) { return ref_width(format) == 64; }

int32_t ref_code_of(const ref_codes *codes, ref_grid grid, double value, bool wide) {
    if (codes->minifloat == ref_nf4())
        return ref_nf4_code(value, grid.scale, wide);
    double ratio = wide ? value / grid.scale : (float)value / (float)grid.scale;
    if (codes->minifloat != NULL) {
        if (codes->adds_zero_point && ratio == 0)
            ratio = 0; /* -0 + 0 */
        return (int32_t)ref_encode(codes->minifloat, ratio, REF_HALF_EVEN, 0, codes->saturate);
    }
    double code = ref_round_to_integer(ratio, REF_HALF_EVEN, 0) + grid.zero_point;
    return (int32_t)fmin(fmax(code, ref_lowest(codes)), ref_highest(codes));
}

/* How many scales a code lies from zero. */
static double steps_of(const ref_float *minifloat, ref_grid grid, int32_t code) {
    return minifloat != NULL ? ref_decode(minifloat, (uint64_t)code)
                             : (double)code - grid.zero_point;
}

double ref_restore(const ref_float *minifloat, ref_grid grid, int32_t code, bool wide) {
    double steps = steps_of(minifloat, grid, code);
    return wide ? steps * grid.scale : (float)steps * (float)grid.scale;
}

/* No value that took this code was smaller: half a step, and a little for float rounding. */
static double least_magnitude(const ref_float *minifloat, ref_grid grid, int32_t code, bool wide) {
    double steps = fabs(steps_of(minifloat, grid, code));
    steps = minifloat != NULL ? steps * 3 / 4 : steps - 9.0 / 16;
    return wide ? steps * grid.scale : (float)steps * (float)grid.scale;
}

ref_status ref_affine_encode(const ref_float *format, const void *x, const ref_layout *layout,
                             const ref_codes *codes, const ref_float *scale_format,
                             const void *scale, const int32_t *zero_point, int32_t *out) {
    for (int64_t i = 0, count = ref_element_count(layout); i < count; i++) {
        int64_t block = ref_block_of(layout, NULL, i);
        ref_grid grid = {ref_load(scale_format, scale, block), zero_point[block]};
        double value = ref_load(format, x, i);
        if (!isnan(value))
            out[i] = ref_code_of(codes, grid, value, is_wide(format));
        else if (codes->minifloat != NULL && codes->minifloat->specials != REF_ALL_FINITE)
            out[i] = (int32_t)ref_convert_nan(format, ref_load_bits(format, x, i),
                                              codes->minifloat, true);
        else
            return REF_NOT_FINITE;
    }
    return REF_OK;
}

ref_status ref_affine_decode(const int32_t *codes, const ref_float *minifloat,
                             const ref_layout *layout, const int32_t *group_index,
                             const ref_float *scale_format, const void *scale,
                             const int32_t *zero_point, const ref_float *format, bool clamp,
                             void *out) {
    double largest = ref_largest(format);
    for (int64_t i = 0, count = ref_element_count(layout); i < count; i++) {
        int64_t block = ref_block_of(layout, group_index, i);
        ref_grid grid = {ref_load(scale_format, scale, block), zero_point[block]};
        if (clamp && least_magnitude(minifloat, grid, codes[i], is_wide(format)) > largest)
            return REF_VALUE_TOO_LARGE;
        double value = ref_restore(minifloat, grid, codes[i], is_wide(format));
        if (isnan(value)) /* only a minifloat's own NaN gives one */
            ref_store_bits(format, out, i,
                           ref_convert_nan(minifloat, (uint64_t)codes[i], format, true));
        else
            ref_store(format, out, i, value, clamp);
    }
    return REF_OK;
}

ref_status ref_quantize(const ref_float *format, const void *x, const ref_layout *layout,
                        const ref_codes *codes, const ref_float *scale_format,
                        const double *importance, void *scale, int32_t *zero_point, int32_t *out) {
    int64_t room = 1;
    for (int axis = 0; axis < layout->rank; axis++)
        room *= layout->block[axis];
    double *values = calloc((size_t)room, 2 * sizeof *values);
    if (values == NULL)
        return REF_NO_MEMORY;
    double *weights = values + room;

    ref_status status = REF_OK;
    for (int64_t block = 0; block < ref_block_count(layout); block++) {
        int64_t count = 0;
        for (int64_t element; (element = ref_element_of(layout, block, count)) >= 0; count++) {
            values[count] = ref_load(format, x, element);
            if (importance != NULL)
                weights[count] = importance[ref_column_of(layout, element)];
        }
        ref_grid grid;
        status = ref_grid_of_block(codes, scale_format, values, count, &grid);
        if (status != REF_OK)
            break;
        if (importance != NULL && !ref_is_exact_block(scale_format, values, count))
            grid = ref_search_grid(codes, scale_format, values, weights, count, is_wide(format));
        ref_store(scale_format, scale, block, grid.scale, false);
        zero_point[block] = grid.zero_point;
    }
    free(values);
    if (status != REF_OK)
        return status;
    return ref_affine_encode(format, x, layout, codes, scale_format, scale, zero_point, out);
}
