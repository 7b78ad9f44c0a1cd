"""Translation by a Hugging Face model, such as OPUS-MT, NLLB, M2M100 or T5."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from udgraft.errors import InputError
from udgraft.io.files import compute_checksum
from udgraft.parser.encoder_loading import translate_load_errors


class ModelTranslator:
    """A multilingual model takes the two languages in its own codes; other models ignore them."""

    def __init__(
        self, model: str, from_language: str, to_language: str, prefix: str, device: torch.device
    ):
        self._name, self._from_language, self._to_language = model, from_language, to_language
        self._prefix, self._device = prefix, device
        version = compute_checksum(Path(model)) if Path(model).is_dir() else model
        self.cache_key = [version, from_language, to_language, prefix]

    @torch.inference_mode()
    def translate_lines(self, lines: Sequence[str]) -> list[str]:
        """Return a translation of each line, or "" if its input or output would be truncated."""
        tokenizer, model, options = self._components
        texts = [self._prefix + line for line in lines]
        max_length = min(tokenizer.model_max_length, 512)
        batch = [text for text in texts if len(tokenizer(text).input_ids) <= max_length]
        if not batch:
            return [""] * len(lines)
        inputs = tokenizer(batch, padding=True, return_tensors="pt").to(self._device)
        max_tokens = min(20 + 3 * inputs.input_ids.shape[1], max_length - 2)
        outputs = model.generate(
            **inputs,
            **options,
            max_new_tokens=max_tokens,
            do_sample=False,
            forced_eos_token_id=None,
        )
        translations = {
            text: tokenizer.decode(output, skip_special_tokens=True)
            for text, output in zip(batch, outputs, strict=True)
            if tokenizer.eos_token_id in output[1:]
        }
        return [translations.get(text, "") for text in texts]

    @cached_property
    def _components(self) -> tuple[Any, Any, dict[str, int]]:
        """The tokenizer, model and generation options. Languages are checked before the weights."""
        with translate_load_errors("the translation model", self._name):
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self._name)
        options = {}
        if hasattr(tokenizer, "src_lang"):
            self._get_language_token_id(tokenizer, self._from_language)
            tokenizer.src_lang = self._from_language
            token_id = self._get_language_token_id(tokenizer, self._to_language)
            options["forced_bos_token_id"] = token_id
        with translate_load_errors("the translation model", self._name):
            model: Any = transformers.AutoModelForSeq2SeqLM.from_pretrained(self._name)
        return tokenizer, model.to(self._device).eval(), options

    def _get_language_token_id(self, tokenizer: Any, code: str) -> int:
        tokens_by_code = getattr(tokenizer, "lang_code_to_token", {}) | {
            token: token for token in tokenizer.all_special_tokens
        }
        if code not in tokens_by_code:
            hint = "use a code from its model card, such as tur_Latn, or another --model"
            raise InputError(f"the model has no language {code!r}; {hint}", self._name)
        return tokenizer.convert_tokens_to_ids(tokens_by_code[code])
