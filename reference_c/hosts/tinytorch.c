/* TinyTorch: one scale in double for the whole tensor. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "hosts.h"

static int8_t nearest_int8(double value) {
    return (int8_t)fmax(INT8_MIN, fmin(INT8_MAX, nearbyint(value)));
}

ref_status host_tinytorch_quantize(const double *x, int64_t count, int8_t *codes, ref_grid *grid) {
    double low = 0, high = 0;
    bool is_constant = true;
    for (int64_t i = 0; i < count; i++) {
        if (!(fabs(x[i]) <= FLT_MAX))
            return REF_NOT_FINITE;
        low = fmin(low, x[i]);
        high = fmax(high, x[i]);
        is_constant &= x[i] == x[0];
    }
    if (is_constant) {
        *grid = x[0] == 0 ? (ref_grid){1, 0} : (ref_grid){fabs(x[0]), x[0] > 0 ? -1 : 1};
        memset(codes, 0, (size_t)count);
        return REF_OK;
    }
    grid->scale = fmax((high - low) / UINT8_MAX, DBL_TRUE_MIN);
    grid->zero_point = nearest_int8(INT8_MIN - low / grid->scale);
    for (int64_t i = 0; i < count; i++)
        codes[i] = nearest_int8(x[i] / grid->scale + grid->zero_point);
    return REF_OK;
}

void host_tinytorch_dequantize(const double *codes, int64_t count, double scale, double zero_point,
                               float *out) {
    for (int64_t i = 0; i < count; i++) {
        double value = (codes[i] - zero_point) * scale;
        out[i] = (float)(fabs(value) > FLT_MAX ? copysign(FLT_MAX, value) : value);
    }
}
