/* The stateless generator behind stochastic rounding. */
#include "reference.h"

/* The output function of SplitMix64 (Steele, Lea and Flood). */
uint64_t ref_mix64(uint64_t z) {
    z = (z ^ (z >> 30)) * UINT64_C(0xBF58476D1CE4E5B9);
    z = (z ^ (z >> 27)) * UINT64_C(0x94D049BB133111EB);
    return z ^ (z >> 31);
}

/* The finalizer of MurmurHash3 (Appleby). */
uint32_t ref_mix32(uint32_t h) {
    h = (h ^ (h >> 16)) * UINT32_C(0x85EBCA6B);
    h = (h ^ (h >> 13)) * UINT32_C(0xC2B2AE35);
    return h ^ (h >> 16);
}

uint32_t ref_random(uint64_t seed, uint64_t index) {
    uint64_t key = ref_mix64(seed + ((index >> 32) + 1) * UINT64_C(0x9E3779B97F4A7C15));
    return ref_mix32(ref_mix32((uint32_t)index ^ (uint32_t)key) + (uint32_t)(key >> 32));
}
