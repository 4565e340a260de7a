/* The bytes of IQ1, IQ2 and IQ3, each as one stream of bits. One walk both packs and unpacks. */
#include <stddef.h>
#include <string.h>

#include "blocks.h"

typedef struct {
    const uint8_t *from; /* NULL while packing */
    uint8_t *to;
    int at;
} stream;

/* `width` bits, from bit `low` up, of each of `count` integers. */
static void move(stream *s, int *values, int count, int low, int width) {
    for (int *value = values; value < values + count; value++)
        for (int bit = low; bit < low + width; bit++, s->at++)
            if (s->from)
                *value |= (s->from[s->at / 8] >> s->at % 8 & 1) << bit;
            else
                s->to[s->at / 8] |= (*value >> bit & 1) << s->at % 8;
}

/* The eighth sign of an octet makes the count even. */
static void even_signs(stream *s, int *flags, int octets) {
    for (; octets--; flags += 8) {
        move(s, flags, 7, 0, 1);
        flags[7] = flags[0] ^ flags[1] ^ flags[2] ^ flags[3] ^ flags[4] ^ flags[5] ^ flags[6];
    }
}

static void shared_flag(stream *s, int *flags, int count) {
    move(s, flags, 1, 0, 1);
    for (int i = 1; i < count; i++)
        flags[i] = flags[0];
}

static void walk_iq1_m(stream *s, blk_parts *p, int *unit) {
    move(s, p->words, 32, 0, 8);
    for (int octet = 0; octet < 32; octet++) {
        move(s, p->words + octet, 1, 8, 3);
        shared_flag(s, p->codes + 8 * octet, 8);
    }
    for (int quarter = 0; quarter < 4; quarter++) {
        move(s, p->scales + 4 * quarter, 4, 0, 3);
        move(s, unit, 1, 4 * quarter, 4);
    }
}

static void walk(const char *name, stream *s, blk_parts *p, int *unit) {
    if (strcmp(name, "iq1_m") == 0) {
        walk_iq1_m(s, p, unit);
        return;
    }
    move(s, unit, 1, 0, 16);
    if (strcmp(name, "iq1_s") == 0) {
        move(s, p->words, 32, 0, 8);
        for (int g = 0; g < 8; g++) {
            move(s, p->words + 4 * g, 4, 8, 3);
            move(s, p->scales + g, 1, 0, 3);
            shared_flag(s, p->codes + 32 * g, 32);
        }
    } else if (strcmp(name, "iq2_xxs") == 0) {
        for (int g = 0; g < 8; g++) {
            move(s, p->words + 4 * g, 4, 0, 8);
            even_signs(s, p->codes + 32 * g, 4);
            move(s, p->scales + g, 1, 0, 4);
        }
    } else if (strcmp(name, "iq2_xs") == 0) {
        for (int octet = 0; octet < 32; octet++) {
            move(s, p->words + octet, 1, 0, 9);
            even_signs(s, p->codes + 8 * octet, 1);
        }
        move(s, p->scales, 16, 0, 4);
    } else if (strcmp(name, "iq2_s") == 0) {
        move(s, p->words, 32, 0, 8);
        move(s, p->codes, 256, 0, 1);
        move(s, p->words, 32, 8, 2);
        move(s, p->scales, 16, 0, 4);
    } else if (strcmp(name, "iq3_xxs") == 0) {
        move(s, p->words, 64, 0, 8);
        for (int g = 0; g < 8; g++) {
            even_signs(s, p->codes + 32 * g, 4);
            move(s, p->scales + g, 1, 0, 4);
        }
    } else {
        move(s, p->words, 64, 0, 8);
        move(s, p->words, 64, 8, 1);
        move(s, p->codes, 256, 0, 1);
        move(s, p->scales, 8, 0, 4);
    }
}

void blk_pack_words(const blk_format *format, blk_parts *parts, int unit, uint8_t *bytes) {
    walk(format->name, &(stream){NULL, bytes, 0}, parts, &unit);
}

int blk_unpack_words(const blk_format *format, const uint8_t *bytes, blk_parts *parts) {
    int unit = 0;
    walk(format->name, &(stream){bytes, NULL, 0}, parts, &unit);
    return unit;
}
