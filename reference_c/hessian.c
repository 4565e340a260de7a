/* H += X'X, one sample at a time. */
#include <math.h>

#include "reference.h"

void ref_hessian_add(float *hessian, int64_t columns, const float *x, int64_t samples) {
    for (int64_t sample = 0; sample < samples; sample++, x += columns)
        for (int64_t i = 0; i < columns; i++)
            for (int64_t j = 0; j < columns; j++)
                hessian[i * columns + j] = fmaf(x[i], x[j], hessian[i * columns + j]);
}
