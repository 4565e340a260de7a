/* Matrix products whose operands are rounded to 13-bit integers, a block of terms at a time. */
#include <math.h>

#include "reference.h"

enum { BLOCK = 128, LARGEST_CODE = 4095 };

/* Fills `codes`, and returns the block's scale. */
static float round_block(const float *x, int64_t count, int64_t *codes) {
    float largest = 0;
    bool is_finite = true;
    for (int64_t i = 0; i < count; i++) {
        is_finite = is_finite && isfinite(x[i]);
        largest = fmaxf(largest, fabsf(x[i]));
    }
    float inverse = largest > 0 ? LARGEST_CODE / largest : INFINITY;
    for (int64_t i = 0; i < count; i++) {
        bool has_code = is_finite && isfinite(inverse);
        float steps = has_code ? x[i] * inverse : 0;
        codes[i] = (int64_t)ref_round_to_integer(steps, REF_HALF_EVEN, 0);
    }
    return is_finite ? largest / LARGEST_CODE : NAN;
}

static float dot(const float *left, const float *right, int64_t terms) {
    float total = 0;
    for (int64_t first = 0; first < terms; first += BLOCK) {
        int64_t count = terms - first < BLOCK ? terms - first : BLOCK;
        int64_t a[BLOCK], b[BLOCK], sum = 0;
        float scale = round_block(left + first, count, a) * round_block(right + first, count, b);
        for (int64_t i = 0; i < count; i++)
            sum += a[i] * b[i];
        total = fmaf((float)sum, scale, total);
    }
    return total;
}

void ref_product(const float *left, int64_t rows, const float *right, int64_t columns,
                 int64_t terms, float *out) {
    for (int64_t i = 0; i < rows; i++)
        for (int64_t j = 0; j < columns; j++)
            out[i * columns + j] = dot(left + i * terms, right + j * terms, terms);
}
