/* GPTQ (Frantar et al., 2022) in the LDLQ form (Chee et al., 2023), one weight at a time. */
#include <float.h>
#include <math.h>
#include <stdlib.h>

#include "reference.h"

/* Indices are positions in `order`, except into `dead`, which goes by column. */
typedef struct {
    int64_t columns;
    bool *dead;
    int64_t *order;
    double unit;
    float shift;
    float *factor;
    float *errors;   /* d, of the row in hand */
    double *targets; /* t, of a dry run */
    double *losses;  /* of each row */
} solver;

static double diagonal(const double *hessian, int64_t columns, int64_t column) {
    return hessian[column * columns + column];
}

static int64_t find_dead(solver *s, const double *hessian) {
    int64_t count = 0, n = s->columns;
    for (int64_t c = 0; c < n; c++) {
        s->dead[c] = true;
        for (int64_t other = 0; other < n; other++)
            if (hessian[c * n + other] != 0 || hessian[other * n + c] != 0)
                s->dead[c] = false;
        count += s->dead[c];
    }
    return count;
}

static double run_total(const double *hessian, int64_t columns, int64_t first, int run) {
    double total = 0;
    for (int i = 0; i < run; i++)
        total += diagonal(hessian, columns, first + i);
    return total;
}

/* An insertion sort of runs of columns, which leaves equals in their own order. */
static void choose_order(solver *s, const double *hessian, bool act_order, int run) {
    for (int64_t c = 0, n = s->columns; c < n; c += run) {
        int64_t at = c;
        for (; act_order && at > 0; at -= run) {
            if (run_total(hessian, n, s->order[at - run], run) >= run_total(hessian, n, c, run))
                break;
            s->order[at] = s->order[at - run];
        }
        s->order[at] = c;
    }
    for (int64_t j = 0; j < s->columns; j++)
        s->order[j] = s->order[j - j % run] + j % run;
}

static double unit_of(const double *hessian, int64_t columns) {
    double largest = 0;
    for (int64_t c = 0; c < columns; c++)
        largest = fmax(largest, fabs(diagonal(hessian, columns, c)));
    int exponent; /* 0 for a magnitude of 0 */
    frexp(largest, &exponent);
    return ldexp(1, exponent > 1000 ? -1000 : exponent < -1000 ? 1000 : -exponent);
}

static bool try_to_factor(solver *s, const double *hessian, double damp) {
    int64_t n = s->columns;
    double sum = 0;
    for (int64_t c = 0; c < n; c++)
        sum += diagonal(hessian, n, c) * s->unit;
    s->shift = (float)(damp * (sum / (double)n));
    for (int64_t i = 0; i < n; i++) {
        float *row = s->factor + i * n;
        for (int64_t j = i; j < n; j++)
            row[j] = (float)(hessian[s->order[j] * n + s->order[i]] * s->unit);
        row[i] = s->dead[s->order[i]] ? 1 : row[i] + s->shift;
    }
    return ref_cholesky(s->factor, n);
}

static bool factor_with_retries(solver *s, const double *hessian, double *damp) {
    while (!try_to_factor(s, hessian, *damp)) {
        if (*damp >= 1)
            return false;
        *damp = *damp < 0.01 ? 0.01 : *damp < 0.1 ? 0.1 : 1;
    }
    return true;
}

static float pivot(const solver *s, int64_t j) { return s->factor[j * s->columns + j]; }

/* The weight at position j, moved to make up for the errors before it. */
static float target(const solver *s, const float *row, int64_t j) {
    float sum = 0;
    for (int64_t i = 0; i < j; i++)
        sum = fmaf(s->errors[i], s->factor[i * s->columns + j], sum);
    return row[s->order[j]] + sum / pivot(s, j);
}

/* Fills `targets` for the group that starts at `first`, and returns its length. */
static int64_t dry_run(solver *s, const float *row, int64_t first, int64_t group) {
    int64_t count = 0;
    for (int64_t j = first; j < s->columns && count < group; j++) {
        float t = target(s, row, j);
        s->errors[j] = row[s->order[j]] - t;
        s->targets[count++] = t;
    }
    return count;
}

/* Notes that position j, which stood at t, was given the value q. */
static void settle(solver *s, const float *row, int64_t j, float t, float q, double *loss) {
    s->errors[j] = row[s->order[j]] - q;
    double e = pivot(s, j) * (t - q), d = s->errors[j];
    if (!s->dead[s->order[j]])
        *loss += e * e - s->shift * (d * d);
}

static ref_status solve_row(solver *s, const float *weight, int64_t r, const ref_layout *layout,
                            const ref_codes *codes, const ref_float *scale_format, bool fixed,
                            ref_gptq_result *result, double *loss) {
    const float *row = weight + r * s->columns;
    int64_t group = layout->block[1];
    *loss = 0;
    for (int64_t j = 0; j < s->columns; j++) {
        int64_t column = s->order[j];
        int64_t block = ref_block_of(layout, NULL, r * s->columns + (fixed ? column : j));
        ref_grid grid;
        if (!fixed && j % group == 0) {
            int64_t count = dry_run(s, row, j, group);
            ref_status status = ref_grid_of_block(codes, scale_format, s->targets, count, &grid);
            if (status != REF_OK)
                return status;
            ref_store(scale_format, result->scale, block, grid.scale, false);
            result->zero_point[block] = grid.zero_point;
        }
        grid = (ref_grid){ref_load(scale_format, result->scale, block), result->zero_point[block]};

        float t = target(s, row, j);
        if (!isfinite(t))
            return REF_NOT_FINITE;
        int32_t code = ref_code_of(codes, grid, t, false);
        double restored = ref_restore(codes->minifloat, grid, code, false);
        float q = (float)fmin(fmax(restored, -FLT_MAX), FLT_MAX);
        result->codes[r * s->columns + column] = code;
        settle(s, row, j, t, q, loss);
    }
    return REF_OK;
}

