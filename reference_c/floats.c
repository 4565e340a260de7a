/* Any binary float format, from its record. A double holds every value of each exactly. */
#include <math.h>
#include <stddef.h>

#include "reference.h"

const ref_float ref_float32 = {
    .exponent_bits = 8, .mantissa_bits = 23, .bias = 127, .specials = REF_IEEE};

static uint64_t bit(int position) { return UINT64_C(1) << position; }

static uint64_t sign_bit(const ref_float *format) {
    return bit(format->exponent_bits + format->mantissa_bits);
}

/* Magnitudes rise with their bits: the finite ones, then any infinity, then any NaNs. */
static uint64_t infinity_bits(const ref_float *format) {
    return sign_bit(format) - bit(format->mantissa_bits);
}

static uint64_t largest_bits(const ref_float *format) {
    if (format->specials == REF_IEEE)
        return infinity_bits(format) - 1;
    return sign_bit(format) - (format->specials == REF_NAN_AT_TOP ? 2 : 1);
}

static bool is_minifloat(const ref_float *format) { return ref_width(format) <= 8; }

/* The quiet NaN that has no payload. `sign` is 0 or the sign bit. */
static uint64_t plain_nan(const ref_float *format, uint64_t sign) {
    if (format->specials == REF_IEEE)
        return sign | infinity_bits(format) | bit(format->mantissa_bits - 1);
    return format->specials == REF_NAN_AT_TOP ? sign | (sign_bit(format) - 1) : sign_bit(format);
}

int ref_width(const ref_float *format) { return 1 + format->exponent_bits + format->mantissa_bits; }

double ref_largest(const ref_float *format) {
    return ref_decode(format, format->levels != NULL ? 15 : largest_bits(format));
}

uint64_t ref_load_bits(const ref_float *format, const void *array, int64_t index) {
    switch (ref_width(format)) {
    case 64:
        return ((const uint64_t *)array)[index];
    case 32:
        return ((const uint32_t *)array)[index];
    case 16:
        return ((const uint16_t *)array)[index];
    default:
        return ((const uint8_t *)array)[index];
    }
}

void ref_store_bits(const ref_float *format, void *array, int64_t index, uint64_t bits) {
    switch (ref_width(format)) {
    case 64:
        ((uint64_t *)array)[index] = bits;
        break;
    case 32:
        ((uint32_t *)array)[index] = (uint32_t)bits;
        break;
    case 16:
        ((uint16_t *)array)[index] = (uint16_t)bits;
        break;
    default:
        ((uint8_t *)array)[index] = (uint8_t)bits;
    }
}

double ref_decode(const ref_float *format, uint64_t bits) {
    if (format->levels != NULL)
        return format->levels[bits % 16];
    double sign = bits & sign_bit(format) ? -1 : 1;
    uint64_t magnitude = bits % sign_bit(format);
    if (format->specials == REF_IEEE && magnitude == infinity_bits(format))
        return sign * INFINITY;
    if (magnitude > largest_bits(format) ||
        (format->specials == REF_NAN_AT_SIGN_ONLY && bits == sign_bit(format)))
        return NAN;
    int exponent = (int)(magnitude >> format->mantissa_bits);
    uint64_t steps = magnitude % bit(format->mantissa_bits);
    if (exponent == 0)
        exponent = 1; /* subnormals have the spacing of the least normals */
    else
        steps += bit(format->mantissa_bits);
    return ldexp(sign * (double)steps, exponent - format->bias - format->mantissa_bits);
}

/* The bits of a finite value's rounded magnitude, as if the exponent had no upper limit. */
static uint64_t unbounded_bits(const ref_float *format, double value, ref_mode mode,
                               uint32_t draw) {
    int least = 1 - format->bias, exponent;
    frexp(value, &exponent);
    exponent = value == 0 || exponent - 1 < least ? least : exponent - 1;
    /* Counted in the format's spacing at this exponent, its values are the integers. */
    double steps = ldexp(value, format->mantissa_bits - exponent);
    uint64_t rounded = (uint64_t)fabs(ref_round_to_integer(steps, mode, draw)); /* <= 2^53 */
    return (uint64_t)(exponent - least) * bit(format->mantissa_bits) + rounded;
}

uint64_t ref_encode(const ref_float *format, double value, ref_mode mode, uint32_t draw,
                    bool saturate) {
    uint64_t sign = signbit(value) ? sign_bit(format) : 0;
    if (isfinite(value)) {
        uint64_t magnitude = unbounded_bits(format, value, mode, draw);
        if (magnitude == 0 && format->specials == REF_NAN_AT_SIGN_ONLY)
            return 0;
        if (magnitude <= largest_bits(format))
            return sign | magnitude;
        saturate = saturate || mode == REF_TOWARD_ZERO;
    }
    if (saturate || format->specials == REF_ALL_FINITE)
        return sign | largest_bits(format);
    return format->specials == REF_IEEE ? sign | infinity_bits(format) : plain_nan(format, sign);
}

uint64_t ref_convert_nan(const ref_float *from, uint64_t bits, const ref_float *to, bool quiet) {
    uint64_t sign = bits & sign_bit(from) ? sign_bit(to) : 0;
    if (is_minifloat(from) || is_minifloat(to))
        return plain_nan(to, sign);
    /* The payload is a binary fraction, cut or padded on the right. */
    uint64_t payload = bits << (64 - from->mantissa_bits) >> (64 - to->mantissa_bits);
    return sign | infinity_bits(to) | payload | (quiet ? bit(to->mantissa_bits - 1) : 0);
}

double ref_load(const ref_float *format, const void *array, int64_t index) {
    return ref_decode(format, ref_load_bits(format, array, index));
}

void ref_store(const ref_float *format, void *array, int64_t index, double value, bool saturate) {
    ref_store_bits(format, array, index, ref_encode(format, value, REF_HALF_EVEN, 0, saturate));
}
