/* docs/numerics.md as scalar C11. Build with -ffp-contract=off, on IEEE 754 arithmetic.
 *
 * Arrays are dense and in C order. A float array is a `void *` beside its format, and every code
 * is an int32_t: an integer, or a minifloat's bits. cffi reads this file, so it holds declarations
 * only. */
#ifndef NQK_REFERENCE_H
#define NQK_REFERENCE_H

#include <stdbool.h>
#include <stdint.h>

typedef enum {
    REF_OK,
    REF_NOT_FINITE,
    REF_SCALE_TOO_LARGE,
    REF_VALUE_TOO_LARGE,
    REF_INDEFINITE,
    REF_NO_MEMORY
} ref_status;

/* random.c */

uint64_t ref_mix64(uint64_t z);
uint32_t ref_mix32(uint32_t h);
uint32_t ref_random(uint64_t seed, uint64_t index);

/* rounding.c */

typedef enum {
    REF_HALF_EVEN,
    REF_HALF_AWAY,
    REF_HALF_UP,
    REF_TOWARD_ZERO,
    REF_FLOOR,
    REF_CEIL,
    REF_STOCHASTIC
} ref_mode;

/* `draw` is read by REF_STOCHASTIC alone. */
double ref_round_to_integer(double value, ref_mode mode, uint32_t draw);

/* floats.c */

/* Which codes are not finite numbers. */
typedef enum {
    REF_IEEE,             /* the top exponent: infinity, then the NaNs */
    REF_NAN_AT_TOP,       /* the top magnitude */
    REF_NAN_AT_SIGN_ONLY, /* the code that would be -0 */
    REF_ALL_FINITE
} ref_specials;

typedef struct {
    int exponent_bits;
    int mantissa_bits;
    int bias;
    ref_specials specials;
    const float *levels; /* unless NULL, a code is its place among these 16 rising levels */
} ref_float;

extern const ref_float ref_float32;

int ref_width(const ref_float *format);
double ref_largest(const ref_float *format);
uint64_t ref_load_bits(const ref_float *format, const void *array, int64_t index);
void ref_store_bits(const ref_float *format, void *array, int64_t index, uint64_t bits);
double ref_decode(const ref_float *format, uint64_t bits);
/* `value` is not a NaN. */
uint64_t ref_encode(const ref_float *format, double value, ref_mode mode, uint32_t draw,
                    bool saturate);
/* `to` has a NaN. */
uint64_t ref_convert_nan(const ref_float *from, uint64_t bits, const ref_float *to, bool quiet);
double ref_load(const ref_float *format, const void *array, int64_t index);
/* Rounds to nearest even. `value` is not a NaN. */
void ref_store(const ref_float *format, void *array, int64_t index, double value, bool saturate);

/* rounding.c and cast.c, on arrays. `first` is the index that x[0] has in the whole tensor. */

void ref_round(const ref_float *format, const void *x, int64_t count, ref_mode mode,
               uint64_t seed, uint64_t first, void *out);
ref_status ref_cast(const ref_float *from, const void *x, int64_t count, const ref_float *to,
                    ref_mode mode, bool saturate, uint64_t seed, uint64_t first, void *out);

/* activations.c. With no `scale_format`, the scale is a float32: the reciprocal of its inverse. */

void ref_round_activations(const float *x, int64_t count, int size, const ref_float *scale_format,
                           float *out);

/* layout.c */

typedef struct {
    int rank;
    const int64_t *shape;
    const int64_t *block; /* a positive size for each axis */
} ref_layout;

int64_t ref_element_count(const ref_layout *layout);
int64_t ref_block_count(const ref_layout *layout);
int64_t ref_column_of(const ref_layout *layout, int64_t element);
/* `group_index`, unless NULL, gives each column's block along the last axis. */
int64_t ref_block_of(const ref_layout *layout, const int32_t *group_index, int64_t element);
/* The block's element number `position` in C order, or -1 past its last. */
int64_t ref_element_of(const ref_layout *layout, int64_t block, int64_t position);

/* affine_scale.c */

typedef struct {
    int bits;
    bool is_signed;
    bool symmetric;
    /* NULL for integers. Otherwise the codes are signed and symmetric, and the rest is read. */
    const ref_float *minifloat;
    bool saturate;
    bool adds_zero_point;
} ref_codes;

typedef struct {
    double low;
    double high;
} ref_range;

typedef struct {
    double scale;
    int32_t zero_point;
} ref_grid;

int32_t ref_lowest(const ref_codes *codes);
int32_t ref_highest(const ref_codes *codes);
ref_range ref_range_of(const double *values, int64_t count);
bool ref_is_exact_block(const ref_float *scale_format, const double *values, int64_t count);
ref_status ref_grid_of_range(const ref_codes *codes, const ref_float *scale_format,
                             ref_range range, ref_grid *grid);
