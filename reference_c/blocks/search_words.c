/* The best codewords under a given scale, found by trying every one. See docs/numerics.md. */
#include <math.h>
#include <string.h>

#include "blocks.h"

enum { OCTET = 8, LARGEST_COST = 32000, GRID_VALUES = 64 };

bool blk_is_shifted(const blk_format *format) {
    return format->book.flags == BLK_SHIFT_OF_8 || format->book.flags == BLK_SHIFT_OF_32;
}

/* IQ1's levels are eight times the grid's, so that they are whole with their shift. */
static int unflagged(const blk_format *format, int value) {
    return blk_is_shifted(format) ? 8 * value : value;
}

int blk_word_level(const blk_format *format, const blk_parts *parts, int i) {
    int length = format->book.length, sign = parts->codes[i] ? -1 : 1;
    int level = unflagged(format, format->grid[parts->words[i / length] * length + i % length]);
    return blk_is_shifted(format) ? level + sign : level * sign;
}

float blk_word_step(const blk_format *format, const blk_parts *parts, int i) {
    return parts->unit * format->book.unit * (2 * parts->scales[i / format->group] + 1);
}

/* What each value of the grid costs a weight, as a whole number. It is indexed from -1. */
static void fill_costs(const blk_format *format, float share, float steps, int *costs) {
    const blk_codebook *book = &format->book;
    float exact[8], least = INFINITY;
    for (int v = 0; v < book->value_count; v++) {
        float level = unflagged(format, book->values[v]);
        exact[v] = fmaf(share, level, -2 * share * steps) * level;
        least = fminf(exact[v], least);
    }
    for (int v = 0; v < book->value_count; v++)
        costs[book->values[v] + 1] = (int)rintf(fminf(exact[v] - least, LARGEST_COST));
}

/* Of words that cost the same, the one that is lower at the last place where they differ wins. */
static bool comes_before(const int8_t *word, const int8_t *other, int length) {
    while (length > 1 && word[length - 1] == other[length - 1])
        length--;
    return word[length - 1] < other[length - 1];
}

static int cheapest_word(const blk_format *format, const float *x, const float *weight,
                         const int *flags, float gain) {
    const blk_codebook *book = &format->book;
    int length = book->length, costs[OCTET][GRID_VALUES];
    int span = unflagged(format, book->values[book->value_count - 1] - book->values[0]);
    float total = blk_sum(weight, length), resolution = OCTET * LARGEST_COST / (span * span);
    for (int i = 0; i < length; i++) {
        int sign = flags[i] ? -1 : 1;
        float steps = blk_is_shifted(format) ? x[i] * gain - sign : x[i] * sign * gain;
        fill_costs(format, (weight[i] / total + 0x1p-10f) * resolution, steps, costs[i]);
    }
    int best = 0, least = INT32_MAX;
    for (int w = 0; w < book->words; w++) {
        const int8_t *word = format->grid + w * length;
        int cost = 0;
        for (int i = 0; i < length; i++)
            cost += costs[i][word[i] + 1];
        if (cost < least ||
            (cost == least && comes_before(word, format->grid + best * length, length))) {
            least = cost;
            best = w;
        }
    }
    return best;
}

/* Costs are compared without their last three bits, and then the earlier weight is cheaper. */
static uint32_t flip_cost(float x, float weight) {
    float cost = weight * fabsf(x);
    uint32_t bits;
    memcpy(&bits, &cost, sizeof bits);
    return bits / 8;
}

/* Each weight's own sign. If an odd number are negative, the cheapest but `skipped` is flipped. */
static void choose_signs(const float *x, const float *weight, bool is_even, int skipped,
                         int *flags) {
    int negative = 0;
    for (int i = 0; i < OCTET; i++)
        negative += flags[i] = x[i] < 0;
    for (int i = 0; is_even && negative % 2 && i < OCTET; i++) {
        int cheaper = 0;
        for (int j = 0; j < OCTET; j++)
            cheaper += flip_cost(x[j], weight[j]) < flip_cost(x[i], weight[i]) + (j < i);
        flags[i] ^= cheaper == skipped;
    }
}

static void add_sums(blk_sums *total, blk_sums more) {
    total->product += more.product;
    total->square += more.square;
}

/* Under the flags that `parts` has. */
static blk_sums choose_words(const blk_format *format, blk_group group, int first, float scale,
                             blk_parts *parts) {
    blk_sums total = {0, 0};
    for (int at = 0, length = format->book.length; at < group.count; at += length) {
        parts->words[(first + at) / length] =
            cheapest_word(format, group.x + at, group.weight + at, parts->codes + first + at,
                          blk_reciprocal(scale));
        blk_sums own = {0, 0};
        for (int i = at; i < at + length; i++) {
            float level = blk_word_level(format, parts, first + i);
            own.product = fmaf(group.weight[i] * level, group.x[i], own.product);
            own.square = fmaf(group.weight[i] * level, level, own.square);
        }
        add_sums(&total, own);
    }
    return total;
}

blk_sums blk_search_words(const blk_format *format, blk_group group, int first, float scale,
                          bool is_last, blk_parts *parts) {
    blk_flags kind = format->book.flags;
    int run = kind == BLK_SHIFT_OF_32 ? group.count : OCTET;
    bool keeps_shift = kind == BLK_SHIFT_OF_32 && group.count == OCTET;
    int variants = blk_is_shifted(format) ? 2 - keeps_shift : 1 + (kind == BLK_EVEN_SIGNS && is_last);
    blk_sums total = {0, 0};
    for (int at = 0; at < group.count; at += run) {
        blk_group piece = {group.x + at, group.weight + at, run};
        blk_sums best = {0, 0};
        float least = 0;
        for (int variant = 0; variant < variants; variant++) {
            blk_parts trial = *parts;
            int *flags = trial.codes + first + at;
            if (!blk_is_shifted(format))
                choose_signs(piece.x, piece.weight, kind == BLK_EVEN_SIGNS, variant, flags);
            else if (!keeps_shift)
                for (int i = 0; i < run; i++)
                    flags[i] = variant;
            blk_sums sums = choose_words(format, piece, first + at, scale, &trial);
            float error = scale * sums.square - 2 * sums.product;
            if (variant == 0 || error < least) {
                least = error;
                best = sums;
                *parts = trial;
            }
        }
        add_sums(&total, best);
    }
    return total;
}
