"""ggml's block formats, with the arithmetic of llama.cpp f5e6915c2 in its order of operations.

Kernels take 16 blocks at a time, one in each lane, so a search reads like its scalar form. A *tile*
has a row of 16 lanes for each element of a block. A search turns a tile into *fields* (codes and
scales, a row for each), and a format's layout moves those to their bits.
"""
