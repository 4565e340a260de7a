/* A sum without rounding error, in one long binary number that spans every double. */
#include <float.h>
#include <math.h>

#include "reference.h"

/* Digit p is worth 2^(p + LEAST). The spare digits at the top take the carries. */
enum { LEAST = DBL_MIN_EXP - 2 * DBL_MANT_DIG, DIGITS = DBL_MAX_EXP - LEAST + 64 };

static void add(int64_t *digits, double term) {
    int exponent;
    double rest = frexp(fabs(term), &exponent);
    while (rest > 0) {
        rest *= 2;
        exponent--;
        if (rest >= 1) {
            rest -= 1;
            digits[exponent - LEAST] += term < 0 ? -1 : 1;
        }
    }
}

double ref_exact_sum_or_zero(const double *terms, int64_t count) {
    int64_t digits[DIGITS] = {0};
    double not_finite = 0;
    for (int64_t i = 0; i < count; i++) {
        if (isfinite(terms[i]))
            add(digits, terms[i]);
        else
            not_finite += terms[i];
    }
    if (not_finite != 0)
        return not_finite < 0 ? 0 : not_finite;

    int64_t carry = 0;
    int top = 0;
    for (int p = 0; p < DIGITS; p++) {
        int64_t total = digits[p] + carry;
        digits[p] = total % 2 != 0;
        carry = (total - digits[p]) / 2;
        top = digits[p] ? p : top;
    }
    if (carry < 0)
        return 0;

    /* Keep the top 62 digits, and mark any lower ones in the last, so that it rounds right. */
    int last = top > 61 ? top - 61 : 0;
    int64_t kept = 0;
    for (int p = top; p >= 0; p--)
        kept = p >= last ? 2 * kept + digits[p] : kept | digits[p];
    return ldexp((double)kept, last + LEAST);
}
