import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_tutorial_shows_the_whole_of_the_examples_that_are_tested():
    page = (ROOT / "docs/operator-tutorial.md").read_text()
    shown = "\n\n".join(re.findall(r"```python\n(.*?)```", page, re.S))
    files = [(ROOT / "examples" / name).read_text() for name in ("greeter.py", "test_operator.py")]
    assert shown == "\n\n".join(text.partition('"""\n\n')[2] for text in files)
    assert (ROOT / "examples/greeter.yaml").read_text() in page
