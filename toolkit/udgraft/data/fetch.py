"""`fetch` and `fetch --verify`. A component that fails does not stop the others."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from udgraft.data.directory import DataDirectory, has_contents, lock_data_directory
from udgraft.data.hub import check_model_id, choose_encoder_component, fetch_encoder
from udgraft.data.lindat import UD_COMPONENT, fetch_ud, resolve_handle
from udgraft.data.opus import NoCorpusError, fetch_parallel_text, fetch_raw_text
from udgraft.data.request import FetchRequest
from udgraft.errors import InputError
from udgraft.io.http import HostUnreachableError
from udgraft.io.logging import log_warning
from udgraft.io.manifest import MANIFEST_NAME
from udgraft.treebank.catalogue import Catalogue
from udgraft.treebank.languages import resolve_language


@dataclass
class FetchResult:
    summaries: dict[str, str] = field(default_factory=dict)  # By component, if it succeeded.
    errors: list[str] = field(default_factory=list)


def fetch_data(request: FetchRequest, convert_weights: Callable[[Path], None]) -> FetchResult:
    """Download the components of `request`; `convert_weights` is passed to `fetch_encoder`."""
    # Validate every argument before the first download.
    for label in request.languages + request.pivots:
        resolve_language(label)
    if request.release:
        resolve_handle(request.release)
    for model_id in request.encoders if "encoder" in request.component_types else ():
        check_model_id(model_id)

    result = FetchResult()
    errors_by_service: dict[str, HostUnreachableError] = {}
    with lock_data_directory(request.data_directory) as directory:
        for service, component, fetch_component in _plan_steps(request, directory, convert_weights):
            if service in errors_by_service:
                continue
            try:
                result.summaries[component] = fetch_component()
            except HostUnreachableError as error:
                errors_by_service[service] = error
            except InputError as error:
                is_optional = component.startswith("parallel/") and "raw" in request.component_types
                if isinstance(error, NoCorpusError) and is_optional:
                    log_warning(str(error))
                elif str(error) not in result.errors:
                    result.errors.append(str(error))
    for reason in dict.fromkeys(error.reason for error in errors_by_service.values()):
        urls = (url for e in errors_by_service.values() if e.reason == reason for url in e.urls)
        result.errors.append(str(HostUnreachableError(*urls, reason=reason)))
    return result


def verify_data(data_directory: Path) -> FetchResult:
    """Compare the files of `data_directory` with the checksums in its manifest, offline."""
    directory = DataDirectory(data_directory)
    if not directory.entries:
        raise InputError(
            "is missing, so there is nothing to verify", data_directory / MANIFEST_NAME
        )
    errors = []
    for component in directory.entries:
        for path in directory.list_outputs(component):
            if not has_contents(path):
                errors.append(f"{path}: is missing")
            elif directory.is_user_owned(path):
                errors.append(f"{path}: has changed since it was fetched")
    return FetchResult({} if errors else dict.fromkeys(directory.entries, "intact"), errors)


def _plan_steps(
    request: FetchRequest, directory: DataDirectory, convert_weights: Callable[[Path], None]
) -> Iterator[tuple[str, str, Callable[[], str]]]:
    """Yield the service name, component name and fetch function of each requested component."""
    if "ud" in request.component_types:
        yield "LINDAT", UD_COMPONENT, partial(fetch_ud, request, directory)
    catalogue = Catalogue(directory.path / UD_COMPONENT)  # Read after UD has been installed.
    languages = {item.code: item for item in map(catalogue.resolve_language, request.languages)}
    for text_type, fetch_text in (("raw", fetch_raw_text), ("parallel", fetch_parallel_text)):
        for code, language in languages.items() if text_type in request.component_types else ():
            yield "OPUS", f"{text_type}/{code}", partial(fetch_text, request, directory, language)
    for model_id in request.encoders if "encoder" in request.component_types else ():
        component = choose_encoder_component(model_id, directory)
        yield (
            "Hub",
            component,
            partial(fetch_encoder, request, directory, model_id, component, convert_weights),
        )
