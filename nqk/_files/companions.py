"""The files besides the weights that a model needs: its settings, tokenizer, code and licence."""

from fnmatch import fnmatchcase

_PATTERNS = (
    *("config.json", "*_config.json", "chat_template.*", "normalizer.json"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json"),
    *("vocab.*", "merges.txt", "bpe.codes", "*.model", "tokenizer.model.*", "*.spm", "*.tiktoken"),
    *("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py"),
    *("licen[cs]e*", "notice*", "use_policy*"),
)
_VOCABULARIES = (
    *("tokenizer.json", "tekken.json", "vocab.*"),
    *("token*.model", "*piece*.model", "*.tiktoken"),
)


def is_vocabulary(name: str) -> bool:
    """Whether a tokenizer can be built from the file."""
    return any(fnmatchcase(name, pattern) for pattern in _VOCABULARIES)


def is_companion(name: str) -> bool:
    is_plain = not name.startswith(".") and "/" not in name and "\\" not in name
    return is_plain and any(fnmatchcase(name.lower(), pattern) for pattern in _PATTERNS)
