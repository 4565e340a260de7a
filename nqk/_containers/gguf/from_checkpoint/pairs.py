"""Has llama.cpp join a query and a document as a cross-encoder's tokenizer does."""

from gguf import Keys

from nqk._containers.gguf.families.parts import Settings
from nqk._containers.gguf.from_checkpoint.side_files import SideFiles
from nqk._containers.gguf.from_checkpoint.token_lists import Json, TokenList, UnmatchedError
from nqk._errors import CheckpointError


def pair_keys(files: SideFiles, tokens: TokenList, config: Json, s: Settings) -> Json:
    """`config` is tokenizer_config.json. llama.cpp puts one end token between the texts, or two."""
    is_given = "token_type_ids" in config.get("model_input_names", ["token_type_ids"])
    pair, has_types = _pair(tokens)
    if has_types and is_given and getattr(s, "type_vocab_size", 0) > 1:
        raise CheckpointError(
            f"{files.folder.describe()} marks the second text of a pair by its token type, and"
            " llama.cpp gives every token the first type, so its scores would differ from"
            " transformers'; write safetensors, which keeps the types. If the model reads only"
            ' single texts, set model_input_names to ["input_ids", "attention_mask"] in its'
            " tokenizer_config.json"
        )
    for count in (1, 2):
        if pair == [*tokens.before, "A", *tokens.after * count, "B", *tokens.after]:
            return {Keys.Tokenizer.ADD_SEP: count == 2}
    raise UnmatchedError(f"joins two texts, A and B, as {pair!r:.80}")


def _pair(tokens: TokenList) -> tuple[list[int | str], bool]:
    """The ids around two texts, A and B, and whether any token has a type but the first."""
    for step in tokens.processors:
        if step["type"] == "TemplateProcessing":
            pair: list[int | str] = []
            items = [entry for item in step["pair"] for entry in item.items()]
            for kind, item in items:
                is_text = kind == "Sequence"
                pair += [item["id"]] if is_text else step["special_tokens"][item["id"]]["ids"]
            return pair, any(item.get("type_id") for _, item in items)
        if step["type"] != "ByteLevel":
            is_bert = step["type"] == "BertProcessing"
            between = tokens.after * (1 if is_bert else 2)
            return [*tokens.before, "A", *between, "B", *tokens.after], is_bert
    return ["A", "B"], True
