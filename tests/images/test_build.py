"""Building Dockerfiles, with an old buildah and a new one."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import callers
from support.buildah import PROGRAMS, judged
from support.command import pull
from support.images import ARCHITECTURE, entry, on_image, tar_of
from support.programs import MIB

from governor import SANDBOX_WORKSPACE, SandboxNotAvailable, SandboxPolicyError, build_image, run_sandboxed

RANDOM = "cat /proc/sys/kernel/random/uuid"
NEW = pytest.param("conda-forge", marks=pytest.mark.new_buildah)
with_each_buildah = pytest.mark.parametrize("buildah", ["debian", NEW], indirect=True)
with_new_buildah = pytest.mark.parametrize("buildah", [NEW], indirect=True)


@pytest.fixture(autouse=True)
def buildah(request, on_disk, monkeypatch):
    """It is first on PATH, with none of the programs that came with it. The skopeo beside it reaches no registry."""
    program = PROGRAMS[getattr(request, "param", "debian")]
    assert os.path.exists(program), "run `make buildah`"
    (on_disk / "bin").mkdir()
    (on_disk / "bin/buildah").symlink_to(program)
    (on_disk / "bin/skopeo").write_text("#!/bin/sh\nexit 1\n")
    (on_disk / "bin/skopeo").chmod(0o755)
    monkeypatch.setenv("PATH", f"{on_disk}/bin:{os.environ['PATH']}")
    return program


@pytest.fixture
def ground(make_image):
    source = make_image(tar_of(entry("srv/a"), entry("srv/b")), tar_of(entry("srv/.wh.a")), Env=["A=base"])
    pull(source, "ground:latest")
    return source


@pytest.fixture
def context(ground, work):
    return work


@pytest.fixture
def store_image(make_image):
    """An image whose /which holds this text."""

    def store_image(name, text):
        pull(make_image(tar_of(entry("which", text.encode())), name="other"), name)

    return store_image


@pytest.fixture
def agrees(buildah, ground):
    """Whether /out in Governor's image has this text. When root runs the tests, buildah alone must give it too."""

    def agrees(context, text):
        if os.geteuid() == 0:
            assert judged(buildah, ground, context) == text
        return built(context) == text

    return agrees


def built(context, dockerfile_text=None, **options):
    """What /out holds in the image."""
    if dockerfile_text:
        (context / "Dockerfile").write_text(dockerfile_text)
    result = run_sandboxed(["cat", "/out"], on_image(build_image(context, **options)))
    result.check_returncode()
    return result.stdout.decode()


@with_each_buildah
def test_a_dockerfile_builds_on_a_stored_image_with_a_cache(context, store):
    text = """\ufeffARG BASE=none
FROM ${BASE} AS tools
RUN cat /proc/sys/kernel/random/uuid >/stamp && ls /sys >>/stamp
FROM ground
COPY --from=tools /stamp /
WORKDIR /app
COPY a .
RUN touch /srv/c && chown 1000 /srv/c && \\
    rm /srv/b
VOLUME /srv
ENV B=built
CMD cat a /stamp; ls /srv; echo $A $B
"""
    (context / "Dockerfile").write_bytes(text.replace("\n", "\r\n").encode())
    base_layers = set((store / "layers").iterdir())
    name = build_image(context, build_args={"BASE": "ground"})
    one, stamp, *rest = callers.words([*callers.GOVERNOR, "run", "--image", name])
    assert (one, rest) == ("one", ["c", "base", "built"])
    assert len(set((store / "layers").iterdir()) - base_layers) <= 4
    (context / "unused").touch()
    assert build_image(context, build_args={"BASE": "ground"}) == name
    (context / "a").write_text("two\n")
    build = [*callers.GOVERNOR, "image", "build", context, "--tag", "mine", "--build-arg", "BASE=ground"]
    assert callers.words(build) == ["mine:latest"]
    assert run_sandboxed(["cat", "a", "/stamp"], on_image("mine")).stdout.decode().split() == ["two", stamp]


def test_a_failed_build_shows_the_step_and_its_output_and_a_hog_meets_the_limit(context):
    (context / "Dockerfile").write_text("FROM ground\nRUN printf earlier\nRUN echo the-$A-reason; exit 3\n")
    with pytest.raises(SandboxPolicyError, match=r"(?s)failed at STEP 3/3: RUN echo the.*the-base-reason") as raised:
        build_image(context)
    assert "earlier" not in str(raised.value)
    assert "too old" not in str(raised.value)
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
    with pytest.raises(SandboxPolicyError, match="hides all of the build's context"):
        build_image(work, dockerfile="a", policy=SANDBOX_WORKSPACE.replace(hide=[work.parent]))
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SandboxNotAvailable, match="Install the buildah package"):
        build_image(work, dockerfile="a")


