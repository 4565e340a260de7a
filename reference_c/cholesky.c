/* A = R R' with R upper triangular: Cholesky's method, from the last column to the first. */
#include <float.h>
#include <math.h>

#include "reference.h"

bool ref_cholesky(float *matrix, int64_t size) {
    for (int64_t j = size - 1; j >= 0; j--) {
        const float *row_j = matrix + j * size;
        for (int64_t i = j; i >= 0; i--) {
            float *row_i = matrix + i * size;
            float s = row_i[j];
            for (int64_t k = size - 1; k > j; k--)
                s = fmaf(-row_j[k], row_i[k], s);
            if (i == j && !(s > 0x1p-17f * row_j[j] && s >= FLT_MIN))
                return false;
            row_i[j] = i == j ? sqrtf(s) : s / row_j[j];
        }
    }
    return true;
}

void ref_substitute(const float *factor, int64_t size, bool is_transposed, float *x) {
    for (int64_t n = 0; n < size; n++) {
        int64_t j = is_transposed ? size - 1 - n : n;
        float s = x[j];
        for (int64_t m = 0; m < n; m++) {
            int64_t k = is_transposed ? size - 1 - m : m;
            s = fmaf(-x[k], is_transposed ? factor[j * size + k] : factor[k * size + j], s);
        }
        x[j] = s / factor[j * size + j];
    }
}
