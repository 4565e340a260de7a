/* Searches for the scale of evenly spaced levels through zero. Given the levels, the best scale is
 * cross / square, and the error falls as cross^2 / square rises. */
#include <math.h>

#include "blocks.h"

typedef struct {
    float cross, square;
} moments;

typedef struct {
    int lowest, highest;
} range;

static range centred(int bits) { return (range){-(1 << (bits - 1)), (1 << (bits - 1)) - 1}; }

static moments term(blk_group group, int i, int level) {
    return (moments){group.weight[i] * group.x[i] * level, group.weight[i] * level * level};
}

static moments plus(moments a, moments b) {
    return (moments){a.cross + b.cross, a.square + b.square};
}

static moments minus(moments a, moments b) {
    return (moments){a.cross - b.cross, a.square - b.square};
}

static float scale_of(moments sums) { return sums.square > 0 ? sums.cross / sums.square : 0; }

static moments assign(blk_group group, float multiplier, range limits, int *levels) {
    moments sums = {0, 0};
    for (int i = 0; i < group.count; i++) {
        levels[i] = blk_clip(blk_nearest(multiplier * group.x[i]), limits.lowest, limits.highest);
        sums = plus(sums, term(group, i, levels[i]));
    }
    return sums;
}

static float store_zeros(blk_group group, int *codes) {
    for (int i = 0; i < group.count; i++)
        codes[i] = 0;
    return 0;
}

static void store_levels(blk_group group, const int *levels, int bits, int *codes) {
    for (int i = 0; i < group.count; i++)
        codes[i] = blk_stored(levels[i], bits);
}

/* Puts the peak on the lowest level, and then up to 0.9 of a level to either side of it. */
float blk_sweep_symmetric(blk_group group, int bits, int *codes) {
    float peak = blk_peak(group.x, group.count);
    if (fabsf(peak) < blk_negligible)
        return store_zeros(group, codes);
    range limits = centred(bits);
    int levels[BLK_MAX_GROUP];
    moments sums = assign(group, limits.lowest / peak, limits, levels);
    float scale = scale_of(sums), gain = scale * sums.cross;
    store_levels(group, levels, bits, codes);
    for (int tenths = -9; tenths <= 9; tenths++) {
        if (tenths == 0)
            continue;
        sums = assign(group, (limits.lowest - 0.1f * tenths) / peak, limits, levels);
        if (sums.square > 0 && sums.cross * sums.cross > gain * sums.square) {
            scale = scale_of(sums);
            gain = scale * sums.cross;
            store_levels(group, levels, bits, codes);
        }
    }
    return scale;
}

/* Five passes, each of which moves one level at a time to where the others' scale puts it. Levels
 * that should be unsigned have no lower limit, and are kept as bytes. */
static float descend(blk_group group, range limits, bool is_unsigned, moments sums, int *levels) {
    for (int step = 0; step < 5 * group.count; step++) {
        int i = step % group.count;
        moments others = minus(sums, term(group, i, levels[i]));
        if (!(others.cross > 0) || (is_unsigned && !(others.square > 0)))
            continue;
        int level = blk_nearest(group.x[i] * others.square / others.cross);
        level = blk_clip(level, limits.lowest, limits.highest);
        moments moved = plus(others, term(group, i, level));
        if (level != levels[i] && moved.square > 0 &&
            moved.cross * moved.cross * sums.square > sums.cross * sums.cross * moved.square) {
            levels[i] = is_unsigned ? blk_low_byte(level) : level;
            sums = moved;
        }
    }
    return scale_of(sums);
}

float blk_descend_symmetric(blk_group group, int bits, int *codes) {
    float peak = blk_peak(group.x, group.count);
    if (fabsf(peak) < blk_negligible)
        return store_zeros(group, codes);
    range limits = centred(bits);
    int levels[BLK_MAX_GROUP];
    moments sums = assign(group, limits.lowest / peak, limits, levels);
    float scale = descend(group, limits, false, sums, levels);
    store_levels(group, levels, bits, codes);
    return scale;
}

static void keep_low_bytes(blk_group group, int *levels) {
    for (int i = 0; i < group.count; i++)
        levels[i] = blk_low_byte(levels[i]);
}

static float squared_error(blk_group group, float multiplier, const int *levels) {
    float error = 0;
    for (int i = 0; i < group.count; i++) {
        float miss = group.x[i] - 1 / multiplier * levels[i];
        error += group.weight[i] * miss * miss;
    }
    return error;
}

/* For the scales of a block's groups. A negative one, which only rounding noise gives, wraps. */
float blk_descend_unsigned(blk_group group, int bits, int *codes) {
    float top = blk_greatest(group.x, group.count);
    if (top < blk_negligible)
        return store_zeros(group, codes);
    range limits = {INT32_MIN, (1 << bits) - 1}, unlimited = {INT32_MIN, INT32_MAX};
    float best = limits.highest / top;
    assign(group, best, unlimited, codes);
    keep_low_bytes(group, codes);
    float least_error = squared_error(group, best, codes);
    for (int tenths = -4; tenths <= 4; tenths++) {
        float multiplier = (0.1f * tenths + limits.highest) / top;
        assign(group, multiplier, limits, codes);
        float error = squared_error(group, multiplier, codes);
        if (tenths != 0 && error < least_error) {
            least_error = error;
            best = multiplier;
        }
    }
    moments sums = assign(group, best, limits, codes);
    keep_low_bytes(group, codes);
    return descend(group, limits, true, sums, codes);
}
