"""For pytest, in a round of `gpu_check`."""

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--first-only", action="store_true", help="run only the first test that is selected")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--first-only"):
        del items[1:]


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    """Prints a traceback at once, since the round may end before the tests do."""
    if report.failed:
        print(f"\n{report.longreprtext}", flush=True)
