"""A transformers model whose weights stay on disk until a part of it is to run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import transformers

import nqk
from nqk._api.activations import round_activations
from nqk._api.values import largest_finite_magnitude
from nqk._containers.gguf.converter.model import ConvertedModel
from nqk._containers.gguf.families.naming import usual_name
from nqk._containers.gguf.model import GgufModel
from nqk._containers.safetensors.model import Checkpoint
from nqk._errors import (
    CheckpointError,
    OptionError,
    cannot_run_error,
    config_error,
    damage_error,
    keyword,
)
from nqk._inference.adapters import Lora
from nqk._inference.converted_source import converted_source
from nqk._inference.folder_source import folder_source
from nqk._inference.gguf_source import gguf_source
from nqk._inference.source import Source, Weight, stacked_experts
from nqk._model.tensors import Model

_OLD_NAMES = {"lm_head.weight": "embed_out.weight"}  # GPT-NeoX checkpoints


class StreamedModel:
    """Everything runs in float32. At most one block is in memory."""

    def __init__(self, model: Model, source: Source | None = None) -> None:
        """Without a `source`, the model must be a decoder."""
        source = source or _decoder_source(model)
        self.source, self.network = source, _skeleton(source)
        self.body, self.head = self.network.base_model, self.network.get_output_embeddings()
        self.embedding = self.network.get_input_embeddings()
        self.names = {module: name for name, module in self.network.named_modules()}
        self.blocks = self._find_blocks()
        self.head_name = f"{self.names.get(self.head)}.weight"
        self.embedding_name = f"{self.names[self.embedding]}.weight"
        self.weights = self._match_weights()
        self._weights_of: dict[Any, list[str]] = {}
        in_blocks = {name for block in self.blocks for name in self.weights_of(block)}
        self.outer = [name for name in self.weights if name not in in_blocks]
        placed = {name for w in self.weights.values() for name in (w.name, *w.pieces)}
        for name in sorted(source.required - placed):
            raise cannot_run_error(f"{source.path}: its settings have no place for {name}")
        self.loras: dict[str, Lora] = {}
        if source.adapter:
            tables = {self.head_name, self.embedding_name}
            self.weights, self.loras = source.adapter.applied(self.weights, tables)
        self.has_experts = any(len(w.shape) > 2 and "expert" in n for n, w in self.weights.items())
        self._block_buffers: dict[tuple[int, tuple[int, ...]], torch.Tensor] = {}
        self._checked: set[str] = set()
        for name, divisors in source.divisors.items():
            if (buffer := self.network.get_buffer(name)).shape != divisors.shape:
                raise damage_error(f"{source.path}: its rope factors do not fit its heads")
            buffer /= torch.from_numpy(divisors)

    def _find_blocks(self) -> list[Any]:
        count = getattr(self.network.config, "num_hidden_layers", None)
        lists = [m for m in self.body.modules() if isinstance(m, torch.nn.ModuleList)]
        if self.head is None or not count or len(lists) != 1 or len(lists[0]) != count:
            raise cannot_run_error(
                f"{self.source.path} is not one plain stack of blocks, so nqk cannot run it"
            )
        return list(lists[0])

    def _match_weights(self) -> dict[str, Weight]:
        """Each of the network's weights must be in the file, perhaps as one that it is tied to."""
        path, stored = self.source.path, dict(self.source.weights)
        stored = {usual_name(name): weight for name, weight in stored.items()} | stored
        state, prefix = self.network.state_dict(keep_vars=True), self.network.base_model_prefix
        aliases: dict[int, list[str]] = {}
        for name, tensor in state.items():
            aliases.setdefault(id(tensor), []).append(name)
        matched = {}
        for name, tensor in state.items():
            spellings = (
                spelling
                for alias in (name, *aliases[id(tensor)])
                for spelled in (alias, usual_name(alias), _OLD_NAMES.get(alias, ""))
                for spelling in (spelled, spelled.removeprefix(f"{prefix}."))
            )
            weight = next((stored[s] for s in spellings if s in stored), None)
            weight = weight or stacked_experts(usual_name(name), tuple(tensor.shape), stored)
            if weight is None:
                raise config_error(f"{path} has no weight for {name}, so nqk cannot run it")
            if weight.shape != tuple(tensor.shape):
                raise config_error(
                    f"{path}: {weight.name} has shape {weight.shape}, and the model's settings"
                    f" need {tuple(tensor.shape)}"
                )
            matched[name] = weight
        return matched

    def check_finite(self) -> None:
        """Reads everything, so that a bad weight stops a job before its first hour."""
        for name in self.weights:
            with self.loaded([name]):
                pass

    def weights_of(self, module: Any) -> list[str]:
        if module not in self._weights_of:
            prefix = f"{self.names[module]}."
            self._weights_of[module] = [name for name in self.weights if name.startswith(prefix)]
        return self._weights_of[module]

    def check_context(self, context: int) -> None:
        config = self.network.config
        longest = getattr(config, "max_position_embeddings", getattr(config, "max_seq_len", None))
        if longest and context > longest:
            raise OptionError(
                f"{keyword('context')} is {context:,}, and the model takes {longest:,} at most;"
                " lower it"
            )

    def check_tokens(self, tokens: Any) -> None:
        if (largest := int(tokens.max())) >= (size := self.embedding.num_embeddings):
            raise CheckpointError(
                f"{self.source.path} has {size:,} tokens, but its tokenizer gave number"
                f" {largest:,}; use the model's own tokenizer"
            )

    @contextmanager
    def loaded(self, names: Iterable[str], *, is_block: bool = False) -> Iterator[None]:
        """Blocks share their memory, which spares the page faults of fresh arrays."""
        read: dict[str, torch.Tensor] = {}
        with ExitStack() as stack:
            for position, name in enumerate(names):
                weight = self.weights[name]
                if weight.name not in read:
                    buffers, key = self._block_buffers if is_block else {}, (position, weight.shape)
                    if key not in buffers:
                        buffers[key] = torch.empty(weight.shape, dtype=torch.float32)
                    read[weight.name] = self._read(weight, buffers[key])
                path, _, leaf = name.rpartition(".")
                module = self.network.get_submodule(path)
                stack.callback(setattr, module, leaf, old := getattr(module, leaf))
                value = read[weight.name]
                is_parameter = isinstance(old, torch.nn.Parameter)
                setattr(module, leaf, torch.nn.Parameter(value, False) if is_parameter else value)
            yield

    def _read(self, weight: Weight, tensor: torch.Tensor) -> torch.Tensor:
        values = tensor.numpy()
        weight.read(values)
        if weight.name not in self._checked:
            try:
                largest_finite_magnitude(values, f"tensor {weight.name}")
            except nqk.QuantizationError as error:
                raise nqk.QuantizationError(f"{self.source.path}: {error}") from None
            self._checked.add(weight.name)
        return tensor

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """Lets the network run as usual: each block is read when its turn comes."""

        def run(names: list[str], forward: Any, *arguments: Any, **options: Any) -> Any:
            with self.loaded(names, is_block=True):
                return forward(*arguments, **options)

        runs = {block: partial(run, self.weights_of(block), block.forward) for block in self.blocks}
        with self.loaded(self.outer), forwards_replaced(runs):
            yield
        self.release_buffers()

    def release_buffers(self) -> None:
        self._block_buffers.clear()

    @contextmanager
    def rounding_activations(self) -> Iterator[None]:
        """Rounds each matrix's inputs, as the runtime of the model's file does."""
        with ExitStack() as stack:
            for name, weight in self.weights.items():
                path, _, leaf = name.rpartition(".")
                module = self.network.get_submodule(path)
                is_matrix = len(weight.shape) > 1 and not isinstance(module, torch.nn.Embedding)
                if not is_matrix or weight.activations == "float32":
                    continue
                if leaf == "down_proj":  # The experts' second matrix reads their gate's output.
                    module._apply_gate = partial(_round_output, weight, module._apply_gate)
                    stack.callback(delattr, module, "_apply_gate")
                else:
                    hook = module.register_forward_pre_hook(partial(_round_input, weight))
                    stack.callback(hook.remove)
            yield


