"""Small GGUF models and importance matrices, written by the gguf package and not by nqk."""

import struct

import gguf
import ml_dtypes
import numpy as np

Type = gguf.GGMLQuantizationType
_FIRST_TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]


def llama_shapes(
    layers=2, width=256, hidden=512, heads=4, kv_heads=2, experts=0, vocabulary=288, tied=False
):
    """Each tensor's name and shape, in an order that is not the sorted one."""
    shapes = {"token_embd.weight": (vocabulary, width)}
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    for layer in range(layers):
        parts = {
            "attn_norm": (width,),
            "attn_q": (width, width),
            "attn_k": (width // heads * kv_heads, width),
            "attn_v": (width // heads * kv_heads, width),
            "attn_output": (width, width),
            "ffn_norm": (width,),
            f"ffn_gate{suffix}": (*stack, hidden, width),
            f"ffn_up{suffix}": (*stack, hidden, width),
            f"ffn_down{suffix}": (*stack, width, hidden),
        } | ({"ffn_gate_inp": (experts, width)} if experts else {})
        shapes |= {f"blk.{layer}.{part}.weight": shape for part, shape in parts.items()}
    shapes["output_norm.weight"] = (width,)
    return shapes if tied else shapes | {"output.weight": (vocabulary, width)}


def describe_llama(
    writer, layers=2, width=256, hidden=512, heads=4, kv_heads=2, experts=0, vocabulary=288,
    context=256, **_,
):  # fmt: skip
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    words = [f"\u2581w{number}" for number in range(vocabulary - len(_FIRST_TOKENS))]
    kinds = gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(_FIRST_TOKENS + words)
    writer.add_token_scores([0.0] * vocabulary)
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, *[kinds.NORMAL] * len(words)]
    )


def weights(shape, dtype=ml_dtypes.bfloat16, seed=0):
    """A matrix in `dtype`, or a float32 vector."""
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return (values / 16).astype(dtype) if len(shape) > 1 else 1 + values / 16


def save(path, tensors, describe=None, architecture="llama", **options):
    """A tensor is an array, or its bytes and their type. `describe` is given the writer."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    if describe:
        describe(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        if data.dtype == ml_dtypes.bfloat16:
            data, kind = data.view(np.uint8), Type.BF16
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_llama(path, dtype=ml_dtypes.bfloat16, replaced=None, split=0, **sizes):
    """A model that llama.cpp runs. `split` is the most tensors in one file."""
    shapes = llama_shapes(**sizes).items()
    tensors = {name: weights(shape, dtype, seed) for seed, (name, shape) in enumerate(shapes)}
    return save(
        path,
        tensors | (replaced or {}),
        lambda writer: describe_llama(writer, **sizes),
        split_max_tensors=split,
    )


def save_hollow(path, shapes, describe, architecture="llama"):
    """Float16 zeros in a sparse file, which takes no time to write and no room."""
    writer = gguf.GGUFWriter(path, architecture)
    describe(writer)
    room = 32
    for name, shape in shapes.items():
        nbytes = 2 * int(np.prod(shape))
        writer.add_tensor_info(name, shape, np.dtype(np.float16), nbytes)
        room += nbytes + 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + room)
    return path


def importance_sums(shapes):
    """For each matrix of a layer: a row of sums for each expert."""
    random = np.random.default_rng(1)
    return {
        name: random.lognormal(3, 1, (*(shape[:-2] or (1,)), shape[-1])).astype(np.float32)
        for name, shape in shapes.items()
        if name.startswith("blk.") and len(shape) > 1
    }


def save_imatrix(path, sums):
    """As llama-imatrix writes it. Each tensor's second expert was never reached."""

    def describe(writer):
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", ["prose.txt", "code.txt"])
        writer.add_uint32("imatrix.chunk_count", 3)
        writer.add_uint32("imatrix.chunk_size", 64)

    tensors = {}
    for name, rows in sums.items():
        counts = np.arange(191, 191 + len(rows), dtype=np.float32)[:, None]
        counts[1:2] = 0
        tensors |= {f"{name}.in_sum2": rows, f"{name}.counts": counts}
    return save(path, tensors, describe)


def save_old_imatrix(path, sums, trailer=True):
    """The .dat format. Its first version ended after the entries."""

    def text(value):
        return struct.pack("<i", len(value)) + value.encode()

    parts = [struct.pack("<i", len(sums))]
    for name, rows in sums.items():
        parts += [text(name), struct.pack("<ii", 7, rows.size), rows.tobytes()]
    if trailer:
        parts += [struct.pack("<i", 7), text("prose.txt")]
    path.write_bytes(b"".join(parts))
    return path
