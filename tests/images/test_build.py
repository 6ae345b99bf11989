"""Building Dockerfiles."""

import pytest
from support import callers
from support.images import entry, on_image, tar_of
from support.programs import MIB

from governor import SANDBOX_WORKSPACE, SandboxNotAvailable, SandboxPolicyError, build_image, run_sandboxed
from governor._images.dockerfile import with_images_replaced
from governor._images.pulling import obtain


@pytest.fixture
def context(make_image, work):
    obtain(
        make_image(tar_of(entry("srv/a"), entry("srv/b")), tar_of(entry("srv/.wh.a")), Env=["A=base"]), "ground:latest"
    )
    return work


def test_a_dockerfile_builds_on_a_stored_image_with_a_cache(context, store):
    text = """\ufeffARG BASE=none
FROM ${BASE} AS tools
RUN cat /proc/sys/kernel/random/uuid >/stamp && ls /sys >>/stamp
FROM ground
COPY --from=tools /stamp /
WORKDIR /app
COPY --link a .
VOLUME /srv
RUN touch /srv/c && chown 1000 /srv/c && \\
    rm /srv/b
ENV B=built
CMD cat a /stamp; ls /srv; echo $A $B
"""
    (context / "Dockerfile").write_bytes(text.replace("\n", "\r\n").encode())
    base_layers = set((store / "layers").iterdir())
    name = build_image(context, build_args={"BASE": "ground"})
    one, stamp, *rest = callers.words([*callers.GOVERNOR, "run", "--image", name])
    assert (one, rest) == ("one", ["c", "base", "built"])
    assert len(set((store / "layers").iterdir()) - base_layers) <= 4
    assert build_image(context, build_args={"BASE": "ground"}) == name
    (context / "a").write_text("two\n")
    build = [*callers.GOVERNOR, "image", "build", context, "--tag", "mine", "--build-arg", "BASE=ground"]
    assert callers.words(build) == ["mine:latest"]
    assert run_sandboxed(["cat", "a", "/stamp"], on_image("mine")).stdout.decode().split() == ["two", stamp]


def test_a_failed_build_shows_the_step_and_its_output_and_a_hog_meets_the_limit(context):
    (context / "Dockerfile").write_text("FROM ground\nRUN echo earlier\nRUN echo the-$A-reason; exit 3\n")
    with pytest.raises(SandboxPolicyError, match=r"(?s)failed at STEP 3/3: RUN echo the.*the-base-reason") as raised:
        build_image(context)
    assert "earlier" not in str(raised.value)
    (context / "hog").write_text("FROM ground\nRUN misbehave hog 400 sleep 1\n")
    with pytest.raises(SandboxPolicyError, match="out of memory"):
        build_image(context, dockerfile="hog", policy=SANDBOX_WORKSPACE.replace(memory_bytes=256 * MIB))
    assert build_image(context, dockerfile="hog", tag="hog") == "hog:latest"


def test_bad_arguments_are_refused_before_anything_starts(work, monkeypatch):
    with pytest.raises(SandboxPolicyError, match=r"no file .*/Dockerfile"):
        build_image(work)
    with pytest.raises(SandboxPolicyError, match="is not a folder"):
        build_image(work / "a")
    with pytest.raises(SandboxPolicyError, match="lower case"):
        build_image(work, dockerfile="a", tag="Mine")
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SandboxNotAvailable, match="Install the buildah package"):
        build_image(work, dockerfile="a")


def test_only_the_images_that_a_dockerfile_names_are_replaced():
    text = """# FROM comment
arg V=3
from --platform=linux/amd64 \\
    @py:$V as One
FROM one
COPY --from=@uv:${U:-1} /a /
COPY --from=0 / /
RUN --mount=type=bind,from=@tools,target=/t python -c '\\
# A comment.
from os import path' --from=word
RUN python <<END
from sys import argv
END
FROM scratch
"""
    wanted = text.replace("@py:$V", "PY:4").replace("@uv:${U:-1}", "UV:1").replace("@tools", "TOOLS")
    assert with_images_replaced(text.replace("@", ""), {"V": "4"}, str.upper) == wanted


def test_from_sees_only_the_arguments_before_the_first_stage():
    text = "ARG B=one\nFROM $B\nARG B=two\nCOPY --from=$B / /\nFROM $B\n"
    wanted = "ARG B=one\nFROM ONE\nARG B=two\nCOPY --from=TWO / /\nFROM ONE\n"
    assert with_images_replaced(text, {}, str.upper) == wanted
