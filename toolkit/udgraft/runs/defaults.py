"""Default values and `Literal` types of the recipe that can be imported without pydantic."""

from pathlib import Path
from typing import Final, Literal

DEFAULT_DATA = Path("data")
MBERT, LABSE = "google-bert/bert-base-multilingual-cased", "sentence-transformers/LaBSE"
AUTO_ENCODER, AUTO_ENCODERS = "auto", (LABSE, MBERT)
SEED = 1
EM_ITERATIONS = 10
EM_START: Final = "trees"
EM_SMOOTHING = 10.0
EM_HELD_OUT = 0.05
EXPORT_SUBWORDS = 50_000

Decoder = Literal["mst", "eisner"]
Precision = Literal["auto", "fp32", "fp16", "bf16"]
ParsingPrecision = Literal[Precision, "int8"]
