"""The parameters of `udgraft fetch` and their defaults. `--help` imports this module."""

from dataclasses import dataclass
from pathlib import Path

COMPONENT_TYPES = ("ud", "raw", "parallel", "encoder")
DEFAULT_RELEASE = "2.13"
DEFAULT_PIVOTS = "en,fr"
DEFAULT_MAX_MEGABYTES = 20
LINDAT_API = "https://lindat.mff.cuni.cz/repository/server/api"
OPUS_API = "https://opus.nlpl.eu/opusapi"


@dataclass(frozen=True)
class FetchRequest:
    data_directory: Path
    component_types: tuple[str, ...]
    languages: list[str]  # Codes or names.
    release: str | None  # None selects the installed release, or else `DEFAULT_RELEASE`.
    encoders: list[str]
    corpora: list[str]  # Empty selects `opus.DEFAULT_CORPORA`.
    pivots: list[str]
    max_megabytes: float  # Applies separately to each language's raw and parallel text.
    lindat_url: str
    opus_url: str
    hub_url: str | None  # None selects huggingface_hub's configured endpoint.
