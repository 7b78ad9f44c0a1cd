"""Opening a Hugging Face encoder's configuration, and checking that a recipe can train it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from torch import nn

from udgraft.errors import InputError
from udgraft.parser.collation import PACKABLE_MODEL_TYPES
from udgraft.runs.recipe import Recipe, resolve_limit

_PROBE_TOKEN_IDS = [[3, 4, 5, 6, 7, 8, 9]]


def check_encoder(
    name_or_directory: str | Path, recipe: Recipe, *, will_adapt: bool = False
) -> None:
    """Raise `InputError` if `recipe` cannot train the encoder, or with `will_adapt` adapt it.

    Only the encoder's config is read. An unfamiliar architecture is run with random weights.
    """
    with translate_load_errors("the encoder", name_or_directory):
        config = load_config(name_or_directory, resolve_limit(recipe.model.layers))
        check_frozen_layers(recipe.training.frozen_layers, config.num_hidden_layers)
        if config.model_type not in PACKABLE_MODEL_TYPES:
            _probe_architecture(config, name_or_directory, recipe, will_adapt)


def get_decoder_input_size(masked_lm: Any) -> int:
    """Return the input size of `masked_lm`'s output layer. Raise `TypeError` if it has none."""
    if not isinstance(decoder := masked_lm.get_output_embeddings(), nn.Linear):
        raise TypeError("its masked-LM head has no linear output layer")
    return decoder.in_features


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress the warnings and progress bars of transformers, and restore both on exit."""
    library_logger = transformers.logging.get_logger()
    previous_level = library_logger.level
    previous_hook = transformers.logging.set_tqdm_hook(
        lambda factory, arguments, options: factory(*arguments, **options | {"disable": True})
    )
    library_logger.setLevel(transformers.logging.ERROR)
    try:
        yield
    finally:
        library_logger.setLevel(previous_level)
        transformers.logging.set_tqdm_hook(previous_hook)


@contextmanager
def translate_load_errors(description: str, name_or_directory: str | Path) -> Iterator[None]:
    """Silence transformers, and convert its load errors into a one-line `InputError`."""
    try:
        with silence_transformers():
            yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        message = f"{description} cannot be opened: {' '.join(str(error).split())}"
        raise InputError(message, name_or_directory) from error


def load_config(source: str | Path, layer_count: int | None, offline: bool = False) -> Any:
    """Return the config, truncated to `layer_count`. Raise `InputError` if it is no encoder's."""
    config = transformers.AutoConfig.from_pretrained(
        source, local_files_only=offline, trust_remote_code=False
    )
    config._attn_implementation = None  # A config can name a kernel to download and run.
    size_keys = ("vocab_size", "hidden_size", "num_hidden_layers")
    if config.is_encoder_decoder or not all(hasattr(config, key) for key in size_keys):
        reason = "is an encoder-decoder" if config.is_encoder_decoder else "is no subword encoder"
        message = f"unsupported model.encoder: model type {config.model_type!r} {reason}"
        raise InputError(f"{message}; use a text encoder such as mBERT or XLM-R", source)
    if layer_count and layer_count > config.num_hidden_layers:
        message = f"model.layers is {layer_count}, but the encoder has {config.num_hidden_layers}"
        raise InputError(message, source)
    if layer_count:
        truncate_layers(config, layer_count)
    return config


def truncate_layers(config: Any, layer_count: int) -> None:
    config.num_hidden_layers = layer_count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layer_count]


def find_layers(transformer: Any) -> list[nn.Module]:
    """Return `transformer`'s layers, or [] if they are not separate modules, as in ALBERT."""
    stacks = ([*module] for module in transformer.modules() if isinstance(module, nn.ModuleList))
    return next((s for s in stacks if len(s) == transformer.config.num_hidden_layers), [])


def check_frozen_layers(frozen_count: int, layer_count: int) -> None:
    if frozen_count > layer_count:
        message = f"training.frozen_layers is {frozen_count}, but the encoder has {layer_count}"
        raise InputError(f"{message} separate layers")


def _probe_architecture(config: Any, source: str | Path, recipe: Recipe, will_adapt: bool) -> None:
    """Run a small random instance of `config`, and raise `InputError` if it is incompatible."""
    token_ids, problem = torch.tensor(_PROBE_TOKEN_IDS), "unsupported model.encoder"
    options = {"attention_mask": torch.ones_like(token_ids, dtype=torch.bool)}
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            truncate_layers(config, min(config.num_hidden_layers, 2))
            config.vocab_size, config.pad_token_id = 16, 0
            transformer = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
            if hasattr(transformer, "pooler"):
                transformer.pooler = None
            embeddings = transformer.get_input_embeddings()(token_ids)
            layers = transformer(token_ids, output_hidden_states=True, **options).hidden_states
            if {layer.shape for layer in layers[-2:]} != {(*token_ids.shape, config.hidden_size)}:
                raise TypeError("its layers do not return one vector for each token")
            if not find_layers(transformer):
                check_frozen_layers(recipe.training.frozen_layers, 0)
            if will_adapt:
                problem = "model.encoder cannot be adapted (set adapt.subwords=0)"
                masked_lm = transformers.AutoModelForMaskedLM.from_config(config).eval()
                setattr(masked_lm, masked_lm.base_model_prefix, transformer)
                masked_lm.set_output_embeddings(nn.Linear(get_decoder_input_size(masked_lm), 5))
                if masked_lm(inputs_embeds=embeddings, **options).logits.shape[-1] != 5:
                    raise TypeError("its masked-LM output layer cannot be replaced")
    except InputError:
        raise
    except Exception as error:  # Each architecture fails with its own exception type.
        details = str(error).partition("\n")[0]
        raise InputError(
            f"{problem}: model type {config.model_type!r}: {details}", source
        ) from error
