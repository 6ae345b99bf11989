"""git accepts the packs that Governor writes, and gives each blob the same id."""

import random
import subprocess

import pytest

from governor._git.packs import PackWriter


@pytest.mark.parametrize("hash_name", ["sha1", "sha256"])
def test_git_verifies_a_pack_and_reads_each_blob_from_it(tmp_path, hash_name):
    def git(*words, given=b""):
        return subprocess.check_output(["git", "-C", tmp_path, *words], input=given)

    git("init", "-q", "--bare", f"--object-format={hash_name}")
    sizes = [0, 15, 16, 2047, 2048, 300_000, 16, 1, 300_000]
    contents = [random.Random(size).randbytes(size) for size in sizes]
    with PackWriter(f"{tmp_path}/objects", hash_name) as pack:
        ids = [pack.add(len(content), [content[:100], content[100:]]) for content in contents]
    git("verify-pack", *tmp_path.glob("objects/pack/*.idx"))
    for blob_id, content in zip(ids, contents, strict=True):
        assert git("hash-object", "--stdin", given=content).decode() == blob_id + "\n"
        assert git("cat-file", "blob", blob_id) == content
