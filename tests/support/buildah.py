"""The two buildahs that builds are tested with, and each on its own as the judge of what a build should give."""

import json
import os
import subprocess
import tempfile

from support.host import CHECKOUT

PROGRAMS = {"debian": "/usr/bin/buildah", "conda-forge": str(CHECKOUT / "build/buildah/bin/buildah")}

# buildah binds /sys into each step, so it gets a mount namespace in which that is empty.
_JUDGE = """
program=$1 base=$2 context=$3; shift 3
mount -t tmpfs none /sys
mount -t tmpfs none "$PWD" && cd "$PWD"
cp -a "$context" context
touch netavark && chmod +x netavark
printf '[engine]\\nhelper_binaries_dir = ["%s"]\\n[network]\\nnetwork_config_dir = "%s"\\n' "$PWD" "$PWD" >settings
echo "$POLICY" >policy
export CONTAINERS_CONF_OVERRIDE=$PWD/settings TMPDIR=$PWD
buildah() { "$program" --root "$PWD/storage" --runroot "$PWD/run" --storage-driver vfs "$@"; }
buildah tag "$(buildah pull -q --signature-policy policy "$base")" ground
buildah bud --no-cache --format docker --isolation chroot --pull-never --signature-policy policy \\
    --ulimit "nofile=$(ulimit -n)" --ulimit nproc=1000 --iidfile id "$@" context >&2
cat "$(buildah mount "$(buildah from --signature-policy policy "$(cat id)")")/out"
"""


def judged(program, base, context, *options):
    """What /out holds after buildah alone has built a copy of the context, with no cache and `base` as `ground`."""
    policy = json.dumps({"default": [{"type": "insecureAcceptAnything"}]})
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            ["unshare", "--mount", "bash", "-ec", _JUDGE, "-", program, base, context, *options],
            cwd=folder,
            env=os.environ | {"POLICY": policy},
            capture_output=True,
            text=True,
        )
    assert done.returncode == 0, done.stderr
    return done.stdout
