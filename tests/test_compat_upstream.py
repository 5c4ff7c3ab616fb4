"""Runs the elastic test that pathwaysutils ships, with our module in place of theirs."""

import importlib
import os
import unittest

from elastic_fsm.compat import elastic


def test_pathwaysutils_own_elastic_test_passes_against_our_module(monkeypatch):
    # Importing their test changes XLA_FLAGS. This has the variable put back afterwards.
    monkeypatch.setenv("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
    their_test = importlib.import_module("pathwaysutils.test.elastic_simulated_fault_integration_test")
    monkeypatch.setattr(their_test, "elastic", elastic)
    result = unittest.TestResult()
    unittest.defaultTestLoader.loadTestsFromModule(their_test).run(result)
    assert [traceback for _, traceback in result.failures + result.errors] == []
    assert (result.testsRun, result.skipped) == (6, [])
