import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from symcl import configuration
from symcl.configuration import FLAGS, change_flags, config, set_defaults
from symcl.errors import ConfigError


@pytest.fixture
def load(monkeypatch, tmp_path):
    def load(flags="", rc=None):
        if rc is not None:
            (tmp_path / ".symclrc").write_bytes(rc if isinstance(rc, bytes) else rc.encode())
        monkeypatch.delenv("SYMCLRC", raising=False)
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("SYMCL_FLAGS", flags)
        return configuration._load()

    return load


def test_defaults(load):
    loaded = load()
    assert (loaded.device, loaded.floatX, loaded.mode, loaded.cache_size) == ("auto", "float64", "FAST_RUN", 2**30)


@pytest.mark.parametrize(
    "flags",
    [
        "device=opencl1:0,floatX=float32",
        " device = opencl1:0 , floatX = float32 , ",
        "DEVICE=OpenCL1,floatx=FLOAT32",
        "device='opencl1:0',floatX=\"float32\"",
        '"device=opencl1:0,floatX=float32"',
        "'device'='opencl1:0', 'floatX'='float32'",
        "device=\u201copencl1:0\u201d,floatX=float32",
        "\ufeffdevice=opencl1:0,\r\nfloatX=float32\r\n",
        "device=opencl1:0 floatX=float32",
        "device=opencl1:0;floatX=float32",
        ",device=cpu,,floatX=float32,device=opencl1:0",
        "device=cpu,DEVICE=gpu,device=opencl1:0,floatX=float32",
    ],
)
def test_flags_as_people_type_them(load, flags):
    loaded = load(flags)
    assert (loaded.device, loaded.floatX) == ("opencl1:0", "float32")


@pytest.mark.parametrize(
    "rc",
    [
        "[global]\ndevice = opencl1:0\nfloatX = float32\n",
        "\ufeff[Global]\r\nDevice=OPENCL1:0\r\nfloatx: 'float32',\r\n",
        "device = opencl1:0 # the second card\n; a comment\n    floatX = float32",
        "[global]\r\ndevice = opencl1:0\r\nfloatX = float32\r\n".encode("utf-16"),
        "# caf\xe9\n[global]\ndevice = opencl1:0\nfloatX = float32\n".encode("cp1252"),
    ],
)
def test_file_as_people_save_it(load, rc):
    loaded = load(rc=rc)
    assert (loaded.device, loaded.floatX) == ("opencl1:0", "float32")


