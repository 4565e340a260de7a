"""A counter-based generator: an element's random bits depend on the seed and its index alone."""

import numpy as np

from nqk._runtime.arithmetic import bits_of, convert
from nqk._runtime.jit import inline
from nqk._runtime.lanes import lane_numbers
from nqk._runtime.vector import Vector


@inline
def _mix64(word: np.uint64) -> np.uint64:
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inline
def _mix32(words: Vector) -> Vector:
    words = (words ^ (words >> 16)) * 0x85EBCA6B
    words = (words ^ (words >> 13)) * 0xC2B2AE35
    return words ^ (words >> 16)


@inline
def random_words(seed: int, at: int, like: Vector) -> Vector:
    """32 bits for each lane of `like`, whose first element `at` is a multiple of its length."""
    key = _mix64(np.uint64(seed) + np.uint64((at >> 32) + 1) * np.uint64(0x9E3779B97F4A7C15))
    indices = lane_numbers(convert(bits_of(like), np.uint32)) + at
    return _mix32(_mix32(indices ^ key) + (key >> np.uint64(32)))
