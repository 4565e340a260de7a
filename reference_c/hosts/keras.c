/* Keras' GPTQ, a row at a time. Each column pushes its error onto the later ones at once. */
#include <float.h>
#include <math.h>

#include "hosts.h"

void host_keras_invert(const float *factor, int64_t size, float *inverse) {
    for (int64_t i = 0; i < size; i++) {
        float *row = inverse + i * size;
        row[i] = 1;
        for (int64_t k = i; k < size; k++) {
            row[k] /= factor[k * size + k];
            for (int64_t j = k + 1; j < size; j++)
                row[j] = fmaf(-row[k], factor[k * size + j], row[j]);
        }
    }
}

ref_status host_keras_block(float *row, const float *feedback, int64_t columns, int64_t first,
                            int64_t last, const float *grids, int32_t *codes) {
    for (int64_t j = first; j < last; j++) {
        const float *shares = feedback + j * columns;
        float scale = grids[3 * j], zero = grids[3 * j + 1], highest = grids[3 * j + 2];
        if (!isfinite(row[j]))
            return REF_VALUE_TOO_LARGE;
        float code = nearbyintf(row[j] / (scale == 0 ? 1e-8f : scale) + zero);
        code = fminf(fmaxf(code, 0), highest);
        codes[j] = (int32_t)code;
        float error = (row[j] - scale * (code - zero)) / shares[j];
        if (shares[j] < FLT_MIN || !isfinite(error))
            continue;
        for (int64_t k = j + 1; k < columns; k++)
            row[k] = k < last ? row[k] - error * shares[k] : fmaf(-error, shares[k], row[k]);
    }
    return REF_OK;
}