@with_each_buildah
def test_a_step_gets_the_file_that_it_mounts(context, on_disk, agrees):
    assert built(context, "FROM ground\nRUN --mount=type=bind,source=a,target=/a cat /a >/out\n") == "one\n"
    other = shutil.copytree(context, on_disk / "second task")
    (other / "a").write_text("two\n")
    assert agrees(other, "two\n")
    (context / "a").write_text("six\n")
    assert built(context) == "six\n"


@with_each_buildah
def test_a_step_gets_the_stage_and_the_image_that_it_mounts(context, store_image):
    text = """FROM scratch AS files
COPY a /
FROM ground
RUN --mount=type=bind,from=files,target=/f --mount=type=bind,from=tools:1,target=/t cat /f/a /t/which >/out
"""
    store_image("tools:1", "old")
    for content in ("one ", "two ", "one "):  # The third time, a shared cache would have the stage too.
        (context / "a").write_text(content)
        assert built(context, text) == content + "old"
    store_image("tools:1", "new")
    assert built(context) == "one new"


@with_each_buildah
def test_a_build_never_writes_to_its_context(context, agrees):
    step = "rm /src/a && touch /src/new && ls /src >/out"
    (context / "Dockerfile").write_text(f"FROM ground\nRUN --mount=type=bind,target=/src,rw {step}\n")
    assert agrees(context, "Dockerfile\nnew\n")
    (context / "link").symlink_to(context)
    with pytest.raises(SandboxPolicyError, match=r"failed at STEP 2|leads out of the context"):
        built(context, f"FROM ground\nRUN --mount=type=bind,source=link,target=/src,rw {step}\n")
    assert sorted(os.listdir(context)) == ["Dockerfile", "a", "link"]


@with_each_buildah
def test_what_is_ignored_or_hidden_is_in_no_image(ground, on_disk):
    context = on_disk / "task [1]"
    for name in ("kept", "solution.sh", ".env", "sub/.env", "keys/id"):
        (context / name).parent.mkdir(parents=True, exist_ok=True)
        (context / name).write_text("x")
    (context / ".dockerignore").write_text("kept\n")
    (context / "Dockerfile.dockerignore").write_bytes("\ufeffsolution.sh\r\n*ockerfile*\r\n.dockerignore\r\n".encode())
    hiding = SANDBOX_WORKSPACE.replace(hide=[f"{on_disk}/**/.env", f"{context}/keys", "/elsewhere"])
    listing = "cd /app && find . -type f | sort >/out"
    copying = f"FROM ground\nCOPY . /app\nRUN {listing}\n"
    assert built(context, copying).split() == ["./.env", "./kept", "./keys/id", "./sub/.env"]
    assert built(context, policy=hiding) == "./kept\n"
    assert built(context, f"FROM ground\nRUN --mount=type=bind,target=/app {listing}\n", policy=hiding) == "./kept\n"


def test_a_context_may_hold_the_store_or_have_everything_ignored(ground, on_disk, work):
    assert "store" not in built(on_disk, "FROM ground\nCOPY . /app\nRUN ls /app >/out\n").split()
    (work / ".dockerignore").write_text("*\n")
    assert built(work, "FROM ground\nRUN --mount=type=bind,target=/app ls -A /app >/out\n") == ""


@with_each_buildah
def test_only_the_images_that_the_build_needs_are_looked_for(context):
    text = f"""ARG V=1
FROM absent AS base-other
FROM --platform=$BUILDPLATFORM grou${{V:+nd}} AS base-{ARCHITECTURE}
FROM base-${{TARGETARCH}}
ARG TARGETOS
RUN echo $TARGETOS >/out
"""
    assert built(context, text) == "linux\n"
    with pytest.raises(SandboxNotAvailable, match=r"absent:latest .* not in the store"):
        built(context, "FROM absent\n")


@with_each_buildah
def test_each_name_means_its_own_stored_image(context, store_image, ground):
    pinned = f"example.test/pinned:1@sha256:{'1' * 64}"
    store_image("team/tools:1", "team's ")
    store_image("tools:1", "plain ")
    store_image(pinned, "pinned")
    text = f"""ARG BASE={pinned}
FROM $BASE
COPY --from=team/tools:1 /which /1
COPY --from=tools:1 /which /2
RUN cat /1 /2 /which >/out
"""
    assert built(context, text) == "team's plain pinned"
    with pytest.raises(SandboxPolicyError, match="no other platform"):
        built(context, "FROM --platform=linux/s390x ground\n")
    with pytest.raises(SandboxPolicyError, match="rejected by policy"):
        built(context, f"FROM {ground}\n")


