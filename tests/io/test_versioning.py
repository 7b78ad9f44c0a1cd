import numpy as np
import pytest
from safetensors.numpy import save

from udgraft.errors import InputError
from udgraft.io.versioning import read_safetensors_header


def build_file(header):
    return save({"weights": np.zeros(2)}, header and {"state": header})


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (build_file('{"format": 2}'), "checkpoint format 2 needs a newer udgraft"),
        (build_file('{"format": 1}')[:-1], "corrupt"),
        *((build_file(header), "corrupt") for header in (None, "{", "[]", '{"format": "1"}')),
    ],
    ids=["newer", "truncated", "no-metadata", "invalid-json", "not-an-object", "string-version"],
)
def test_invalid_safetensors_header_is_rejected(tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_safetensors_header(tmp_path / "file", "state", "checkpoint", 1)
