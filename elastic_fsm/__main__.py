from elastic_fsm.cli import main

main(prog_name="elastic-fsm")
