/* coremltools. Each operation runs in double and is rounded to the weight's format. For float16
 * and float32, double has enough bits that this equals rounding once. */
#include <math.h>

#include "hosts.h"

typedef struct {
    const ref_float *format;
    double lowest, highest;
    double scale, zero_point;
} block_grid;

static double in_format(const ref_float *format, double value) {
    if (isnan(value))
        return value;
    return ref_decode(format, ref_encode(format, value, REF_HALF_EVEN, 0, false));
}

static double within_codes(const block_grid *grid, double level) {
    return level < grid->lowest ? grid->lowest : level > grid->highest ? grid->highest : level;
}

static double code_of(const block_grid *grid, double value) {
    double steps = nearbyint(in_format(grid->format, value / grid->scale));
    return within_codes(grid, steps + grid->zero_point);
}

static bool comes_back(const block_grid *grid, double value) {
    double steps = code_of(grid, value) - grid->zero_point;
    return isfinite(in_format(grid->format, steps * grid->scale));
}

static double steps_in(const block_grid *grid, double part, double low, double high) {
    return part / 2 / (high / 2 - low / 2) * (grid->highest - grid->lowest);
}

static double asymmetric_zero_point(const block_grid *grid, double low, double high, double span) {
    const ref_float *format = grid->format;
    double above = in_format(format, grid->lowest * high);
    double moment = in_format(format, above - in_format(format, grid->highest * low));
    if (isfinite(moment) && isfinite(span))
        return within_codes(grid, nearbyint(in_format(format, moment / span)));
    return within_codes(grid, nearbyint(grid->lowest + steps_in(grid, -low, low, high)));
}

static block_grid grid_for(const ref_float *format, const ref_codes *codes, double low,
                           double high) {
    double steps = ldexp(1, codes->bits) - 1 - codes->symmetric, reach = fmax(high, -low);
    double lowest = codes->is_signed ? -ceil(steps / 2) : 0;
    bool has_no_zero_point = codes->is_signed && codes->symmetric;
    block_grid grid = {format, lowest, lowest + steps, 1, has_no_zero_point ? -0.0 : 0.0};
    if (reach == 0)
        return grid;
    if (codes->symmetric)
        low = -reach, high = reach;
    double span = in_format(format, high - low);
    if (!codes->symmetric)
        grid.zero_point = asymmetric_zero_point(&grid, low, high, span);
    else if (!codes->is_signed)
        grid.zero_point = steps / 2;

    grid.scale = in_format(format, span / steps);
    if (16 * steps * grid.scale < 15 * span)
        grid.scale = ref_decode(format, ref_encode(format, grid.scale, REF_HALF_EVEN, 0, false) + 1);
    if (isinf(grid.scale) || !comes_back(&grid, low) || !comes_back(&grid, high)) {
        double step = reach / fmax(1, floor(steps_in(&grid, reach, low, high)));
        grid.scale = in_format(format, step * (1 - ldexp(1, -format->mantissa_bits)));
    }
    return grid;
}

ref_status host_coreml_quantize(const ref_float *format, const double *x, const ref_layout *layout,
                                const ref_codes *codes, double *scales, double *zero_points,
                                double *out) {
    for (int64_t block = 0; block < ref_block_count(layout); block++) {
        double low = 0, high = 0;
        for (int64_t n = 0, i; (i = ref_element_of(layout, block, n)) >= 0; n++) {
            if (!isfinite(x[i]))
                return REF_NOT_FINITE;
            low = x[i] < low ? x[i] : low;
            high = x[i] > high ? x[i] : high;
        }
        block_grid grid = grid_for(format, codes, low, high);
        scales[block] = grid.scale;
        zero_points[block] = grid.zero_point;
        for (int64_t n = 0, i; (i = ref_element_of(layout, block, n)) >= 0; n++)
            out[i] = code_of(&grid, x[i]);
    }
    return REF_OK;
}

void host_coreml_dequantize(const ref_float *format, const float *codes, const double *scales,
                            const float *zero_points, int64_t count, double *out) {
    for (int64_t i = 0; i < count; i++) {
        float steps = codes[i] - zero_points[i];
        double product = steps * scales[i], narrow = in_format(&ref_float32, product);
        bool is_lost = ref_width(format) == 64 && (isinf(narrow) || narrow == 0);
        out[i] = is_lost ? product : in_format(format, narrow);
    }
}
