"""Real models as float ONNX files, each with inputs to run it on."""

import json
import shutil
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from devtools import SAMPLE_TEXT

Feeds = dict[str, np.ndarray]

_TEXTS, _TOKENS = 8, 128
_PHONEMES = (
    "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps.",  # noqa: RUF001
    "həlˈoʊ, hˌaʊ ɑːɹ juː tədˈeɪ?",  # noqa: RUF001
    "smˈɔːl mˈɑːdəlz lˈoʊd fˈæst.",  # noqa: RUF001
)


class Case(NamedTuple):
    make: Callable[[Path], list[Feeds]]
    """Writes the model, and returns its inputs."""
    kind: str
    """encoder, transformer, images or speech"""


def _passages() -> list[str]:
    words = SAMPLE_TEXT.read_text(encoding="utf-8").split()
    return [" ".join(words[n * len(words) // (_TEXTS + 2) :][:_TOKENS]) for n in range(_TEXTS)]


def _tokenized(name: str, *texts: list[str], length: int = _TOKENS) -> list[Feeds]:
    from transformers import AutoTokenizer

    tokenize = partial(AutoTokenizer.from_pretrained(name), truncation=True, return_tensors="np")
    return [dict(tokenize(*parts, max_length=length)) for parts in zip(*texts, strict=True)]


def _pictures(mean: Any, deviation: Any) -> list[Feeds]:
    """Crops of the two photographs that scikit-learn ships."""
    from sklearn.datasets import load_sample_images

    photos = load_sample_images().images
    crops = [p[100:324, left : left + 224] for p in photos for left in (0, 140, 280, 410)]
    scaled = ((crop / 255 - mean) / deviation for crop in crops)
    return [{"pixel_values": x.transpose(2, 0, 1)[None].astype(np.float32)} for x in scaled]


def export(model: Any, feeds: list[Feeds], path: Path, **fixed: Any) -> list[Feeds]:
    """Exports a model of transformers with its first output, as Optimum does: by tracing."""
    import torch

    names = list(feeds[0])

    class Wrapper(torch.nn.Module):
        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)), **fixed)[0]

    (wrapper := Wrapper()).model = model
    free = {n: {0: "batch"} | ({1: f"{n}_length"} if feeds[0][n].ndim == 2 else {}) for n in names}
    example = tuple(map(torch.from_numpy, feeds[0].values()))
    options = {"input_names": names, "dynamic_axes": free, "opset_version": 17, "dynamo": False}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(wrapper.eval(), example, path, **options)
    return feeds


def _loaded(kind: str, name: str) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, attn_implementation="eager")


def _download(name: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file))


def _minilm(path: Path) -> list[Feeds]:
    shutil.copyfile(_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)
    return _tokenized("sentence-transformers/all-MiniLM-L6-v2", _passages())


def _cross_encoder(path: Path) -> list[Feeds]:
    """Each passage is scored for its own first words, and for another's."""
    name, passages = "cross-encoder/ms-marco-MiniLM-L6-v2", _passages()
    queries = [" ".join(passage.split()[:8]) for passage in passages]
    feeds = _tokenized(name, queries + queries[::-1], 2 * passages)
    return export(_loaded("AutoModelForSequenceClassification", name), feeds, path)


def _flan_t5(path: Path) -> list[Feeds]:
    feeds = _tokenized(name := "google/flan-t5-small", _passages())
    for own in feeds:
        own["decoder_input_ids"] = np.pad(own["input_ids"][:, :31], ((0, 0), (1, 0)))
    return export(_loaded("AutoModelForSeq2SeqLM", name), feeds, path, use_cache=False)


def _vit(path: Path) -> list[Feeds]:
    model = _loaded("AutoModelForImageClassification", "google/vit-base-patch16-224")
    return export(model, _pictures(0.5, 0.5), path)


def _resnet(path: Path) -> list[Feeds]:
    """timm's weights go into transformers' ResNet, which has the same layers in the same order."""
    from safetensors.torch import load_file
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = ResNetForImageClassification(ResNetConfig(layer_type="basic", **sizes))
    parts = {"conv1": "layer.0.convolution", "bn1": "layer.0.normalization"}
    parts |= {"conv2": "layer.1.convolution", "bn2": "layer.1.normalization"}
    parts |= {"downsample.0": "shortcut.convolution", "downsample.1": "shortcut.normalization"}
    layers = {"fc": "classifier.1", "conv1": "resnet.embedder.embedder.convolution"}
    layers["bn1"] = "resnet.embedder.embedder.normalization"
    for stage, block in np.ndindex(4, 2):
        theirs, ours = f"layer{stage + 1}.{block}", f"resnet.encoder.stages.{stage}.layers.{block}"
        layers |= {f"{theirs}.{old}": f"{ours}.{new}" for old, new in parts.items()}
    stored = load_file(_download("timm/resnet18.a1_in1k", "model.safetensors"))
    split = ((*name.rsplit(".", 1), value) for name, value in stored.items())
    model.load_state_dict({f"{layers[layer]}.{role}": value for layer, role, value in split})
    return export(model, _pictures([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]), path)


def _kokoro(path: Path) -> list[Feeds]:
    """The voice has a style for each length of input. A copy in the folder saves its download."""
    name = "onnx-community/Kokoro-82M-v1.0-ONNX"
    shutil.copyfile(_download(name, "onnx/model.onnx"), path)
    ids = json.loads(_download(name, "tokenizer.json").read_bytes())["model"]["vocab"]
    voice = path.with_name("af_heart.bin")
    styles = np.fromfile(
        voice if voice.exists() else _download(name, f"voices/{voice.name}"), "<f4"
    )
    return [
        {
            "input_ids": np.array([[0, *map(ids.get, text), 0]]),
            "style": styles.reshape(-1, 1, 256)[len(text)],
            "speed": np.ones(1, np.float32),
        }
        for text in _PHONEMES
    ]


CASES = {
    "MiniLM": Case(_minilm, "encoder"),
    "cross-encoder": Case(_cross_encoder, "encoder"),
    "flan-t5-small": Case(_flan_t5, "transformer"),
    "ViT": Case(_vit, "encoder"),
    "ResNet-18": Case(_resnet, "images"),
    "Kokoro": Case(_kokoro, "speech"),
}


def prepared(name: str, folder: Path) -> tuple[Path, list[Feeds]]:
    """The float model and its inputs, which stay in the folder for the next run."""
    model, saved = folder / f"{name}.onnx", folder / f"{name}.npz"
    if not saved.exists():
        feeds = CASES[name].make(model)
        np.savez(saved, **{f"{n} {k}": x for n, own in enumerate(feeds) for k, x in own.items()})
    found: dict[str, Feeds] = {}
    with np.load(saved) as arrays:
        for key, array in arrays.items():
            number, _, given = key.partition(" ")
            found.setdefault(number, {})[given] = array
    return model, list(found.values())
