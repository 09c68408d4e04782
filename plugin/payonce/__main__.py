from payonce.cli import main

main(prog_name="payonce")
