"""Adapters through the real huggingface_hub client, against a hub of our own on loopback."""

import hashlib
import http.server
import json
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from prelayer import PromptAdapterRequest, load_config, load_soft_prompt
from support import adapter_path

CONFIG, SAFE, BIN = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"


def files_of(name, prefix=""):
    return {prefix + file.name: file.read_bytes() for file in adapter_path(name).iterdir()}


def rows_of(name):
    return load_soft_prompt(adapter_path(name))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves `revisions` of owner/repo. `faults` gives a file's status and error code instead."""
    state = SimpleNamespace(revisions={"main": {}}, faults={})

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def do_HEAD(self):
            parts = self.path.partition("?")[0].split("/")
            is_listing = parts[1] == "api"
            revision, name = (parts[6], "") if is_listing else (parts[4], "/".join(parts[5:]))
            files = state.revisions.get(revision)
            if files is None or name in state.faults:
                (status, code), body = state.faults.get(name, (404, "RevisionNotFound")), b""
            elif is_listing:
                listing = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in files]
                status, code, body = 200, None, json.dumps(listing).encode()
            else:
                status, code, body = (200, None, files[name]) if name in files else (404, "EntryNotFound", b"")
            self.send_response(status)
            self.send_header("X-Repo-Commit", hashlib.sha1(revision.encode()).hexdigest())
            self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            if code:
                self.send_header("X-Error-Code", code)
            self.end_headers()
            return body

        def log_message(self, *args):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", huggingface_hub.HfApi(address).list_repo_files)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's retries
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    yield state
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("status, error, words", [(403, PermissionError, "forbids"), (500, OSError, "failed to give")])
def test_a_bin_file_never_stands_in_for_safetensors_that_fail_to_come(hub, status, error, words):
    hub.revisions["main"] = files_of("bin") | {SAFE: b""}
    hub.faults[SAFE] = status, None
    with pytest.raises(error, match=f"{words} .*{SAFE}.*{status}") as caught:
        load_soft_prompt("owner/repo")
    assert not isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("load, name", [(load_soft_prompt, CONFIG), (load_config, "config.json")])
def test_a_gated_repo_says_so(hub, load, name, status):
    hub.faults[name] = status, "GatedRepo"
    with pytest.raises(PermissionError, match="is gated.*ask for access.*owner/repo"):
        load("owner/repo")


@pytest.mark.parametrize("name, prefix", [("cpt", ""), ("bin", ""), ("cpt", "support/"), ("bin", "support/")])
def test_what_was_loaded_once_loads_offline(hub, monkeypatch, name, prefix):
    hub.revisions["main"] = files_of(name, prefix)
    assert torch.equal(load_soft_prompt("owner/repo"), rows_of(name))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.revisions.clear()
    assert torch.equal(load_soft_prompt("owner/repo"), rows_of(name))
    with pytest.raises(FileNotFoundError, match="owner/other"):
        load_soft_prompt("owner/other")


def test_offline_a_cached_subfolder_does_not_stand_in_for_the_root(hub, monkeypatch):
    hub.revisions["main"] = files_of("bf16") | files_of("cpt", "other/")
    assert torch.equal(load_soft_prompt("owner/repo", subfolder="other"), rows_of("cpt"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(FileNotFoundError, match=CONFIG):
        load_soft_prompt("owner/repo")


def test_a_revision_and_a_subfolder(hub):
    hub.revisions = {"main": files_of("bf16"), "v2": files_of("cpt", "a/") | files_of("p-tuning", "b/")}
    assert torch.equal(load_soft_prompt("owner/repo", revision="v2", subfolder="b"), rows_of("p-tuning"))
    request = PromptAdapterRequest.from_path("owner/repo", 1, revision="v2", subfolder="a")
    assert torch.equal(load_soft_prompt(request.prompt_adapter_local_path), rows_of("cpt"))
    with pytest.raises(ValueError, match=r"2 adapters, \['a', 'b'\]: give the subfolder"):
        load_soft_prompt("owner/repo", revision="v2")
    with pytest.raises(FileNotFoundError, match="has no revision 'v3'"):
        load_soft_prompt("owner/repo", revision="v3")


def test_a_local_folder_takes_a_subfolder_but_no_revision():
    folder = adapter_path("cpt").parent
    assert torch.equal(load_soft_prompt(folder, subfolder="cpt"), rows_of("cpt"))
    with pytest.raises(ValueError, match="revision is 'v2', but .* is a local path"):
        load_soft_prompt(folder / "cpt", revision="v2")
    with pytest.raises(ValueError, match="subfolder must lie within.*'../cpt'"):
        load_soft_prompt(folder / "bin", subfolder="../cpt")
