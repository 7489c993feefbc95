"""The code interpreter, and a framework that uses it."""

import base64
import os
import subprocess
from pathlib import Path

import httpx
import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from smolagents.default_tools import FinalAnswerTool
from smolagents.monitoring import AgentLogger, LogLevel
from smolagents.remote_executors import E2BExecutor

# An emulated CPU takes minutes for what a real one does in a second.
PATIENT = {"timeout": 0, "request_timeout": 900}


@pytest.fixture(scope="module")
def executor():
    executor = E2BExecutor([], AgentLogger(LogLevel.OFF), timeout=3000, envs={"SHARED": "sandbox"})
    executor.sandbox.run_code("", **PATIENT)
    yield executor
    executor.cleanup()


@pytest.fixture
def run(executor):
    return lambda code, **options: executor.sandbox.run_code(code, **{**PATIENT, **options})


def test_smolagents_runs_code_to_its_final_answer(executor):
    executor.send_tools({"final_answer": FinalAnswerTool()})
    executor.send_variables({"half": 21})
    assert executor("print(half)").logs == "21\n"
    answer = executor("final_answer(half * 2)")
    assert (answer.output, answer.is_final_answer) == (42, True)


def test_state_is_kept_across_cells_and_servers(run, server):
    run("import os; x = 'kept'")
    server.start()
    assert run("x").text == "kept"
    variables = "os.getcwd(), os.environ['SHARED'], os.environ.get('OWN')"
    assert run(variables, envs={"SHARED": "a'b", "OWN": "c"}).text == """('/home/user', "a'b", 'c')"""
    assert run(variables).text == "('/home/user', 'sandbox', None)"


def test_a_cell_outlives_the_server(run, executor, server):
    code = "import os, time\nprint(flush=True)\nwhile not os.path.exists('end'): time.sleep(.1)\ndone = {'a': [1]}"
    with pytest.raises((httpx.TransportError, SandboxException)):
        run(code, on_stdout=lambda _: server.start())
    executor.sandbox.files.write("end", "")
    assert run("done").results[0].json == {"a": [1]}


def test_output_streams_and_an_error_has_its_traceback(run, executor):
    code = "import os, time\nprint('a', flush=True)\nwhile not os.path.exists('go'): time.sleep(.1)\n1 / 0"
    execution = run(code, on_stdout=lambda _: executor.sandbox.files.write("go", ""))
    assert "".join(execution.logs.stdout) == "a\n"
    assert execution.error.name == "ZeroDivisionError"
    assert "1 / 0" in execution.error.traceback


def test_a_table_is_html_and_a_plot_is_png(run):
    [table] = run("import pandas; pandas.DataFrame({'a': [1234]})").results
    assert table.is_main_result and "<td>1234</td>" in table.html
    [plot] = run("import matplotlib.pyplot as plt; plt.plot([1, 2]); plt.show()").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG")


def test_a_timeout_interrupts_the_cell_and_keeps_the_state(run):
    run("import time; y = 1")
    with pytest.raises(TimeoutException):
        run("time.sleep(1000)", timeout=2)
    assert run("y").text == "1"


def test_a_context_has_its_own_state_and_outlives_its_kernel(run, executor):
    sandbox = executor.sandbox
    run("z = 1")
    context = sandbox.create_code_context(cwd="/tmp")
    assert run("import os; 'z' in dir(), os.getcwd()", context=context).text == "(False, '/tmp')"
    assert run("os._exit(3)", context=context).error.name == "DeadKernelError"
    assert context.id in [listed.id for listed in sandbox.list_code_contexts()]
    sandbox.restart_code_context(context)
    sandbox.remove_code_context(context)
    with pytest.raises(SandboxException, match="not found"):
        run("1", context=context)
    with pytest.raises(SandboxException, match="cobol"):
        run("1", language="cobol")


def test_the_javascript_sdks_work(executor):
    variables = {**os.environ, "INTERPRETER": executor.sandbox.sandbox_id}
    subprocess.run(["node", Path(__file__).with_name("javascript.test.mjs")], env=variables, check=True)


def test_a_template_without_ipykernel_says_so():
    with Sandbox.create("base") as sandbox, pytest.raises(SandboxException, match="No module named 'ipykernel'"):
        sandbox.run_code("1")


def test_the_examples_of_the_manual_work(capsys):
    page = Path(__file__).parents[2].joinpath("docs/e2b.md").read_text()
    examples = [block.removeprefix("python\n") for block in page.split("```")[1::2] if block.startswith("python\n")]
    assert examples
    for example in examples:
        exec(example, {})
        expected = [line.split("# prints ")[1] for line in example.splitlines() if "# prints " in line]
        assert capsys.readouterr().out.splitlines() == expected
