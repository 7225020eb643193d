"""What the package asks for when it is installed."""

from configparser import ConfigParser
from pathlib import Path

import pytest
from packaging.requirements import Requirement


@pytest.mark.parametrize("version", ["0.6.0", "0.6.0a"], ids=["released", "from git"])
def test_the_bound_admits_avalanche(version):
    setup = ConfigParser()
    setup.read(Path(__file__).parents[1] / "setup.cfg")
    listed = map(Requirement, setup["options"]["install_requires"].strip().splitlines())
    assert version in next(r for r in listed if r.name == "avalanche-lib").specifier
