"""Parameters in safetensors and .npz files."""

import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import symcl
from symcl.saving import array_writers

VALUES = {
    "layer/w": np.arange(6, dtype="float32").reshape(2, 3),
    "file": np.array(7, "int64"),
    "mask": np.array([True, False]),
    "empty": np.zeros((0, 2), "float16"),
}


@pytest.fixture(params=[".safetensors", ".npz"])
def path(request, tmp_path):
    return tmp_path / f"model{request.param}"


def parameters(scale=1):
    return [symcl.shared((value * scale).astype(value.dtype), name) for name, value in VALUES.items()]


def check(variables, scale=1):
    for x in variables:
        np.testing.assert_array_equal(x.get_value(), (VALUES[x.name] * scale).astype(x.dtype), strict=True)


def test_round_trip_from_the_device(path):
    saved, loaded = parameters(), parameters(0)
    symcl.function([], saved)()
    symcl.save_parameters(path, saved)
    symcl.load_parameters(path, {x.name: x for x in loaded})
    check(loaded)
    assert os.listdir(path.parent) == [path.name]


def test_other_programs_read_and_write_the_files(path):
    symcl.save_parameters(path, parameters())
    arrays = dict(np.load(path)) if path.suffix == ".npz" else safetensors.numpy.load_file(path)
    np.testing.assert_equal(arrays, VALUES)
    if path.suffix == ".npz":
        np.savez_compressed(path, w=np.asfortranarray(VALUES["layer/w"].astype(">f4")))
    else:
        safetensors.numpy.save_file({"w": VALUES["layer/w"]}, path)
    w = parameters(0)[0]
    symcl.load_parameters(path, {"w": w})
    check([w])


def test_files_of_format_1_still_load(path):
    loaded = parameters(0)
    symcl.load_parameters(Path(__file__).parent / "fixtures" / f"parameters-1{path.suffix}", loaded)
    check(loaded)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer/w": np.zeros((3, 2), "float32")}, r"'layer/w' has shape \(3, 2\), but \(2, 3\)"),
        ({"layer/w": np.zeros((2, 3))}, "'layer/w' is float64, but float32.*cast=True"),
        ({"layer/W": np.zeros((2, 3))}, "'layer/W' is not in the file. Did you mean 'layer/w'"),
        ({}, "also holds 'layer/w'"),
    ],
)
def test_a_mismatch_names_the_parameter_and_changes_nothing(path, change, message):
    symcl.save_parameters(path, parameters())
    others = parameters(0)[1:]
    with pytest.raises(ValueError, match=message):
        symcl.load_parameters(path, others + [symcl.shared(value, name) for name, value in change.items()])
    check(others, 0)


def test_casting_and_extra_names_can_be_allowed(path):
    symcl.save_parameters(path, parameters())
    w = symcl.shared(np.zeros((2, 3)), "layer/w")
    symcl.load_parameters(path, [w], cast=True, ignore_extra=True)
    check([w])


def test_a_failed_write_keeps_the_old_file(path, monkeypatch):
    symcl.save_parameters(path, parameters())
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        symcl.save_parameters(path, parameters(0))
    assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


def test_a_link_and_its_permissions_survive(path):
    symcl.save_parameters(path, parameters(0))
    path.chmod(0o600)
    link, loaded = path.with_stem("latest"), parameters(0)
    link.symlink_to(path)
    symcl.save_parameters(link, parameters())
    symcl.load_parameters(path, loaded)
    check(loaded)
    assert link.is_symlink() and path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("kept", [0, 20, -40])
def test_a_truncated_file_is_refused(path, kept):
    symcl.save_parameters(path, parameters())
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="Cannot read"):
        symcl.load_parameters(path, parameters())


