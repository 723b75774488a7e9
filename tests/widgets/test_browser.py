import re

from tests.widgets.browser import notebook_page, run_all

CELLS = [
    """
import time, ipykernel, ipywidgets, IPython, numpy as np, streamkit as sk
print("stack", ipywidgets.__version__, ipykernel.__version__, IPython.__version__)
data = sk.CachedDataset([np.ones(10 << 20, np.uint8)] * 10)
list(data)
sk.monitor()
""",
    """
print("training" + " began")
for _ in sk.Loader(range(600), num_workers=0):
    time.sleep(0.05)
    if not sk.usage().cache:
        print("freed" + " mid-cell")
        break
order = ["training"]
""",
    "print('order', *order, 'queued')",
]


def test_the_panel_moves_and_releases_during_a_running_cell(kernel_python, tmp_path, request):
    classic = request.node.callspec.id == "colab"
    with notebook_page(kernel_python, classic, tmp_path, CELLS) as page:
        run_all(page, classic)
        page.get_by_text("training began").wait_for()
        stack = r"stack 7\.7\.1 6\.17\.1 7\.34" if classic else r"stack 8\."
        page.get_by_text(re.compile(stack)).wait_for()
        panel = page.locator(".sk-panel")
        panel.get_by_text("100% cached").wait_for()
        panel.get_by_text("images/s").wait_for()
        first = panel.locator(".sk-time").inner_text()
        panel.locator(".sk-time").filter(has_not_text=first).wait_for()
        assert panel.count() == 1 and not page.get_by_text("freed mid-cell").count()

        panel.get_by_role("button", name="Release all").click()
        page.get_by_text("order training queued").wait_for()
        assert page.get_by_text("freed mid-cell").count() == 1
        freed = re.search(r"Released ([\d.]+) MiB of RAM", panel.locator(".sk-note").inner_text())
        assert float(freed[1]) > 90
        panel.get_by_text(re.compile(r"^0% cached")).wait_for()
