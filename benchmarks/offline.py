"""Gathers the wheels that `make gpu` needs, and installs them where there is torch but no network.

It imports only the standard library, as it runs before anything is installed.
"""

import argparse
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[1]
_UNUSED = {"graphviz", "huggingface-hub", "python-calamine"}  # by the tests and the table
_FOR_TESTS = {"beartype", "hypothesis", "pytest", "pytest-xdist"}
# pip cannot leave out one dependency. So what needs torch is fetched alone, and its other needs are named.
_ON_TORCH, _THEIR_NEEDS = {"pyro-ppl", "torchvision"}, ["opt-einsum", "pyro-api"]
_VISION_AHEAD = 15  # torchvision 0.26 is built for torch 2.11
_NEWEST_GLIBC = 28  # as torch's own wheels ask for


def download(wheels: Path, python: str, torch: str, have: Path | None) -> None:
    """For Linux on x86-64. `have` is what `pip list` printed there, and those packages are left out."""
    if not (release := re.fullmatch(r"2\.(\d+)(\.\d+)?(\+\w+)?", torch)):
        sys.exit(f"TORCH must be a version such as 2.11.0, not {torch!r}.")
    if have and not have.is_file():
        sys.exit(f"{have}: no such file")
    there = set(map(_name, have.read_text().splitlines())) if have else set()
    there -= {"setuptools"}  # pip builds cbns apart from what is installed
    project, needed = _project(), _requirements()
    vision = f"torchvision==0.{int(release[1]) + _VISION_AHEAD}{release[2] or '.0'}"
    others = [text for name, text in needed.items() if name not in _ON_TORCH]
    platforms = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, _NEWEST_GLIBC + 1))]
    with tempfile.TemporaryDirectory() as fetched:
        fetch = ["download", "--dest", fetched, "--only-binary", ":all:", "--python-version", python]
        fetch += [f"--platform={platform}_x86_64" for platform in platforms]
        _pip(sys.executable, *fetch, "--no-deps", needed["pyro-ppl"], vision)
        _pip(sys.executable, *fetch, *others, *_THEIR_NEEDS, *project["build-system"]["requires"])
        wheels.mkdir(parents=True, exist_ok=True)
        for wheel in Path(fetched).iterdir():
            if _name(wheel.name.partition("-")[0]) not in there:
                shutil.copy(wheel, wheels)
    sizes = [wheel.stat().st_size for wheel in wheels.glob("*.whl")]
    print(f"{wheels} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB in all.")


def install(wheels: Path, environment: Path) -> None:
    """Into a new environment that sees this Python's packages, and leaves them as they are."""
    if not any(wheels.glob("*.whl")):
        sys.exit(f"{wheels} holds no wheels. Run `make gpu-wheels` where there is a network, and copy it.")
    earlier = (environment / "pyvenv.cfg").exists()  # perhaps of another Python; no other folder is emptied
    venv.create(environment, system_site_packages=True, clear=earlier, symlinks=True)
    # If this Python is itself in an environment, as torch often is, its packages are not the system's.
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in site.getsitepackages()]
    (packages / "outer.pth").write_text("".join(lines))
    offline = [environment / "bin/python", "install", "--no-compile", "--no-index", "--find-links", wheels]
    _pip(*offline, *_requirements().values())
    _pip(*offline, "--no-deps", "--ignore-installed", _ROOT)


def _project() -> dict:
    return tomllib.loads((_ROOT / "pyproject.toml").read_text())


def _requirements() -> dict[str, str]:
    """By name, with the project's own ranges."""
    project = _project()["project"]
    tests = [text for text in project["optional-dependencies"]["dev"] if _name(text) in _FOR_TESTS]
    named = {_name(text): text for text in project["dependencies"] + tests}
    return {name: text for name, text in named.items() if name not in {*_UNUSED, "torch"}}


def _name(requirement: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def _pip(python: object, *arguments: object) -> None:
    command = [python, "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    if status := subprocess.run(list(map(str, command))).returncode:
        sys.exit(status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for work in (download, install):
        command = commands.add_parser(work.__name__, description=work.__doc__)
        command.add_argument("wheels", type=Path)
        command.set_defaults(work=work)
    commands.choices["download"].add_argument("--python", required=True)
    commands.choices["download"].add_argument("--torch", required=True)
    commands.choices["download"].add_argument("--have", type=Path)
    commands.choices["install"].add_argument("environment", type=Path)
    arguments = vars(parser.parse_args())
    arguments.pop("work")(**arguments)