def _decoder_source(model: Model) -> Source:
    if not isinstance(model, GgufModel | Checkpoint):
        raise cannot_run_error(f"{model.path}: nqk runs only GGUF and safetensors models")
    if isinstance(model, ConvertedModel):
        return converted_source(model)
    return gguf_source(model) if isinstance(model, GgufModel) else folder_source(model)


def rounded(inputs: torch.Tensor, activations: str) -> torch.Tensor:
    """A layer's inputs as a runtime sees them, which rounds them to the type `activations`."""
    if activations == "float32":
        return inputs
    return torch.from_numpy(round_activations(inputs.detach().numpy(), activations))


def _round_input(weight: Weight, _module: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return rounded(arguments[0], weight.activations), *arguments[1:]


def _round_output(weight: Weight, gate: Any, values: torch.Tensor) -> torch.Tensor:
    return rounded(gate(values), weight.activations)


def check_runnable(model: Model, context: int, *checks: Callable[[StreamedModel], None]) -> None:
    """Refuses what settings and headers can show, for a model that is yet to be downloaded."""
    config = model.config() if isinstance(model, Checkpoint) else None
    if not (config or {}).get("quantization_config"):  # Its matrices' shapes are among the weights.
        with borrowed_torch():
            (streamed := StreamedModel(model)).check_context(context)
            for check in checks:
                check(streamed)


@contextmanager
def borrowed_torch() -> Iterator[None]:
    """Sets torch and transformers up for nqk, and puts all their settings back."""
    threads, verbosity = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(min(threads, nqk.get_num_threads()))
    transformers.logging.set_verbosity_error()
    try:
        # Building a model draws random numbers, which must not disturb the caller's.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # The rest of the message varies by system.
            raise
        raise MemoryError("out of memory; fewer samples or a shorter context need less") from None
    finally:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def forwards_replaced(forwards: dict[Any, Any]) -> Iterator[None]:
    try:
        for module, forward in forwards.items():
            module.forward = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)


def _skeleton(source: Source) -> Any:
    """Parameters get no memory, while buffers such as the rotary frequencies are computed."""

    def without_memory(_module: Any, _name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(without_memory):
        try:
            build = getattr(transformers, source.auto_class).from_config
            return build(source.config, dtype=torch.float32, trust_remote_code=False).eval()
        except Exception as error:  # Each architecture has checks, and errors, of its own.
            raise cannot_run_error(f"transformers cannot build {source.path}: {error}") from None