@pytest.mark.parametrize("form", ["base_compiledir={}", "[global]\r\ndevice = cpu\r\nbase_compiledir = {}\r\n\x1a"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_short_files_with_paths_beyond_ascii(load, form, encoding):
    names = ["Müller", "Søren", "Åsa", "Muñoz", "João", "Zoë", "abÜ"]
    if encoding != "cp1252":
        names += ["Иван", "bиa", "Łukasz", "田中", "Jザ", "한국"]
    for folder in (f"/home/{name}" for name in names):
        assert load(rc=form.format(folder).encode(encoding)).base_compiledir == folder


def test_a_comment_in_another_code_page_does_no_harm(load):
    assert load(rc="# ユーザー\r\ndevice = cpu\r\n".encode("cp932")).device == "cpu"


def test_the_variable_overrides_the_file(load):
    loaded = load("device=cpu", "device = gpu\nfloatX = float32")
    assert (loaded.device, loaded.floatX) == ("cpu", "float32")


@pytest.mark.parametrize(
    ("text", "folder"), [("/Data/My Cache", "/Data/My Cache"), ("'/a,b=c'", "/a,b=c"), ("/100%/x#y", "/100%/x#y")]
)
@pytest.mark.parametrize("in_file", [False, True])
def test_paths_keep_their_characters(load, text, folder, in_file):
    item = f"base_compiledir={text}"
    assert (load(rc=item) if in_file else load(f"{item},device=cpu")).base_compiledir == folder


@pytest.mark.parametrize(
    ("flags", "rc", "message"),
    [
        ("flotX=float32", None, "'flotX' in SYMCL_FLAGS. Did you mean 'floatX'.*base_compiledir"),
        ("floatX=flaot32", None, "Did you mean 'float32'"),
        ("device=opnecl0", None, "openclP:D.*Did you mean 'opencl0:0'.*symcl devices"),
        ("device=cpu,float32", None, "Cannot read 'float32' in SYMCL_FLAGS"),
        ("cache_size=-1", None, "500MB"),
        ("", "[global]\nfloat32", r"line 2 of .*\.symclrc"),
        ("", "device=cpu".encode("utf-16")[:-1], r"\.symclrc.*Save the file as UTF-8"),
        ("", "[globl]\ndevice=cpu", r"Unknown flag 'globl.device' in .*\.symclrc"),
    ],
)
def test_errors_name_the_source_and_the_remedy(load, flags, rc, message):
    with pytest.raises(ConfigError, match=message):
        load(flags, rc)


@pytest.mark.parametrize(
    ("name", "given", "stored"),
    [
        ("floatX", np.float32, "float32"),
        ("floatX", np.dtype("float16"), "float16"),
        ("cache_size", "1.5 GiB", 3 * 2**29),
        ("cache_size", 1000, 1000),
        ("optimizer_excluding", ["fusion", "merge"], "fusion:merge"),
        ("base_compiledir", Path("~/x"), os.path.expanduser("~/x")),
    ],
)
def test_values_are_normalised(name, given, stored):
    with change_flags({name: given}):
        assert getattr(config, name) == stored


def test_a_refused_change_changes_nothing():
    before = repr(config)
    with pytest.raises(ConfigError, match="float64, float32"):
        config.floatX = "int8"
    with pytest.raises(ConfigError, match="Did you mean 'device'"):
        config.devise = "cpu"
    with pytest.raises(ConfigError), change_flags(floatX="float16", mode="slow"):
        pass
    assert repr(config) == before
    assert not hasattr(config, "devise")


def test_change_flags_nests_decorates_and_restores():
    before = config.floatX

    @change_flags(floatX="float16")
    def inner():
        return config.floatX

    with pytest.raises(KeyError), change_flags({"floatX": "float32"}):
        assert [inner(), inner(), config.floatX] == ["float16", "float16", "float32"]
        raise KeyError
    assert config.floatX == before


def test_defaults_from_another_source_yield_to_the_users_flags(load, monkeypatch):
    loaded = load("device=auto")
    monkeypatch.setattr(configuration, "config", loaded)
    with change_flags(floatX="float16"):
        pass
    set_defaults({"device": "cpu", "floatX": "float32"}, "THEANO_FLAGS")
    assert (loaded.device, loaded.floatX) == ("auto", "float32")


def test_the_cache_folder_follows_xdg(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "SYMCL_FLAGS": ""}
    command = [sys.executable, "-c", "import symcl; print(symcl.config.base_compiledir)"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == str(tmp_path / "symcl")


def test_the_command_reports_a_bad_flag_without_a_traceback():
    environment = os.environ | {"SYMCL_FLAGS": "devise=cpu"}
    done = subprocess.run([sys.executable, "-m", "symcl", "devices"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("symcl: Unknown flag 'devise'")


def test_each_flag_is_documented():
    page = (Path(__file__).parent.parent / "docs" / "flags.md").read_text("utf-8")
    assert set(re.findall(r"^\| `([\w.]+)` \|", page, re.MULTILINE)) >= {flag.name for flag in FLAGS}


def test_compile_flags_follow_changes_and_serve_as_a_key():
    before = configuration.compile_flags()
    with change_flags(winograd=True, optimizer_excluding="Fusion"):
        during = configuration.compile_flags()
    with change_flags(verbose=False, cache_size="2GB"):
        assert configuration.compile_flags() == before
    assert (before.winograd, during.winograd, during.optimizer_excluding) == (False, True, "fusion")
    assert len({before, during, configuration.compile_flags()}) == 2