def test_a_later_format_is_refused(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(symcl.saving.parameters, "_FORMAT", 2)
        symcl.save_parameters(path, parameters())
    with pytest.raises(ValueError, match="format 2"):
        symcl.load_parameters(path, parameters())


def test_names_must_be_distinct_and_the_suffix_known(path):
    with pytest.raises(ValueError, match="Two parameters are named 'W'"):
        symcl.save_parameters(path, [symcl.shared(1, "W"), symcl.shared(2, "W")])
    with pytest.raises(ValueError, match="needs a name"):
        symcl.save_parameters(path, [symcl.shared(1)])
    with pytest.raises(ValueError, match="must end in"):
        symcl.save_parameters(path.with_suffix(".h5"), parameters())
    assert os.listdir(path.parent) == []


def write_safetensors(path, **tensors):
    """Each tensor is a dtype, a shape and bytes."""
    header, data = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.mark.parametrize(
    ("code", "name", "exponent_bits", "fraction_bits"),
    [("BF16", "bfloat16", 8, 7), ("F8_E5M2", "float8_e5m2", 5, 2), ("F8_E4M3", "float8_e4m3fn", 4, 3)],
)
def test_every_value_of_a_float_that_numpy_lacks_is_cast_exactly(tmp_path, code, name, exponent_bits, fraction_bits):
    width = 1 + exponent_bits + fraction_bits
    bits = np.arange(2**width).reshape(16, -1)
    exponent, fraction = bits >> fraction_bits & 2**exponent_bits - 1, bits % 2**fraction_bits / 2**fraction_bits
    expected = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 2 ** (exponent_bits - 1) + 1)
    if code == "F8_E4M3":
        expected[bits % 128 == 127] = np.nan
    else:
        expected = np.where(exponent == exponent.max(), np.where(fraction, np.nan, np.inf), expected)
    expected *= 1 - 2 * (bits >> width - 1)
    path = write_safetensors(tmp_path / "a.safetensors", w=(code, bits.shape, bits.astype(f"<u{width // 8}").tobytes()))
    w = symcl.shared(np.zeros(bits.shape, "float32"), "w")
    with pytest.raises(ValueError, match=f"float32, but {name} in the file. Pass cast=True"):
        symcl.load_parameters(path, [w])
    symcl.load_parameters(path, [w], cast=True)
    np.testing.assert_array_equal(w.get_value(), expected)


def test_extras_may_hold_anything(tmp_path):
    value, w = np.float32([1, 2]), symcl.shared(np.zeros(2, "float32"), "w")
    extras = {"narrow": ("F8_E4M3", [3], b"abc"), "complex": ("C64", [1], bytes(8))}
    paths = [
        write_safetensors(tmp_path / "a.safetensors", **extras, w=("F32", [2], value.tobytes())),
        tmp_path / "a.npz",
    ]
    np.savez(paths[1], narrow={"rate": 0.1}, complex=None, w=value)
    with zipfile.ZipFile(paths[1], "a") as archive:
        archive.writestr("notes.txt", "no array")
    for path in paths:
        w.zero()
        with pytest.raises(ValueError, match="also holds 'narrow', 'complex'.*ignore_extra"):
            symcl.load_parameters(path, [w])
        with pytest.raises(ValueError, match="Cannot read"):
            symcl.load_parameters(path, {"complex": w}, ignore_extra=True)
        symcl.load_parameters(path, [w], ignore_extra=True)
        np.testing.assert_array_equal(w.get_value(), value)


def test_a_cast_that_would_overflow_changes_nothing(tmp_path):
    small, large = (symcl.shared(np.zeros(3, "float16"), name) for name in ("small", "large"))
    np.savez(tmp_path / "a.npz", small=[1e-30, -np.inf, np.nan], large=[1, 70000.0, 2])
    with pytest.raises(ValueError, match="changed:\n  'large' has values .* too large for float16.$"):
        symcl.load_parameters(tmp_path / "a.npz", [small, large], cast=True)
    assert not small.get_value().any()


def test_saving_holds_only_a_piece_of_the_model(path, monkeypatch):
    monkeypatch.setattr(array_writers, "_PIECE_BYTES", 2**16)
    values = {"table": np.arange(2**20 + 3, dtype="float32"), "flags": np.arange(2**20 + 1) % 3 == 0}
    variables = [symcl.shared(value, name) for name, value in values.items()]
    symcl.function([], variables[0][0])()  # one moves to the device, and one stays on the host
    symcl.save_parameters(path, variables)  # for its imports
    tracemalloc.start()
    symcl.save_parameters(path, variables)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**19
    stored = safetensors.numpy.load_file(path) if path.suffix == ".safetensors" else dict(np.load(path))
    np.testing.assert_equal(stored, values)
