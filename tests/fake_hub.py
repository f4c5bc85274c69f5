"""Stands in for the Hugging Face Hub, inside the process. No request reaches a network."""

import contextlib
import hashlib
import sys
import time
import types

import huggingface_hub
import pytest
from huggingface_hub.utils import _http


def _answer(http, request, revisions, is_down):
    path = request.url.path
    if is_down(path):
        return http.Response(503)
    revision, _, name = path.partition("/resolve/")[2].partition("/")
    commits = {hashlib.sha1(branch.encode()).hexdigest(): branch for branch in revisions}
    branch = commits.get(revision, revision)
    if "/tree/" in path:
        return http.Response(200, json=[])
    if branch not in revisions:
        return http.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
    headers = {"X-Repo-Commit": hashlib.sha1(branch.encode()).hexdigest()}
    if not (revisions[branch] / name).is_file():
        # A mirror leaves the reason out.
        is_mirror = path.startswith("/mirrored/")
        reason = {} if is_mirror else headers | {"X-Error-Code": "EntryNotFound"}
        return http.Response(404, headers=reason)
    data = (revisions[branch] / name).read_bytes()
    headers |= {"ETag": hashlib.sha1(data).hexdigest(), "Content-Length": str(len(data))}
    return http.Response(200, headers=headers, content=data if request.method == "GET" else b"")


@contextlib.contextmanager
def fake_hub(cache, revisions, is_down=lambda path: False):
    """`revisions` has a folder for each branch of the one repository, whatever its name."""
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    transport = http.MockTransport(lambda request: _answer(http, request, revisions, is_down))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        patch.setattr(
            _http, "time", types.SimpleNamespace(**vars(time) | {"sleep": lambda _: None})
        )
        huggingface_hub.set_client_factory(lambda: http.Client(transport=transport))
        try:
            yield
        finally:
            huggingface_hub.set_client_factory(_http.default_client_factory)
