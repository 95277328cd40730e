"""Writes docs/options.md from the declarations in iofm_ext/options.py."""

from pathlib import Path

from iofm_ext.options import ANEW, SECTIONS, Option, declared_in

PAGE = Path(__file__).parent.parent / "docs" / "options.md"
_HEAD = """# Options

<!-- Written by `python bench/options_page.py`. Edit iofm_ext/options.py instead. -->

Each is a flag of `iofm train` (with dashes), a key of a [preset](cli.md#presets) and a parameter of
the estimators. Those take the roles from the call of `fit`, `task` from their class, and `seed` as
`random_state`. `Recommender` has its columns as parameters.
An empty default is inferred, or is the [model's own](models.md); "data" stands for
[these rules](api.md#defaults). "Further" says what training further does with the earlier model's
value; where it is empty, the option is chosen anew.
"""


def _line(name: str, option: Option) -> str:
    default = "data" if option.by_data else "" if option.default is None else f"`{option.default}`"
    further = "" if option.further is ANEW else option.further.value
    values = option.range.wanted.removeprefix("a number, ").replace("finite and ", "")
    return f"| `{name}` | {option.help} | {values} | {default} | {further} |\n"


def text() -> str:
    page = _HEAD
    for title, section in SECTIONS.items():
        page += f"\n## {title.capitalize()}\n\n| Option | Meaning | Values | Default | Further |\n"
        page += "|---|---|---|---|---|\n"
        page += "".join(_line(name, option) for name, option in declared_in(section).items())
    return page


if __name__ == "__main__":
    PAGE.write_text(text())
