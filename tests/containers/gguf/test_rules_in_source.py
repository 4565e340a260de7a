"""Every architecture and tensor name in llama.cpp's rules, against its library's own answers.

llama-quantize needs each architecture's settings to start. The library's hooks for tests do not.
"""

import re

import cffi
import pytest

import nqk
from devtools import gguf_models as models
from devtools.llama_cpp import in_checkout, library_path, type_name, type_number
from nqk._containers.gguf.architectures import NEEDED_BIASES
from nqk._containers.gguf.presets import FILE_TYPES, PRESETS
from nqk._containers.gguf.roles import AT_8_BITS_IN_ARCHITECTURE, KEPT_IN_ARCHITECTURE

pytestmark = pytest.mark.llama_cpp

# From src/llama-ext.h, whose names are C++'s.
NEW_MODEL = "_Z31llama_quant_model_from_metadataPK22llama_quant_model_desc"
NEW_STATE = "_Z16llama_quant_initPK11llama_modelPK27llama_model_quantize_params"
CHOOSE = (
    "_Z25llama_quant_compute_typesP19quantize_state_impl11llama_ftypePP11ggml_tensorP9ggml_typem"
)
WITH_OWN_RULES = sorted({*KEPT_IN_ARCHITECTURE, *AT_8_BITS_IN_ARCHITECTURE, "falcon"})

ffi = cffi.FFI()
ffi.cdef(f"""
    struct model {{ const char *architecture; uint32_t sizes[8]; }};
    struct parameters {{ int64_t opaque[32]; }};
    struct memory {{ size_t size; void *buffer; bool has_no_data; }};
    struct parameters llama_model_quantize_default_params(void);
    void *{NEW_MODEL}(const struct model *);
    void *{NEW_STATE}(void *model, const struct parameters *);
    void {CHOOSE}(void *state, int file_type, void **tensors, int *types, size_t count);
    void *ggml_init(struct memory);
    void ggml_free(void *context);
    void *ggml_new_tensor_2d(void *context, int type, int64_t columns, int64_t rows);
    void *ggml_set_name(void *tensor, const char *name);
""")


def source_of(name):
    return in_checkout(f"src/llama-{name}.cpp").read_text(encoding="utf-8")


def names_in_the_rules():
    """Each text that the rules look for, at the start of a name and inside one."""
    texts = re.findall(r'name\.(?:r?find\(|compare\(\d+, \d+, )"([^"]+)"', source_of("quant"))
    assert len(texts) > 90
    names = {text if text.endswith("weight") else f"{text}x.weight" for text in texts}
    return sorted({*names, *(f"blk.0.{name}" for name in names)})


def types_in_llama_cpp(architecture, preset, names):
    path = library_path()
    ggml, llama = (ffi.dlopen(str(p)) for p in (path, path.with_stem("libllama")))
    label = ffi.new("char[]", architecture.encode())
    model = ffi.new("struct model *", [label, [256, 512, 2, 4, 2, 0, 64, 64]])
    parameters = ffi.new("struct parameters *", llama.llama_model_quantize_default_params())
    state = getattr(llama, NEW_STATE)(getattr(llama, NEW_MODEL)(model), parameters)
    context = ggml.ggml_init([1 << 20, ffi.NULL, True])
    tensors = [ggml.ggml_new_tensor_2d(context, type_number("f16"), 256, 4) for _ in names]
    for tensor, name in zip(tensors, names, strict=True):
        ggml.ggml_set_name(tensor, name.encode())
    types = ffi.new("int[]", len(names))
    getattr(llama, CHOOSE)(state, PRESETS[preset].file_type, tensors, types, len(names))
    ggml.ggml_free(context)
    return dict(zip(names, map(type_name, types), strict=True))


def test_no_other_architecture_has_rules_of_its_own():
    names = dict(re.findall(r'\{ *(LLM_ARCH_\w+), +"([^"]+)"', source_of("arch")))
    found = re.findall(r"arch [=!]= (LLM_ARCH_\w+)", source_of("quant"))
    assert {names[constant] for constant in found} == {"llama", *WITH_OWN_RULES}


@pytest.mark.parametrize("architecture", ["llama", *WITH_OWN_RULES])
def test_each_name_gets_llama_cpps_type(tmp_path, out, architecture):
    shapes = dict.fromkeys(names_in_the_rules(), (4, 256)) | models.llama_shapes()
    shapes |= {name.replace("blk.0.", "blk.1."): shape for name, shape in shapes.items()}
    path = models.save_hollow(tmp_path / "in.gguf", shapes, models.describe_llama, architecture)
    for preset in ("Q4_K_M", "MXFP4_MOE", "BF16"):
        result = nqk.quantize_file(path, out, preset, dry_run=True)
        ours = {tensor.name: tensor.format for tensor in result.tensors if len(tensor.shape) > 1}
        assert ours == types_in_llama_cpp(architecture, preset, list(ours)), preset


def test_llama_cpp_needs_each_listed_bias():
    pairs = re.findall(r'\{ *(LLM_TENSOR_\w+), +"(?:blk\.%d\.)?(\w+)"', source_of("arch"))
    files = {"gpt-oss": "openai-moe", "pangu-embedded": "pangu-embed"}
    for architecture, layer in NEEDED_BIASES:
        file = in_checkout(f"src/models/{files.get(architecture, architecture)}.cpp")
        needed = re.findall(r'tn\((\w+) *, *"bias".*, 0\);', file.read_text(encoding="utf-8"))
        assert layer in {name for constant, name in pairs if constant in needed}, architecture


def test_a_mix_is_labelled_as_llama_cpp_would_guess():
    header = in_checkout("include/llama.h").read_text(encoding="utf-8")
    numbers = dict(re.findall(r"(LLAMA_FTYPE_\w+) += (\d+)", header))
    guesses = re.findall(r"case GGML_TYPE_(\w+): +ftype = (\w+);", source_of("model-loader"))
    expected = {kind.lower(): int(numbers[label]) for kind, label in guesses}
    assert len(expected) > 25
    assert {kind: FILE_TYPES.get(kind) for kind in expected} == expected
