/* The traits of each format. */
#include <string.h>

#include "blocks.h"

#define CODES(count, low, width, byte, stripe) {BLK_CODES, 0, count, low, width, byte, 0, stripe}
#define SCALES(count, low, width, byte, stripe) {BLK_SCALES, 0, count, low, width, byte, 0, stripe}
/* Eight 6-bit integers: four whole, and four split between the spare bits and a nibble. */
#define SIX_BITS(array, byte, nibble)                                                              \
    {array, 0, 4, 0, 6, byte, 0, 4}, {array, 4, 4, 4, 2, byte, 6, 4},                              \
        {array, 4, 4, 0, 4, 12, nibble, 4}
#define SHAPE(name_, family_, size_, bytes_, group_, code_bits_, scale_bits_)                      \
    .name = name_, .family = family_, .size = size_, .bytes = bytes_, .group = group_,             \
    .code_bits = code_bits_, .scale_bits = scale_bits_

static const blk_format formats[] = {
    {SHAPE("q4_0", BLK_SYMMETRIC, 32, 18, 32, 4, 0), .fields = {CODES(32, 0, 4, 2, 16)}},
    {SHAPE("q5_0", BLK_SYMMETRIC, 32, 22, 32, 5, 0),
     .fields = {CODES(32, 4, 1, 2, 1), CODES(32, 0, 4, 6, 16)}},
    {SHAPE("q8_0", BLK_SYMMETRIC, 32, 34, 32, 8, 0), .fields = {CODES(32, 0, 8, 2, 1)}},

    {SHAPE("q4_1", BLK_OFFSET, 32, 20, 32, 4, 0), .offset_unit_at = 2,
     .fields = {CODES(32, 0, 4, 4, 16)}},
    {SHAPE("q5_1", BLK_OFFSET, 32, 24, 32, 5, 0), .offset_unit_at = 2,
     .fields = {CODES(32, 4, 1, 4, 1), CODES(32, 0, 4, 8, 16)}},

    {SHAPE("q2_0", BLK_TERNARY, 64, 18, 64, 2, 0), .fields = {CODES(64, 0, 2, 2, 1)}},
    {SHAPE("tq1_0", BLK_TERNARY, 256, 54, 256, 2, 0), .unit_at = 52},
    {SHAPE("tq2_0", BLK_TERNARY, 256, 66, 256, 2, 0), .unit_at = 64,
     .fields = {CODES(256, 0, 2, 0, 32)}},

    {SHAPE("q3_k", BLK_SYMMETRIC_GROUPS, 256, 110, 16, 3, 6), .unit_at = 108,
     .fields = {CODES(256, 2, 1, 0, 32), CODES(256, 0, 2, 32, 32), SCALES(16, 0, 4, 96, 8),
                SCALES(16, 4, 2, 104, 4)}},
    {SHAPE("q6_k", BLK_SYMMETRIC_GROUPS, 256, 210, 16, 6, 8), .unit_at = 208,
     .fields = {CODES(256, 0, 4, 0, 64), CODES(256, 4, 2, 128, 32), SCALES(16, 0, 8, 192, 1)}},

    {SHAPE("q2_k", BLK_OFFSET_GROUPS, 256, 84, 16, 2, 4), .unit_at = 80, .offset_unit_at = 82,
     .sweep = {-0.5f, 0.1f, 16, true}, .weighted_excess = BLK_SPILLS,
     .fields = {SCALES(16, 0, 4, 0, 16), {BLK_OFFSETS, 0, 16, 0, 4, 0, 4, 16},
                CODES(256, 0, 2, 16, 32)}},
    {SHAPE("q4_k", BLK_OFFSET_GROUPS, 256, 144, 32, 4, 6), .offset_unit_at = 2,
     .sweep = {-1.0f, 0.1f, 21, false}, .weighted_excess = BLK_SPILLS,
     .fields = {SIX_BITS(BLK_SCALES, 4, 0), SIX_BITS(BLK_OFFSETS, 8, 4), CODES(256, 0, 4, 16, 32)}},
    {SHAPE("q5_k", BLK_OFFSET_GROUPS, 256, 176, 32, 5, 6), .offset_unit_at = 2,
     .sweep = {-0.5f, 0.1f, 16, false}, .weighted_excess = BLK_CLIPS,
     .fields = {SIX_BITS(BLK_SCALES, 4, 0), SIX_BITS(BLK_OFFSETS, 8, 4), CODES(256, 4, 1, 16, 32),
                CODES(256, 0, 4, 48, 32)}},

    {SHAPE("iq4_nl", BLK_UNEVEN, 32, 18, 32, 4, 0), .fields = {CODES(32, 0, 4, 2, 16)}},
    {SHAPE("iq4_xs", BLK_UNEVEN, 256, 136, 32, 4, 6),
     .fields = {SCALES(8, 4, 2, 2, 1), SCALES(8, 0, 4, 4, 1), CODES(256, 0, 4, 8, 16)}},

    {SHAPE("q1_0", BLK_BINARY, 128, 18, 128, 1, 0), .fields = {CODES(128, 0, 1, 2, 1)}},

    {SHAPE("iq1_s", BLK_WORDS, 256, 50, 32, 1, 3),
     .book = {2048, 8, 3, {-1, 0, 1}, 0.125f, BLK_SHIFT_OF_32, 0.08f, 1.25f, 3}},
    {SHAPE("iq1_m", BLK_WORDS, 256, 56, 16, 1, 3),
     .book = {2048, 8, 3, {-1, 0, 1}, 0.125f, BLK_SHIFT_OF_8, 0.088f, 1.25f, 3}},
    {SHAPE("iq2_xxs", BLK_WORDS, 256, 66, 32, 1, 4),
     .book = {256, 8, 3, {8, 25, 43}, 0.125f, BLK_EVEN_SIGNS, 0.024f, 1.17f, 4}},
    {SHAPE("iq2_xs", BLK_WORDS, 256, 74, 16, 1, 4),
     .book = {512, 8, 3, {8, 25, 43}, 0.125f, BLK_EVEN_SIGNS, 0.023f, 1.15f, 5}},
    {SHAPE("iq2_s", BLK_WORDS, 256, 82, 16, 1, 4),
     .book = {1024, 8, 3, {8, 25, 43}, 0.125f, BLK_SIGNS, 0.0235f, 1.15f, 5}},
    {SHAPE("iq3_xxs", BLK_WORDS, 256, 98, 32, 1, 4),
     .book = {256, 4, 8, {4, 12, 20, 28, 36, 44, 52, 62}, 0.25f, BLK_EVEN_SIGNS, 0.019f, 1.12f, 7}},
    {SHAPE("iq3_s", BLK_WORDS, 256, 110, 32, 1, 4),
     .book = {512, 4, 8, {1, 3, 5, 7, 9, 11, 13, 15}, 1, BLK_SIGNS, 0.081f, 1.13f, 6}},

    {SHAPE("mxfp4", BLK_MX, 32, 17, 32, 4, 8),
     .fields = {SCALES(1, 0, 8, 0, 1), CODES(32, 0, 4, 1, 16)}},
    {SHAPE("nvfp4", BLK_NV, 64, 36, 16, 4, 8),
     .fields = {SCALES(4, 0, 8, 0, 1), CODES(64, 0, 4, 4, 8)}},
};

const blk_format *blk_find_format(const char *name) {
    for (size_t i = 0; i < sizeof formats / sizeof *formats; i++)
        if (strcmp(formats[i].name, name) == 0)
            return &formats[i];
    return NULL;
}
