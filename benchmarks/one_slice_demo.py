"""The demo's training script, with every signal aimed at slice 0. It takes the same arguments."""

import runpy

from elastic_fsm.demo import constants

constants.FAULTS = tuple((step, 0, name) for step, _, name in constants.FAULTS)
runpy.run_module("elastic_fsm.demo.script")
