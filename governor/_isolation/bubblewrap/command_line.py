"""A bwrap command line that runs one program by itself, with no keeper behind it."""

from __future__ import annotations

import os
from collections.abc import Mapping

from governor._isolation.bubblewrap.options import options_for
from governor._isolation.bubblewrap.plan import BubblewrapPlan
from governor.errors import SandboxNotAvailable

_SETPRIV = ("/usr/bin/setpriv", "/bin/setpriv")
# The third lets bwrap enter a working folder that is closed to all but its owner. setpriv gives up all three.
_NEEDED_TO_SWITCH = ("SETUID", "SETGID", "DAC_OVERRIDE")


def words_before_program(plan: BubblewrapPlan, callers_env: Mapping[bytes, bytes]) -> list[str]:
    words = [*options_for(plan, None), "--die-with-parent", *["--new-session"] * plan.policy.new_session]
    for name in sorted(callers_env.keys() - plan.env.keys()):
        words += ["--unsetenv", os.fsdecode(name)]
    for name, value in plan.env.items():
        if name == b"HOME" or value != callers_env.get(name):
            words += ["--setenv", os.fsdecode(name), os.fsdecode(value)]
    words += ["--chdir", plan.workdir]
    if not plan.owner:
        return [*words, "--"]
    words += [word for name in _NEEDED_TO_SWITCH for word in ("--cap-add", f"CAP_{name}")]
    for path in _SETPRIV:
        if not plan.view.hidden_part(path) and os.path.exists(plan.view.on_host(path)):
            dropped = ",".join("-" + name.lower() for name in _NEEDED_TO_SWITCH)
            ids = [f"--reuid={plan.owner[0]}", f"--regid={plan.owner[1]}", "--clear-groups"]
            return [*words, "--", path, *ids, f"--inh-caps={dropped}", "--"]
    raise SandboxNotAvailable(
        "as_owner needs /usr/bin/setpriv in the sandbox's view. "
        "Install util-linux and bind /usr, or set as_owner=False."
    )
