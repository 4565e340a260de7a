"""Any value in a config leads to a file's header or to a clear refusal, in little memory."""

import json
import random

import pytest

from devtools.generate_checkpoint import generate
from nqk._containers.gguf.families.records import FAMILIES
from nqk._containers.gguf.families.rope import stretched_context
from nqk._containers.gguf.families.settings import SettingError
from nqk._containers.gguf.metadata import value_of
from tests.support.limits import capped_refusal

ODD = [
    *(None, True, False, 0, -1, 1, 3, 1000, 2**31 - 1, 10**400, 0.5, 1e-300, 1e38, 1e300),
    *(float("nan"), float("inf"), "", "8", "yarn", [], [None], [[1]], [1, 2], {}, {"a": None}),
    *({"0": None}, {"-9": {}}, {"0": {"head_dim": 2**30}}, {"full_attention": 3}),
]
ROPES = "linear", "yarn", "llama3", "longrope", "proportional", "default"
ROPE = {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
ROPE_NAMES = [
    *ROPE,
    *("rope_type", "type", "original_max_position_embeddings", "partial_rotary_factor"),
    *("attention_factor", "mscale", "mscale_all_dim", "beta_fast", "long_factor"),
]


def mutated(family, rng):
    config = {"num_hidden_layers": 2, "norm_topk_prob": True}
    if rng.random() < 0.4:
        rope = ROPE | {"rope_type": rng.choice(ROPES), rng.choice(ROPE_NAMES): rng.choice(ODD)}
        return config | {rng.choice(["rope_scaling", "rope_parameters"]): rope}
    names = [*family.defaults, *family.all_fixed, *family.synonyms, "rope_scaling"]
    names += ["rope_parameters", "original_max_position_embeddings", "partial_rotary_factor"]
    return config | {name: rng.choice(ODD) for name in rng.sample(names, rng.randint(1, 2))}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_odd_values_raise_only_setting_errors(model_type):
    family, rng, refusals = FAMILIES[model_type], random.Random(model_type), []
    for _ in range(tries := 300):
        try:
            s = family.settings(config := mutated(family, rng))
            keys, tables = family.in_gguf(s)
            context = s.rope and stretched_context(s.rope, keys["context_length"])
        except SettingError as error:
            refusals.append(str(error))
            continue
        assert all(map(value_of, [*keys.values(), context or 1])), config
        assert all((table > 0).all() and table.max() < float("inf") for table in tables.values())
        lengths = [length for part in family.parts(s).values() for length in part.shape]
        assert all(type(length) is int and length > 0 for length in lengths), config
    assert 0 < len(refusals) < tries
    assert all(message.startswith("sets ") and len(message) < 250 for message in refusals)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"head_dim": 2**28}, "head_dim to 268435456, and the limit is 4,096"),
        (
            {"head_dim": 4096, "num_hidden_layers": 512}
            | dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 1024),
            "its config calls for (4194304, 64)",
        ),
    ],
    ids=["past a limit", "at the limits"],
)
def test_absurd_sizes_are_refused_in_little_memory(tmp_path, changes, cause):
    generate(source := tmp_path / "source", width=64)
    config = source / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    assert cause in capped_refusal("quantize", source, tmp_path / "out.gguf", "--format=Q8_0")