/* Whatever this returns, `finish` must follow. */
static ref_status begin(solver *s, const double *hessian, int64_t rows, int64_t n, double damp,
                        bool act_order, int run, ref_gptq_result *result) {
    size_t room = (size_t)n + 1; /* calloc may refuse 0 */
    *s = (solver){.columns = n,
                  .dead = calloc(room, sizeof(bool)),
                  .order = calloc(room, sizeof(int64_t)),
                  .unit = unit_of(hessian, n),
                  .factor = calloc(room * room, sizeof(float)),
                  .errors = calloc(room, sizeof(float)),
                  .targets = calloc(room, sizeof(double)),
                  .losses = calloc((size_t)rows + 1, sizeof(double))};
    if (!(s->dead && s->order && s->factor && s->errors && s->targets && s->losses))
        return REF_NO_MEMORY;
    result->dead_columns = find_dead(s, hessian);
    choose_order(s, hessian, act_order, run);
    result->damp = damp;
    return factor_with_retries(s, hessian, &result->damp) ? REF_OK : REF_INDEFINITE;
}

static ref_status finish(solver *s, int64_t rows, ref_status status, ref_gptq_result *result) {
    if (status == REF_OK)
        result->loss = ref_exact_sum_or_zero(s->losses, rows) / s->unit;
    free(s->dead);
    free(s->order);
    free(s->factor);
    free(s->errors);
    free(s->targets);
    free(s->losses);
    return status;
}

/* Each column's squared pivot as a share of the greatest. A dead column takes the least. */
static void find_importance(const solver *s, float *importance) {
    double least = INFINITY, greatest = 0;
    for (int64_t j = 0; j < s->columns; j++)
        least = fmin(least, pivot(s, j));
    for (int64_t j = 0; j < s->columns; j++)
        greatest = fmax(greatest, s->dead[s->order[j]] ? least : pivot(s, j));
    for (int64_t j = 0; j < s->columns; j++) {
        double own = s->dead[s->order[j]] ? least : pivot(s, j);
        importance[s->order[j]] = (float)(own * own / (greatest * greatest));
    }
}

static ref_status fix_scales(solver *s, const float *weight, const ref_layout *layout,
                             const ref_codes *codes, const ref_float *scale_format, bool search,
                             ref_gptq_result *result) {
    find_importance(s, s->errors); /* no row needs these two arrays yet */
    for (int64_t c = 0; c < s->columns; c++)
        s->targets[c] = s->errors[c];
    return ref_quantize(&ref_float32, weight, layout, codes, scale_format,
                        search ? s->targets : NULL, result->scale, result->zero_point,
                        result->codes);
}

ref_status ref_gptq(const float *weight, const double *hessian, const ref_layout *layout,
                    const ref_codes *codes, const ref_float *scale_format, double damp,
                    bool act_order, bool static_groups, bool search_scales,
                    ref_gptq_result *result) {
    int64_t rows = layout->shape[0], n = layout->shape[1], group = layout->block[1];
    bool fixed = static_groups || search_scales || group >= n;
    solver s;
    ref_status status = begin(&s, hessian, rows, n, damp, act_order, 1, result);
    if (status == REF_OK && fixed)
        status = fix_scales(&s, weight, layout, codes, scale_format, search_scales, result);
    for (int64_t r = 0; status == REF_OK && r < rows; r++)
        status = solve_row(&s, weight, r, layout, codes, scale_format, fixed, result, &s.losses[r]);
    result->regrouped = status == REF_OK && act_order && !fixed;
    for (int64_t j = 0; result->regrouped && j < n; j++)
        result->group_index[s.order[j]] = (int32_t)(j / group);
    return finish(&s, rows, status, result);
}

/* A column's importance is what its error costs once the columns after the eight have moved. */
static ref_status choose_octet(solver *s, const ref_stored_grid *grid, const float *weight,
                               int64_t r, int64_t first) {
    float values[8], importance[8];
    dry_run(s, weight + r * s->columns, first, 8);
    for (int i = 0; i < 8; i++) {
        const float *entries = s->factor + (first + i) * s->columns + first;
        values[i] = (float)s->targets[i];
        if (!isfinite(values[i]))
            return REF_NOT_FINITE;
        importance[i] = 0x1p-60f;
        for (int j = i; j < 8 && !s->dead[s->order[first + i]]; j++)
            importance[i] += entries[j] * entries[j];
    }
    grid->choose_octet(grid->self, r * s->columns + s->order[first], values, importance);
    return REF_OK;
}

ref_status ref_gptq_onto(const float *weight, const double *hessian, int64_t rows, int64_t columns,
                         const ref_stored_grid *grid, double damp, bool act_order,
                         ref_gptq_result *result) {
    solver s;
    int run = grid->choose_octet ? 8 : 1;
    ref_status status = begin(&s, hessian, rows, columns, damp, act_order, run, result);
    if (status == REF_OK) {
        find_importance(&s, s.errors); /* which no row needs yet */
        status = grid->choose_scales(grid->self, s.errors);
    }
    for (int64_t r = 0; status == REF_OK && r < rows; r++) {
        const float *row = weight + r * columns;
        for (int64_t j = 0; status == REF_OK && j < columns; j++) {
            if (grid->choose_octet && j % run == 0)
                status = choose_octet(&s, grid, weight, r, j);
            float t = target(&s, row, j);
            if (!isfinite(t))
                status = REF_NOT_FINITE;
            else
                settle(&s, row, j, t, grid->put(grid->self, r * columns + s.order[j], t),
                       &s.losses[r]);
        }
    }
    return finish(&s, rows, status, result);
}
