/* IQ1, IQ2 and IQ3. The search is nqk's own, and docs/numerics.md describes it. */
#include <math.h>

#include "blocks.h"

enum { MOST_TRIALS = 8 };

/* Under a scale s, a trial's words have an error of `error + square * (s - ideal)^2`. */
typedef struct {
    float ideal, square, error;
} trial;

static float typical_size(blk_group group) {
    float squares = 0;
    for (int i = 0; i < group.count; i++)
        squares = fmaf(group.weight[i] * group.x[i], group.x[i], squares);
    float rms = sqrtf(squares / blk_sum(group.weight, group.count));
    return fmaxf(sqrtf(rms * fabsf(blk_peak(group.x, group.count))), 0x1p-40f);
}

/* If a block's magnitudes are all alike, the scale that makes them the lowest level. Else 0. */
static float flat_scale(const blk_format *format, const float *x) {
    float peak = fabsf(blk_peak(x, format->size));
    for (int i = 0; i < format->size; i++)
        if (blk_is_shifted(format) || fabsf(x[i]) < 0.75f * peak)
            return 0;
    return fmaxf(peak, 0x1p-40f) / format->book.values[0];
}

/* Returns the best trial's ideal scale. */
static float try_scales(const blk_format *format, blk_group group, float flat, trial *trials) {
    const blk_codebook *book = &format->book;
    float scale = typical_size(group) * book->first_trial;
    int best = 0;
    for (int t = 0; t < book->trials; t++, scale *= book->trial_ratio) {
        blk_parts unused = {0};
        float tried = t == 0 && flat != 0 ? flat : scale;
        blk_sums sums = blk_search_words(format, group, 0, tried, false, &unused);
        float ideal = fmaxf(sums.product / sums.square, 0);
        trials[t] = (trial){ideal, sums.square, -ideal * sums.product};
        best = trials[t].error < trials[best].error ? t : best;
    }
    return trials[best].ideal;
}

/* The stored scale of a group under a block's unit, and the error that it would have. */
static int group_scale(const blk_format *format, const trial *trials, float unit, float *least) {
    float step = unit * format->book.unit, top = (1 << format->scale_bits) - 1, chosen = 0;
    *least = INFINITY;
    for (const trial *t = trials; t < trials + format->book.trials; t++) {
        float scale = fminf(floorf(t->ideal * (0.5f / step)), top);
        float miss = fmaf(scale, 2 * step, step) - t->ideal;
        float error = fmaf(miss * miss, t->square, t->error);
        if (error < *least) {
            *least = error;
            chosen = scale;
        }
    }
    return (int)chosen;
}

static float block_unit(const blk_format *format, trial trials[][MOST_TRIALS], float widest) {
    float least = INFINITY, chosen = 0x1p-24f;
    for (int share = 34; share >= 25; share--) {
        float unit = blk_to_half(fminf(fmaxf(widest * (share / 32.0f), 0x1p-24f), 65504));
        float total = 0, error;
        for (int g = 0; g < format->size / format->group; g++) {
            group_scale(format, trials[g], unit, &error);
            total += error;
        }
        if (total < least) {
            least = total;
            chosen = unit;
        }
    }
    return chosen;
}

void blk_encode_words(const blk_format *format, const blk_input *in, blk_parts *parts) {
    int size = format->group, groups = format->size / size;
    float weight[BLK_MAX_SIZE], most = in->importance ? blk_peak(in->importance, format->size) : 0;
    for (int i = 0; i < format->size; i++)
        weight[i] = in->importance ? fmaxf(in->importance[i] / most, 0x1p-24f) : 1;

    trial trials[BLK_MAX_GROUPS][MOST_TRIALS];
    float largest = 0, flat = flat_scale(format, in->x);
    for (int g = 0; g < groups; g++) {
        blk_group group = {in->x + g * size, weight + g * size, size};
        largest = fmaxf(try_scales(format, group, flat, trials[g]), largest);
    }
    float widest = largest / (format->book.unit * ((2 << format->scale_bits) - 1));
    float unit = block_unit(format, trials, widest), product = 0, square = 0, unused;

    for (int g = 0; g < groups; g++) {
        blk_group group = {in->x + g * size, weight + g * size, size};
        parts->scales[g] = group_scale(format, trials[g], unit, &unused);
        float multiple = (2 * parts->scales[g] + 1) * format->book.unit;
        blk_sums sums = blk_search_words(format, group, g * size, unit * multiple, true, parts);
        product = fmaf(multiple, sums.product, product);
        square = fmaf(multiple * multiple, sums.square, square);
    }
    float refitted = product / square;
    parts->unit = widest > 65504 ? INFINITY : refitted > 0 ? fminf(refitted, 65504) : 0;
}
