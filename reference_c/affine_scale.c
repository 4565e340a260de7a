/* A block's scale and zero point, from its finite values. */
#include <math.h>
#include <stddef.h>

#include "reference.h"

static int32_t half_of_the_codes(const ref_codes *codes) { return INT32_C(1) << (codes->bits - 1); }

static int32_t middle(const ref_codes *codes) {
    return codes->is_signed ? 0 : half_of_the_codes(codes);
}

int32_t ref_lowest(const ref_codes *codes) {
    return middle(codes) - half_of_the_codes(codes) + (codes->symmetric ? 1 : 0);
}

int32_t ref_highest(const ref_codes *codes) { return middle(codes) + half_of_the_codes(codes) - 1; }

ref_range ref_range_of(const double *values, int64_t count) {
    ref_range range = {0, 0};
    for (int64_t i = 0; i < count; i++) {
        range.low = fmin(range.low, values[i]);
        range.high = fmax(range.high, values[i]);
    }
    return range;
}

static double rounded_up(const ref_float *format, double value) {
    return ref_decode(format, ref_encode(format, value, REF_CEIL, 0, false));
}

/* Is the block all zero, or a constant that the scale's format holds? */
bool ref_is_exact_block(const ref_float *scale_format, const double *values, int64_t count) {
    for (int64_t i = 1; i < count; i++)
        if (values[i] != values[0])
            return false;
    return rounded_up(scale_format, fabs(values[0])) == fabs(values[0]);
}

static ref_grid grid_of_scale(const ref_codes *codes, double scale, double low) {
    if (codes->symmetric)
        return (ref_grid){scale, middle(codes)};
    double below_zero = ref_round_to_integer(-low / scale, REF_HALF_EVEN, 0);
    int32_t span = ref_highest(codes) - ref_lowest(codes);
    return (ref_grid){scale, ref_lowest(codes) + (int32_t)fmin(below_zero, span)};
}

/* How many scales a symmetric grid reaches on each side of zero. */
static double reach(const ref_codes *codes) {
    return codes->minifloat != NULL ? ref_largest(codes->minifloat) : half_of_the_codes(codes) - 1;
}

ref_status ref_grid_of_range(const ref_codes *codes, const ref_float *scale_format,
                             ref_range range, ref_grid *grid) {
    double step = codes->symmetric
                      ? fmax(range.high, -range.low) / reach(codes)
                      : (range.high - range.low) / (ref_highest(codes) - ref_lowest(codes));
    if (step > ref_largest(scale_format))
        return REF_SCALE_TOO_LARGE;
    double least_positive = ref_decode(scale_format, 1);
    *grid = grid_of_scale(codes, rounded_up(scale_format, fmax(step, least_positive)), range.low);
    return REF_OK;
}

ref_status ref_grid_of_block(const ref_codes *codes, const ref_float *scale_format,
                             const double *values, int64_t count, ref_grid *grid) {
    for (int64_t i = 0; i < count; i++)
        if (!isfinite(values[i]))
            return REF_NOT_FINITE;
    ref_range range = ref_range_of(values, count);
    if (range.low == 0 && range.high == 0)
        *grid = (ref_grid){1, codes->symmetric ? middle(codes) : 0};
    else if (ref_is_exact_block(scale_format, values, count))
        *grid = grid_of_scale(codes, fabs(values[0]), range.low);
    else
        return ref_grid_of_range(codes, scale_format, range, grid);
    return REF_OK;
}
