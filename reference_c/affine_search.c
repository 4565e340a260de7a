/* The search behind `importance`: move the ends of a block's range to lower its weighted error. */
#include <float.h>
#include <math.h>

#include "reference.h"

enum { CANDIDATES = 16 };

static const int nudges[CANDIDATES] = {0, -1, 1, -2, 2, -3, 3, -4, 4, -5, 5, -6, 6, -7, 7, -8};

static ref_range candidate(ref_range range, int round, int k) {
    double factor = round == 1 ? 1 - k / 20.0 : 1 + nudges[k] / (round == 4 ? 128.0 : 32.0);
    return (ref_range){range.low * (round == 3 ? 1 : factor),
                       range.high * (round == 2 ? 1 : factor)};
}

static double weighted_error(const ref_codes *codes, ref_grid grid, const double *values,
                             const double *weights, int64_t count, bool wide) {
    double error = 0;
    for (int64_t i = 0; i < count; i++) {
        int32_t code = ref_code_of(codes, grid, values[i], wide);
        double restored = ref_restore(codes->minifloat, grid, code, wide);
        double largest = wide ? DBL_MAX : FLT_MAX; /* as dequantize clamps it */
        restored = restored > largest ? largest : restored < -largest ? -largest : restored;
        double d = wide ? values[i] - restored : (float)values[i] - (float)restored;
        error = fma(weights[i] * d, d, error);
    }
    return isnan(error) ? INFINITY : error;
}

ref_grid ref_search_grid(const ref_codes *codes, const ref_float *scale_format,
                         const double *values, const double *weights, int64_t count, bool wide) {
    ref_range winner = ref_range_of(values, count);
    ref_grid best = {0, 0};
    for (int round = 1; round <= 4; round++) {
        if (codes->symmetric && (round == 2 || round == 3))
            continue;
        ref_range start = winner;
        double least = INFINITY;
        for (int k = 0; k < CANDIDATES; k++) {
            ref_range range = candidate(start, round, k);
            ref_grid grid;
            if (ref_grid_of_range(codes, scale_format, range, &grid) != REF_OK)
                continue;
            double error = weighted_error(codes, grid, values, weights, count, wide);
            if (k == 0 || error < least) {
                least = error;
                winner = range;
                best = grid;
            }
        }
    }
    return best;
}
