/* NF4. The levels are those of Dettmers et al., QLoRA (2023), appendix E. */
#include <float.h>

#include "reference.h"

static const float levels[16] = {
    -1.0f,                 -0.6961928009986877f,  -0.5250730514526367f,  -0.39491748809814453f,
    -0.28444138169288635f, -0.18477343022823334f, -0.09105003625154495f, 0.0f,
    0.07958029955625534f,  0.16093020141124725f,  0.24611230194568634f,  0.33791524171829224f,
    0.44070982933044434f,  0.5626170039176941f,   0.7229568362236023f,   1.0f};

const ref_float *ref_nf4(void) {
    static const ref_float nf4 = {.exponent_bits = 3, .specials = REF_ALL_FINITE, .levels = levels};
    return &nf4;
}

int32_t ref_nf4_code(double value, double scale, bool wide) {
    if (scale < FLT_MIN) {
        value = wide ? value * 0x1p64 : (float)value * 0x1p64f;
        scale *= 0x1p64;
    }
    double steps = wide ? value * (1 / scale) : (float)value * (1 / (float)scale);
    int32_t code = 0;
    while (code < 15 && steps > (levels[code] + levels[code + 1]) / 2)
        code++;
    return code;
}
