"""A one-off launch under Landlock, beside sandlock's with the same view and limits."""

from importlib.util import find_spec

from harness import BACKENDS, alternate, ratio_row, scaled, workers


def measure():
    contenders = {"subprocess.run": ("subprocess",), "Governor": ("governor-landlock", BACKENDS[0])}
    if find_spec("sandlock"):
        import sandlock

        if sandlock.landlock_abi_version() >= sandlock.min_landlock_abi():
            contenders["sandlock"] = ("sandlock",)
    with workers(contenders) as started:
        times = alternate(started, scaled(15, 5), scaled(0.25, 1))
    ratio_row(f"Landlock, {BACKENDS[0]} / subprocess.run", times["Governor"], times["subprocess.run"]).report()
    if "sandlock" in times:
        ratio_row(f"Landlock, {BACKENDS[0]} / sandlock", times["Governor"], times["sandlock"], at_most=0.4).report()
