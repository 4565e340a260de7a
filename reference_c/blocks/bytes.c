/* Between a block's parts and its bytes. */
#include <math.h>
#include <string.h>

#include "blocks.h"

static const ref_float half = {.exponent_bits = 5, .mantissa_bits = 10, .bias = 15};

static void store_half(float value, uint8_t *bytes) {
    uint64_t bits = ref_encode(&half, value, REF_HALF_EVEN, 0, false);
    bytes[0] = (uint8_t)bits;
    bytes[1] = (uint8_t)(bits >> 8);
}

static float load_half(const uint8_t *bytes) {
    return (float)ref_decode(&half, bytes[0] + 256u * bytes[1]);
}

float blk_to_half(float value) {
    uint8_t bytes[2];
    store_half(isnan(value) ? INFINITY : value, bytes);
    return load_half(bytes);
}

static bool has_unit(const blk_format *format) {
    return format->family != BLK_MX && format->family != BLK_NV;
}

static bool has_offset_unit(const blk_format *format) {
    return format->family == BLK_OFFSET || format->family == BLK_OFFSET_GROUPS;
}

static int *integers_of(const blk_field *field, blk_parts *parts) {
    int *arrays[] = {parts->codes, parts->scales, parts->offsets};
    return arrays[field->array] + field->first;
}

/* Counted in bits from the start of the block. */
static int position(const blk_field *field, int i) {
    int per_byte = 8 / field->width, pass = i / field->stripe;
    int byte = field->byte + pass / per_byte * field->stripe + i % field->stripe;
    return 8 * byte + field->bit + pass % per_byte * field->width;
}

/* A byte of TQ1_0 is a fraction of 256 whose base-3 digits are codes, `stripe` apart. */
typedef struct {
    int first, stripe, digits;
} ternary_run;

static ternary_run run_of(int byte) {
    if (byte < 32)
        return (ternary_run){byte, 32, 5};
    return byte < 48 ? (ternary_run){160 + byte - 32, 16, 5} : (ternary_run){240 + byte - 48, 4, 4};
}

static void pack_base_3(const int *codes, int count, uint8_t *bytes) {
    for (int byte = 0; byte < count; byte++) {
        ternary_run run = run_of(byte);
        int number = 0;
        for (int digit = 0; digit < 5; digit++)
            number = 3 * number + (digit < run.digits ? codes[run.first + digit * run.stripe] : 0);
        bytes[byte] = (uint8_t)ceil(number * 256 / 243.0);
    }
}

static void unpack_base_3(const uint8_t *bytes, int count, int *codes) {
    for (int byte = 0; byte < count; byte++) {
        ternary_run run = run_of(byte);
        for (int digit = 0, rest = bytes[byte]; digit < run.digits; digit++, rest = 3 * rest % 256)
            codes[run.first + digit * run.stripe] = 3 * rest / 256;
    }
}

void blk_pack(const blk_format *format, blk_parts *parts, uint8_t *bytes) {
    memset(bytes, 0, format->bytes);
    if (format->family == BLK_WORDS) {
        int unit = (int)ref_encode(&half, parts->unit, REF_HALF_EVEN, 0, false);
        blk_pack_words(format, parts, unit, bytes);
        return;
    }
    if (has_unit(format))
        store_half(parts->unit, bytes + format->unit_at);
    if (has_offset_unit(format))
        store_half(parts->offset_unit, bytes + format->offset_unit_at);
    if (format->fields[0].count == 0)
        pack_base_3(parts->codes, format->unit_at, bytes);
    for (const blk_field *field = format->fields; field < format->fields + BLK_MAX_FIELDS; field++)
        for (int i = 0; i < field->count; i++) {
            int piece = (integers_of(field, parts)[i] >> field->low) % (1 << field->width);
            bytes[position(field, i) / 8] |= piece << position(field, i) % 8;
        }
}

void blk_unpack(const blk_format *format, const uint8_t *bytes, blk_parts *parts) {
    *parts = (blk_parts){0};
    if (format->family == BLK_WORDS) {
        parts->unit = (float)ref_decode(&half, blk_unpack_words(format, bytes, parts));
        return;
    }
    if (has_unit(format))
        parts->unit = load_half(bytes + format->unit_at);
    if (has_offset_unit(format))
        parts->offset_unit = load_half(bytes + format->offset_unit_at);
    if (format->fields[0].count == 0)
        unpack_base_3(bytes, format->unit_at, parts->codes);
    for (const blk_field *field = format->fields; field < format->fields + BLK_MAX_FIELDS; field++)
        for (int i = 0; i < field->count; i++) {
            int piece = bytes[position(field, i) / 8] >> position(field, i) % 8;
            integers_of(field, parts)[i] |= piece % (1 << field->width) << field->low;
        }
}
