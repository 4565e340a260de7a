/* ggml's block formats. Their layouts and searches were designed by the authors of ggml, and the
 * order of every float32 operation is that of llama.cpp f5e6915c2, because the bytes depend on it.
 * Only the search for codewords is nqk's own.
 *
 * An encoder turns a block's values into its parts, and the format's fields place those in bytes.
 * cffi reads this file, so it holds declarations only. */
#ifndef NQK_BLOCKS_H
#define NQK_BLOCKS_H

#include "../reference.h"

enum { BLK_MAX_SIZE = 256, BLK_MAX_GROUPS = 16, BLK_MAX_GROUP = 32, BLK_MAX_FIELDS = 8 };
enum { BLK_MAX_WORDS = 64 };

/* formats.c */

typedef enum {
    BLK_SYMMETRIC,        /* unit * (code - middle) */
    BLK_OFFSET,           /* unit * code + offset_unit */
    BLK_TERNARY,          /* unit * (code - 1) */
    BLK_SYMMETRIC_GROUPS, /* unit * scale * (code - middle) */
    BLK_OFFSET_GROUPS,    /* unit * scale * code - offset_unit * offset */
    BLK_UNEVEN,           /* unit * level[code], or unit * scale * level[code] */
    BLK_BINARY,           /* unit * (2 * code - 1) */
    BLK_WORDS,            /* unit * (2 * scale + 1) * a word's level, whose flag is the code */
    BLK_MX,               /* 2^scale * float4[code] */
    BLK_NV                /* float8[scale] * float4[code] */
} blk_family;

typedef enum { BLK_CODES, BLK_SCALES, BLK_OFFSETS } blk_array;

/* `width` bits, from bit `low` up, of `count` integers of an array. Neighbours go to neighbouring
 * bytes; after `stripe` of them the same bytes are used again, higher up, until they are full. */
typedef struct {
    blk_array array;
    int first, count;
    int low, width;
    int byte, bit, stripe;
} blk_field;

/* The level counts that an offset search tries: the highest code plus first + step * k. */
typedef struct {
    float first, step;
    int count;
    bool absolute_error;
} blk_sweep;

/* What becomes of a group's scale that was rounded to a byte but is too wide for its field. */
typedef enum { BLK_CLIPS, BLK_SPILLS } blk_excess;

/* A flag makes a level negative, or in IQ1 shifts it down and not up. */
typedef enum { BLK_SIGNS, BLK_EVEN_SIGNS, BLK_SHIFT_OF_8, BLK_SHIFT_OF_32 } blk_flags;

typedef struct {
    int words, length;
    int value_count, values[8]; /* of which the words are made */
    float unit;
    blk_flags flags;
    float first_trial, trial_ratio;
    int trials;
} blk_codebook;

typedef struct {
    const char *name;
    blk_family family;
    int size, bytes, group;
    int code_bits, scale_bits;
    int unit_at, offset_unit_at; /* of the float16 values, in families that have them */
    blk_sweep sweep;             /* without importance */
    blk_excess weighted_excess;
    blk_field fields[BLK_MAX_FIELDS]; /* none where codes are packed in base 3 */
    blk_codebook book;
    const int8_t *grid; /* the words, which the caller puts in a copy of the format */
} blk_format;

/* NULL for an unknown name. */
const blk_format *blk_find_format(const char *name);

/* numbers.c */

typedef struct {
    const float *x;
    const float *importance; /* or NULL */
    float row_variance;
} blk_input;

extern const float blk_negligible;
extern const float blk_uneven_levels[16];
extern const float blk_doubled_float4[16];

int blk_nearest(float value);
int blk_clip(int value, int lowest, int highest);
int blk_low_byte(int value);
int blk_signed_byte(int value);
/* Signed integers are stored from the lowest up, but whole bytes in two's complement. */
int blk_stored(int value, int bits);
int blk_signed(int stored, int bits);
float blk_reciprocal(float value);
/* The first value of the greatest magnitude; +0 if all are zero. */
float blk_peak(const float *x, int count);
/* The first of the least values, and of the greatest. */
float blk_least(const float *x, int count);
float blk_greatest(const float *x, int count);
float blk_sum(const float *x, int count);
float blk_sum_of_squares(const float *x, int64_t count);
/* importance * sqrt(variance + x^2), for a whole block. */
void blk_weigh(const blk_format *format, const blk_input *in, float variance, float *weight);

/* search_*.c. Each fills in stored codes and returns the scale. */

typedef struct {
    const float *x, *weight;
    int count;
} blk_group;

float blk_sweep_symmetric(blk_group group, int bits, int *codes);
float blk_descend_symmetric(blk_group group, int bits, int *codes);
float blk_descend_unsigned(blk_group group, int bits, int *codes);
float blk_sweep_offset(blk_group group, int bits, blk_sweep sweep, int *codes, float *offset);
extern const blk_sweep blk_fine_sweep;

/* encode_*.c */

/* All zero to begin with. The units are rounded to float16 when they are stored. */
typedef struct {
    float unit, offset_unit;
    int codes[BLK_MAX_SIZE], scales[BLK_MAX_GROUPS], offsets[BLK_MAX_GROUPS];
    int words[BLK_MAX_WORDS];
} blk_parts;

void blk_encode_symmetric(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_offset(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_ternary(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_binary(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_words(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_symmetric_groups(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_offset_groups(const blk_format *format, const blk_input *in, blk_parts *parts);
void blk_encode_uneven(const blk_format *format, const blk_input *in, blk_parts *parts);
int blk_uneven_code(float value);
void blk_encode_float4(const blk_format *format, const blk_input *in, blk_parts *parts);
/* Half of the scale that a byte stands for, to go with blk_doubled_float4. */
float blk_float4_step(const blk_format *format, int scale);

/* search_words.c */

/* Of weight * level * x, and of weight * level^2. */
typedef struct {
    float product, square;
} blk_sums;

bool blk_is_shifted(const blk_format *format);
int blk_word_level(const blk_format *format, const blk_parts *parts, int i);
float blk_word_step(const blk_format *format, const blk_parts *parts, int i);
/* Sets the words and flags from element `first` on. A lone octet of IQ1_S keeps its shift. */
blk_sums blk_search_words(const blk_format *format, blk_group group, int first, float scale,
                          bool is_last, blk_parts *parts);

/* word_bytes.c. The unit is the bits of a float16. */

void blk_pack_words(const blk_format *format, blk_parts *parts, int unit, uint8_t *bytes);
int blk_unpack_words(const blk_format *format, const uint8_t *bytes, blk_parts *parts);

/* bytes.c */

float blk_to_half(float value);
void blk_pack(const blk_format *format, blk_parts *parts, uint8_t *bytes);
void blk_unpack(const blk_format *format, const uint8_t *bytes, blk_parts *parts);

/* tensors.c. `importance` has one value for each column, or is NULL. */

ref_status blk_quantize(const blk_format *format, const float *x, int64_t rows, int64_t columns,
                        const float *importance, uint8_t *bytes);
void blk_dequantize(const blk_format *format, const uint8_t *bytes, int64_t blocks, float *out);
float blk_restore(const blk_format *format, const blk_parts *parts, int i);

/* gptq.c. `solved` gets the values that the solver used. */

ref_status blk_gptq(const blk_format *format, const float *weight, const double *hessian,
                    int64_t rows, int64_t columns, double damp, bool act_order, uint8_t *bytes,
                    float *solved, ref_gptq_result *result);

#endif
