/* Codes as a stream of bits, low bits first, moved one bit at a time. */
#include "reference.h"

void ref_pack_bits(const int32_t *codes, int64_t count, int bits, uint8_t *data) {
    for (int64_t position = 0; position < count * bits; position++) {
        uint32_t bit = (uint32_t)codes[position / bits] >> position % bits & 1;
        if (position % 8 == 0)
            data[position / 8] = 0;
        data[position / 8] |= (uint8_t)(bit << position % 8);
    }
}

void ref_unpack_bits(const uint8_t *data, int64_t count, int bits, bool is_signed, int32_t *codes) {
    for (int64_t i = 0; i < count; i++) {
        codes[i] = 0;
        for (int place = 0; place < bits; place++) {
            int64_t position = i * bits + place;
            int32_t worth = INT32_C(1) << place;
            if (data[position / 8] >> position % 8 & 1)
                codes[i] += is_signed && place == bits - 1 ? -worth : worth;
        }
    }
}
