/* The search for a line, scale * code + offset, whose offset is not positive. */
#include <math.h>
#include <string.h>

#include "blocks.h"

const blk_sweep blk_fine_sweep = {-0.9f, 0.05f, 37, false};

typedef struct {
    float scale, offset;
} line;

static void assign(blk_group group, float multiplier, float offset, int highest, int *codes) {
    for (int i = 0; i < group.count; i++)
        codes[i] = blk_clip(blk_nearest(multiplier * (group.x[i] - offset)), 0, highest);
}

static float error_of(blk_group group, line fit, const int *codes, bool absolute) {
    float error = 0;
    for (int i = 0; i < group.count; i++) {
        float miss = fit.scale * codes[i] + fit.offset - group.x[i];
        error += group.weight[i] * (absolute ? fabsf(miss) : miss * miss);
    }
    return error;
}

/* Weighted least squares. False if the codes do not determine a line. */
static bool regress(blk_group group, const int *codes, line *fit) {
    float total = 0, c = 0, cc = 0, cx = 0;
    float x = -0.0f; /* adding to -0 keeps the first term as it is */
    for (int i = 0; i < group.count; i++) {
        float weighted_code = group.weight[i] * codes[i];
        total += group.weight[i];
        x += group.weight[i] * group.x[i];
        c += weighted_code;
        cc += weighted_code * codes[i];
        cx += weighted_code * group.x[i];
    }
    float determinant = total * cc - c * c;
    if (!(determinant > 0))
        return false;
    *fit = (line){(total * cx - x * c) / determinant, (cc * x - c * cx) / determinant};
    if (fit->offset > 0)
        *fit = (line){cx / cc, 0};
    return true;
}

/* Each candidate's codes are counted from the best offset so far. */
float blk_sweep_offset(blk_group group, int bits, blk_sweep sweep, int *codes, float *offset) {
    int highest = (1 << bits) - 1, trial[BLK_MAX_GROUP];
    float top = blk_greatest(group.x, group.count), bottom = blk_least(group.x, group.count);
    *offset = bottom > 0 ? 0 : bottom;
    if (top == *offset) {
        memset(codes, 0, group.count * sizeof *codes);
        return 0;
    }
    float multiplier = highest / (top - *offset);
    line best = {1 / multiplier, *offset}, fit;
    assign(group, multiplier, best.offset, highest, codes);
    float least_error = error_of(group, best, codes, sweep.absolute_error);
    for (int k = 0; k < sweep.count; k++) {
        multiplier = (sweep.first + sweep.step * k + highest) / (top - best.offset);
        assign(group, multiplier, best.offset, highest, trial);
        if (!regress(group, trial, &fit))
            continue;
        float error = error_of(group, fit, trial, sweep.absolute_error);
        if (error < least_error) {
            least_error = error;
            best = fit;
            memcpy(codes, trial, group.count * sizeof *codes);
        }
    }
    *offset = best.offset;
    return best.scale;
}
