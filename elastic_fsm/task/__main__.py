import os
import sys

from elastic_fsm.task.arguments import read_task
from elastic_fsm.task.keeper import fork_and_keep
from elastic_fsm.task.ledger import Ledger

task = read_task(sys.argv[1:], os.environ)
ledger = Ledger(task)
fork_and_keep(task, ledger)

from elastic_fsm.task.script import run_script  # noqa: E402 (only the child imports JAX)

run_script(task, ledger)
