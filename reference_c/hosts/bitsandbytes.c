/* bitsandbytes' 4-bit blocks. */
#include <math.h>

#include "hosts.h"

ref_status host_bitsandbytes_quantize(const float *x, int64_t count, int64_t length,
                                      const float *levels, const int32_t *order, float *peaks,
                                      uint8_t *data) {
    for (int64_t first = 0; first < count; first += length) {
        bool is_short = first + length > count;
        int64_t end = is_short ? count : first + length;
        float peak = 0;
        for (int64_t i = first; i < end; i++) {
            if (!isfinite(x[i]))
                return REF_NOT_FINITE;
            peak = fmaxf(peak, fabsf(x[i]));
        }
        float divisor = fmaxf(peak, 1e-38f);
        peaks[first / length] = is_short ? divisor : peak;
        for (int64_t i = first; i < end + end % 2; i++) {
            float steps = i == end ? 0 : is_short ? x[i] / divisor : x[i] * (1 / divisor);
            int rank = 0;
            while (rank < 15 && steps > (levels[order[rank]] + levels[order[rank + 1]]) / 2)
                rank++;
            data[i / 2] = (uint8_t)(i % 2 ? data[i / 2] + order[rank] : 16 * order[rank]);
        }
    }
    return REF_OK;
}

void host_bitsandbytes_dequantize(const uint8_t *data, int64_t count, int64_t length,
                                  const float *levels, const float *peaks, float *out) {
    for (int64_t i = 0; i < count; i++)
        out[i] = levels[i % 2 ? data[i / 2] % 16 : data[i / 2] / 16] * peaks[i / length];
}