ref_status ref_grid_of_block(const ref_codes *codes, const ref_float *scale_format,
                             const double *values, int64_t count, ref_grid *grid);

/* affine.c. `wide` makes the working type float64; otherwise it is float32. */

int32_t ref_code_of(const ref_codes *codes, ref_grid grid, double value, bool wide);
/* `minifloat` is NULL for integer codes. */
double ref_restore(const ref_float *minifloat, ref_grid grid, int32_t code, bool wide);
/* `importance` is NULL, or one weight for each column. */
ref_status ref_quantize(const ref_float *format, const void *x, const ref_layout *layout,
                        const ref_codes *codes, const ref_float *scale_format,
                        const double *importance, void *scale, int32_t *zero_point, int32_t *out);
ref_status ref_affine_encode(const ref_float *format, const void *x, const ref_layout *layout,
                             const ref_codes *codes, const ref_float *scale_format,
                             const void *scale, const int32_t *zero_point, int32_t *out);
/* With `clamp` this is dequantize; without, it overflows as dequantize_linear does. */
ref_status ref_affine_decode(const int32_t *codes, const ref_float *minifloat,
                             const ref_layout *layout, const int32_t *group_index,
                             const ref_float *scale_format, const void *scale,
                             const int32_t *zero_point, const ref_float *format, bool clamp,
                             void *out);

/* affine_search.c. `weights` has one entry for each value, and the values' own range must fit. */

ref_grid ref_search_grid(const ref_codes *codes, const ref_float *scale_format,
                         const double *values, const double *weights, int64_t count, bool wide);

/* normal_floats.c. `ref_nf4` stands where a minifloat may. */

const ref_float *ref_nf4(void);
int32_t ref_nf4_code(double value, double scale, bool wide);

/* microscaling.c. A `global_scale` of 0 asks for MX, and any other for NVFP4. */

uint8_t ref_to_exponent(double value, ref_mode mode, bool saturate);
float ref_from_exponent(uint8_t code);
float ref_global_scale(const float *x, int64_t count);
ref_status ref_microscale(const float *x, const ref_layout *layout, const ref_float *element,
                          float global_scale, uint8_t *scales, int32_t *codes);

/* packing.c */

void ref_pack_bits(const int32_t *codes, int64_t count, int bits, uint8_t *data);
void ref_unpack_bits(const uint8_t *data, int64_t count, int bits, bool is_signed, int32_t *codes);

/* hessian.c */

void ref_hessian_add(float *hessian, int64_t columns, const float *x, int64_t samples);

/* cholesky.c. Replaces the upper triangle of A by R, where A = R R'; false if a pivot fails. */

bool ref_cholesky(float *matrix, int64_t size);
/* Replaces the row `x` by x R^-1, or by x R'^-1 if `is_transposed`. */
void ref_substitute(const float *factor, int64_t size, bool is_transposed, float *x);

/* products.c. `out` is left right', and both have rows of `terms` values. */

void ref_product(const float *left, int64_t rows, const float *right, int64_t columns,
                 int64_t terms, float *out);

/* exact_sum.c. The exact sum, rounded once; 0 if it is negative. */

double ref_exact_sum_or_zero(const double *terms, int64_t count);

/* gptq.c */

typedef struct {
    int32_t *codes;
    void *scale;
    int32_t *zero_point;
    int32_t *group_index; /* written only if `regrouped` */
    bool regrouped;
    double loss;
    double damp;
    int64_t dead_columns;
} ref_gptq_result;

/* `layout` has rank 2. Blocks that cut the columns are one row high, unless `static_groups`. */
ref_status ref_gptq(const float *weight, const double *hessian, const ref_layout *layout,
                    const ref_codes *codes, const ref_float *scale_format, double damp,
                    bool act_order, bool static_groups, bool search_scales,
                    ref_gptq_result *result);

/* A grid that keeps its own scales and codes. `put` codes an element and returns its value. */
typedef struct {
    void *self;
    ref_status (*choose_scales)(void *self, const float *importance);
    float (*put)(void *self, int64_t index, float value);
    /* If not NULL, it codes eight neighbours at once, and `put` only returns their values. */
    void (*choose_octet)(void *self, int64_t index, const float *values, const float *importance);
} ref_stored_grid;

/* Fills only the result's loss, damp and dead_columns. */
ref_status ref_gptq_onto(const float *weight, const double *hessian, int64_t rows, int64_t columns,
                         const ref_stored_grid *grid, double damp, bool act_order,
                         ref_gptq_result *result);

#endif
