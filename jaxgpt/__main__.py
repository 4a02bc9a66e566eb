from jaxgpt.cli.main import run

run()
