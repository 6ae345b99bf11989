"""Following symlinks as the kernel does, in real folders."""

import errno
import os
import tempfile

import pytest
from hypothesis import strategies as st

from governor._policy.hidden import HiddenPaths, matches
from governor._policy.links import trace
from unit.seeded import for_all

routes = st.lists(st.sampled_from(["a", "b", "dir", "dir", "..", ".", ""]), min_size=1, max_size=3).map("/".join)
targets = st.tuples(st.sampled_from(["./", "{root}/"]), routes).map("".join)


def build(root, links):
    os.makedirs(f"{root}/dir/dir")
    for place, target in links.items():
        os.symlink(target.format(root=root), f"{root}/{place}")


@for_all(st.fixed_dictionaries(dict.fromkeys(["a", "b", "dir/a", "dir/dir/b"], targets)), routes, examples=200)
def test_a_trace_ends_where_realpath_does_and_names_true_links(links, route):
    with tempfile.TemporaryDirectory() as root:
        build(root, links)
        path = f"{root}/{route}"
        try:
            passed, real = trace(path)
        except OSError as error:
            assert error.errno == errno.ELOOP and not os.path.exists(path)
            return
        assert real == os.path.realpath(path)
        assert all(os.readlink(link) == target for link, target in passed.items())
        assert all(os.path.realpath(folder) == folder for folder in map(os.path.dirname, passed))
        assert passed or real == os.path.normpath(path)


def test_every_link_of_a_chain_is_named(tmp_path):
    build(tmp_path, {"a": "b/a", "b": "{root}/dir", "dir/a": "../dir/dir", "unused": "dir"})
    links = {f"{tmp_path}/a": "b/a", f"{tmp_path}/b": f"{tmp_path}/dir", f"{tmp_path}/dir/a": "../dir/dir"}
    assert trace(f"{tmp_path}/a/file") == (links, f"{tmp_path}/dir/dir/file")
    assert trace("/../.") == ({}, "/")


def test_a_loop_is_the_kernels_error(tmp_path):
    build(tmp_path, {"a": "b", "b": "a"})
    with pytest.raises(OSError, match=os.strerror(errno.ELOOP)):
        trace(f"{tmp_path}/a")


@pytest.mark.parametrize("pattern", ["key[!0-9]", "key[^0-9]", "k?y*"])
def test_a_pattern_of_hide_reads_as_in_a_shell(pattern):
    assert HiddenPaths([f"/work/**/{pattern}"]).names_in("/work/src", ["keys", "other"]) == ["keys"]
    assert matches(pattern, "key1") == (pattern == "k?y*")
