"""A block format costs compile time only when it is used."""


def test_using_one_format_compiles_only_that_one(python, tmp_path):
    program = """
        import os, pathlib, numpy as np, nqk

        def print_kernels():
            print(len(list(pathlib.Path(os.environ["NQK_CACHE_DIR"]).rglob("*.bin"))))

        x = np.ones((4, 256), np.float32)
        print_kernels()
        q = nqk.quantize(x, "q8_0")
        print_kernels()
        nqk.dequantize(q)
        print_kernels()
        nqk.quantize(x[:1], "q8_0")
        print_kernels()
        for dtype in ("float16", "bfloat16", "float32", "float64"):
            nqk.quantize(x.astype(dtype), "iq4_nl")  # a search, which takes every type
        print_kernels()
    """
    assert python(program, NQK_CACHE_DIR=tmp_path).split() == ["0", "1", "2", "2", "3"]
