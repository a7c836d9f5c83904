"""The markers that are derived for each test, and so the choice of the quick tests."""

import subprocess
from types import SimpleNamespace

import pytest

from harness import worlds
from tests.support import markers
from tests.support.servers import require


def marked(request):
    return {marker.name for marker in request.node.iter_markers()} - {"parametrize"}


def start_ranks():
    return [worlds.run(2, print) for _ in range(2)]


@pytest.fixture
def program():
    return subprocess.run


@pytest.fixture
def moto():
    """Takes the place of the server, of which only the name matters here."""


@pytest.fixture
def reference():
    """Takes the place of the slow fixture, of which only the name matters here."""


def test_a_plain_test_is_quick(request):
    assert marked(request) == {"quick"}


def test_ranks_are_found_through_a_helper(request):
    assert start_ranks and marked(request) == {"multiprocess"}


def test_a_subprocess_is_found_through_a_fixture(request, program):
    assert marked(request) == {"multiprocess"}


def test_a_server_is_found_by_its_fixture(request, moto):
    assert marked(request) == {"server"}


def test_a_server_is_found_by_the_check_that_it_is_installed(request):
    assert require and marked(request) == {"server"}


@pytest.mark.parametrize(("store", "expected"), [("minio", "server"), ("disk", "quick")])
def test_a_server_is_found_by_a_parameter(request, store, expected):
    assert marked(request) == {expected}


def test_a_costly_fixture_makes_a_test_slow(request, reference):
    assert marked(request) == {"slow"}


@pytest.mark.representative
def test_a_representative_test_is_quick_whatever_it_needs(request, moto):
    assert marked(request) == {"representative", "server", "quick"}


@pytest.mark.representative("kept")
@pytest.mark.parametrize("case", ["kept", "other"])
def test_only_the_representative_cases_are_quick(request, case):
    assert ("quick" in marked(request)) == (case == "kept")


def test_a_representative_case_that_does_not_exist_is_reported():
    marker = pytest.mark.representative("a", "gone").mark
    item = SimpleNamespace(nodeid="file.py::test[a]", iter_markers=lambda name: [marker])
    assert markers.unknown_cases([item]) == ["file.py::test[gone]"]
