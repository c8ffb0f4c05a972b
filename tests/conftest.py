"""Turns a skip for a missing package into a failure if PERISHABLE_REQUIRE_IMPORTS is set, as it is in CI.

PERISHABLE_OPTIONAL_IMPORTS lists substrings of the package names that may still be missing.
"""

import os

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_on_missing_import((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return fail_on_missing_import((yield))


def fail_on_missing_import(report):
    if os.environ.get("PERISHABLE_REQUIRE_IMPORTS") and report.skipped:
        _, is_missing, package = str(report.longrepr).partition("could not import")
        optional_names = os.environ.get("PERISHABLE_OPTIONAL_IMPORTS", "").split()
        if is_missing and not any(name in package for name in optional_names):
            report.outcome, report.longrepr = "failed", str(report.longrepr)
    return report
