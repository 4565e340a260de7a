"""Chooses what turns a checkpoint into GGUF: nqk's record of its family, or the converter."""

import re
from pathlib import Path

from nqk._containers.gguf.converter.job import UnsupportedError
from nqk._containers.gguf.converter.model import ConvertedModel
from nqk._containers.gguf.converter.process import converter_in
from nqk._containers.gguf.from_checkpoint.model import CheckpointAsGguf, NoRecordError
from nqk._containers.gguf.model import GgufModel
from nqk._containers.gguf.options import CHECKOUT_VARIABLE, GET_A_CHECKOUT, GgufOptions
from nqk._containers.safetensors.model import Checkpoint
from nqk._containers.safetensors.names import SENTENCE_MODULES
from nqk._errors import CheckpointError, keyword
from nqk._model.request import Request

_ENCODER_CONFIG = re.compile(
    r"(.*_)?(vision|visual|img|audio|sound|speech|whisper|thinker|encoder)(_.*)?"
)
_ENCODER_TENSOR = re.compile(
    r"vision|visual|vit\.|vpm\.|siglip|image|audio|sound|speech|whisper"
    r"|conformer|encoder\.|projector"
)


def as_gguf(checkpoint: Checkpoint, request: Request) -> GgufModel:
    options: GgufOptions = request.options
    try:
        if _is_whole_t5(checkpoint) and options.checkout():
            raise NoRecordError  # nqk's record has only the encoder.
        model: GgufModel = CheckpointAsGguf(checkpoint)
    except NoRecordError as error:
        if (checkout := options.checkout()) is None:
            raise CheckpointError(
                f"{error}; to use llama.cpp's converter, run {GET_A_CHECKOUT} and name that"
                f" folder with {keyword('llama_cpp')} or {CHECKOUT_VARIABLE}"
            ) from None
        _running = converter_in(checkout)  # It is kept for the projector.
        model = ConvertedModel(checkpoint, checkout, checks_all=request.is_calibrated)
    if options.mmproj is not False and (options.mmproj or _sees_or_hears(checkpoint)):
        _add_projector(model, checkpoint, options.checkout(), is_required=bool(options.mmproj))
    return model


def _is_whole_t5(checkpoint: Checkpoint) -> bool:
    classes = str((checkpoint.config() or {}).get("architectures"))
    return "T5ForConditionalGeneration" in classes and not checkpoint.folder.has(SENTENCE_MODULES)


def _sees_or_hears(checkpoint: Checkpoint) -> bool:
    """A fine-tune may keep an encoder's config, and drop its weights."""
    config = checkpoint.config() or {}
    has_config = any(isinstance(config[k], dict) for k in filter(_ENCODER_CONFIG.fullmatch, config))
    return has_config and any(_ENCODER_TENSOR.search(t.name) for t in checkpoint.tensors)


def _add_projector(
    model: GgufModel, checkpoint: Checkpoint, checkout: Path | None, *, is_required: bool
) -> None:
    try:
        if checkout is None:
            raise UnsupportedError(
                f"{checkpoint.folder.describe()}: an mmproj file needs {keyword('llama_cpp')}"
            )
        model.projector = ConvertedModel(checkpoint, checkout, "--mmproj")
        if not model.projector.tensors:
            raise CheckpointError(f"{checkpoint.folder.describe()} holds no encoder's weights")
    except CheckpointError as error:
        if isinstance(error, UnsupportedError) and not is_required:
            model.without_projector = f"The file takes only text. {error}."
            return
        raise type(error)(
            f"{error}; that is for the mmproj file, which {keyword('mmproj', False)} leaves out"
        ) from None
