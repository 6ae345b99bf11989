from release.promises import say


def numbers(version):
    return [int(number) for number in version.split(".")]


def test_the_version_is_newer_than_each_release(samples):
    """A folder's name is a version, and then a commit if several releases had that version."""
    program, version = say("--version").split()
    assert program == "governor" and numbers(version) > numbers(samples.name.partition("-")[0])