@with_each_buildah
def test_shell_and_onbuild_are_inherited(context):
    text = 'FROM ground\nSHELL ["/bin/env", "B=shell", "sh", "-c"]\nONBUILD RUN echo trigger >/out\n'
    (context / "Dockerfile").write_text(text)
    build_image(context, tag="parent")
    assert built(context, "FROM parent\nRUN echo $B >>/out\n") == "trigger\nshell\n"


def test_a_bases_volumes_are_inherited_and_keep_what_a_step_writes(make_image, work):
    pull(make_image(Volumes={"/srv": {}, "/absent": {}}), "ground:latest")
    (work / "Dockerfile").write_text("FROM ground\nRUN touch /srv/c\n")
    assert run_sandboxed(["ls", "-d", "/absent", "/srv/c"], on_image(build_image(work))).stdout == b"/absent\n/srv/c\n"


def test_a_bases_file_keeps_its_extended_attributes_when_a_step_changes_it(make_image, work, store):
    pull(make_image(tar_of(entry("marked", pax_headers={"SCHILY.xattr.user.mark": "kept"}))), "ground:latest")
    (work / "Dockerfile").write_text("FROM ground\nRUN echo more >>/marked\n")
    build_image(work)
    assert [os.getxattr(path, "user.mark") for path in store.glob("layers/*/files/marked")] == [b"kept"] * 2


NEWER_SYNTAX = {
    "RUN cat >/out << 'END'\nfrom pathlib import Path\nEND\n": "from pathlib import Path\n",
    "RUN <<END\necho one >/out\nEND\n": "one\n",
    "RUN --network=none echo one >/out\n": "one\n",
    "COPY --link a /out\n": "one\n",
    "VOLUME /srv\nRUN touch /srv/c\nRUN ls /srv >/out\n": "b\nc\n",
}


@with_new_buildah
def test_a_new_buildah_builds_the_newer_syntax(context, agrees):
    for steps, wanted in NEWER_SYNTAX.items():
        (context / "Dockerfile").write_text(f"FROM ground\n{steps}")
        assert agrees(context, wanted)


def test_an_old_buildah_builds_the_newer_syntax_or_says_how_to_get_a_new_one(context):
    for steps, wanted in NEWER_SYNTAX.items():
        try:
            said = built(context, f"FROM ground\n{steps}")
        except SandboxPolicyError as error:
            said = str(error)
        assert said == wanted or "-c conda-forge buildah" in said


def test_a_server_that_a_step_leaves_running_does_not_hold_the_build(context):
    policy = SANDBOX_WORKSPACE.replace(wall_seconds=100)
    assert built(context, "FROM ground\nRUN sleep 200 & echo left >/out\n", policy=policy) == "left\n"


def test_a_build_is_skipped_until_its_context_its_arguments_or_a_base_changes(work, store_image):
    store_image("tools:1", "old")
    # Such a step never comes from the shared cache, so each build that runs gives another image.
    text = f"FROM tools:1\nARG V\nRUN --mount=type=bind,from=tools:1,target=/t {RANDOM} >/out\n"
    (work / "Dockerfile").write_text(text)
    with ThreadPoolExecutor() as threads:
        names = list(set(threads.map(build_image, [work] * 3)))
    assert len(names) == 1
    assert built(work, tag="again") == built(work)

    def runs_once(**options):
        names.append(build_image(work, **options))
        return names[-1] not in names[:-1] and build_image(work, **options) == names[-1]

    before = (work / "a").stat()
    (work / "a").write_text("two\n")
    os.utime(work / "a", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert runs_once()
    store_image("tools:1", "new")
    assert runs_once()
    callers.words([*callers.GOVERNOR, "image", "rm", names[-1]])
    assert runs_once()
    assert runs_once(build_args={"V": "2"})


def test_prune_counts_the_cache_that_it_removes(context):
    filling = "head -c 30000000 /dev/urandom >/big && ln /big /same && touch /out"
    built(context, f"FROM ground AS big\nRUN {filling}\nFROM ground\nCOPY --from=big /out /\n")
    *_, size, unit, _, _ = callers.words([*callers.GOVERNOR, "prune"])
    assert unit == "MiB"
    assert 30 < float(size) < 40  # The cache also has the base, of about 3 MiB.
    assert callers.words([*callers.GOVERNOR, "prune"])[-4:-2] == ["0", "B"]


@with_each_buildah
def test_a_mounted_link_does_not_lead_a_step_to_the_hosts_files(context, on_disk):
    (on_disk / "private").write_text("the host's")
    (context / "link").symlink_to(on_disk / "private")
    assert built(context, "FROM ground\nRUN --mount=type=bind,source=a,target=/a cat /a >/out\n") == "one\n"
    with pytest.raises(SandboxPolicyError, match="link"):
        built(context, "FROM ground\nRUN --mount=type=bind,source=link,target=/a cat /a >/out\n")
