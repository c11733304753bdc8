"""The code interpreter, through the unmodified SDK, Kimo's own API and the console."""

import asyncio
import base64

import e2b
import pytest
from e2b_code_interpreter import AsyncSandbox, Sandbox
from playwright.sync_api import expect

from tests.support.browser import confirm_action, save_screenshot
from tests.support.e2b import session_of
from tests.support.needs import needs_egress, only_local
from tests.support.waiting import eventually

pytestmark = [needs_egress, pytest.mark.usefixtures("interpreter_packages")]

CHART_AND_TABLE = """
import matplotlib.pyplot as plt, pandas as pd
sales = pd.DataFrame({"city": ["Oslo", "Zürich"], "sold": [3, None]})
plt.bar(sales.city, [3, 5]); plt.title("Sales"); plt.show()
sales
"""
# The cell can end only if its first line is delivered while it runs.
WAIT_FOR_ANSWER = """
import os, time
print(os.environ["GREETING"], os.environ["MORE"], flush=True)
while not os.path.exists("heard"): time.sleep(0.05)
"""
HOSTILE_RESULTS = """
from IPython.display import HTML, SVG
script = "<script>document.title = 'ran'</script>"
display(SVG(f'''<svg xmlns="http://www.w3.org/2000/svg" width="40" height="40">{script}
  <image href="http://elsewhere.invalid/a.png"/><circle cx="20" cy="20" r="20" fill="teal"/></svg>'''))
display(HTML(f'<img src="http://elsewhere.invalid/b.png">{script}'))
display(pd.DataFrame({script: [script]}))
raise ValueError(script)
"""


def test_the_sdk_and_the_api_run_code_in_the_same_kernel(agent_api):
    sandbox = Sandbox.create(envs={"GREETING": "hello"})
    chart, table = sandbox.run_code(CHART_AND_TABLE).results
    assert base64.b64decode(chart.png).startswith(b"\x89PNG")
    assert (chart.chart.title, [bar.value for bar in chart.chart.elements]) == ("Sales", [3, 5])
    assert (table.data, table.is_main_result) == ({"city": ["Oslo", "Zürich"], "sold": [3, None]}, True)

    answer = lambda line: sandbox.files.write("heard", "")  # noqa: E731
    execution = sandbox.run_code(WAIT_FOR_ANSWER, envs={"MORE": "ü\u2028"}, on_stdout=answer)
    assert (execution.logs.stdout, execution.execution_count) == (["hello ü\u2028\n"], 2)
    error = sandbox.run_code("sales.price").error
    assert (error.name, "----> 1 sales.price" in error.traceback) == ("AttributeError", True)
    with pytest.raises(e2b.TimeoutException):
        sandbox.run_code("time.sleep(600)", timeout=1)
    sandbox.pause()
    assert sandbox.connect().run_code("sales.city[0]").text == "Oslo"

    session = session_of(agent_api, sandbox)
    run = session.run(None, code="print(1); display(sales.sold.sum()); 1 / 0")
    assert (run["state"], run["reason"], run["stdout"]) == ("failed", "exception", "1\n")
    assert (run["results"], run["exception"]["name"]) == (
        [{"text/plain": "np.float64(3.0)"}],
        "ZeroDivisionError",
    )
    assert session.run(None, code="time.sleep(600)", timeout_ms=500)["state"] == "timed_out"
    large = session.run(None, code="display({'text/plain': 'x' * 10**6}, raw=True); len(sales)")
    assert large["results"] == [{"text/plain": "x" * 10**6}, {"text/plain": "2"}]
    agent_api.post(f"{session.path}/contexts/default:restart").raise_for_status()

    async def use_a_context():
        again = await AsyncSandbox.connect(sandbox.sandbox_id)
        context = await again.create_code_context(language="bash", cwd="/tmp")
        assert (await again.run_code("x=1; pwd", context=context)).logs.stdout == ["/tmp\n"]
        assert agent_api.all(f"{session.path}/contexts")[-1]["name"] == context.id
        await again.restart_code_context(context)
        assert (await again.run_code("echo $x", context=context)).logs.stdout == ["\n"]
        await again.remove_code_context(context)
        assert context.id not in [each.id for each in await again.list_code_contexts()]
        with pytest.raises(e2b.NotFoundException):
            await again.run_code("true", context=context)

    asyncio.run(use_a_context())
    assert "ipython" not in session.output("ps -eo args")
    with pytest.raises(e2b.TimeoutException, match="killed"):
        sandbox.run_code("echo now; sleep 600", language="bash", on_stdout=lambda line: sandbox.kill())


@only_local
def test_the_console_shows_results_and_runs_none_of_them(stack, console, page):
    session = stack.api.session(template="code-interpreter-v1").becomes("running", 300)
    typescript = session.start(
        None, code="const n: number = await 2; n + process.env.A", language="ts", env={"A": "a"}
    )
    install = session.start(None, code="%pip install -q greet\nimport greet; greet.main()")
    assert typescript.becomes("succeeded")["results"] == [{"text/plain": '"2a"'}]
    assert install.becomes("succeeded", 60)["stdout"].endswith("hello from pip\n")

    console(f"sandboxes/session/{session.id}/change/")
    confirm_action(
        page, "Run code", code=CHART_AND_TABLE.replace("\nsales\n", "\ndisplay(sales)") + HOSTILE_RESULTS
    )
    expect(page.locator("#field-traceback")).to_contain_text("ValueError: <script>")
    results = page.locator("#results")
    expect(results.get_by_role("cell", name="Zürich")).to_be_visible()
    expect(results.get_by_role("cell", name="<script>")).to_be_visible()
    expect(results).to_contain_text('<img src="http://elsewhere.invalid/b.png">')
    widths = "images => images.map(image => image.naturalWidth > 0)"
    eventually(lambda: results.locator("img").evaluate_all(widths) == [True, True])
    assert page.title() != "ran"
    save_screenshot(page, "run-of-code", full_page=True)

    console(f"sandboxes/session/{session.id}/change/")
    expect(page.locator("#runs").get_by_role("link", name="Results")).to_have_count(2)
    save_screenshot(page, "session-with-code", full_page=True)
    confirm_action(page, "Restart context", context="default-typescript")
    assert session.run(None, code="n", language="ts")["exception"]["name"] == "ReferenceError"
