"""Writes docs/options.md from the declarations in iofm_ext/options.py."""

from pathlib import Path

from iofm_ext.options import ANEW, SECTIONS, Option, declared_in

PAGE = Path(__file__).parent.parent / "docs" / "options.md"
_HEAD = """# Options

<!-- Written by `python bench/options_page.py`. Edit iofm_ext/options.py instead. -->

Each is a flag of `iofm train` (with dashes) and a parameter of the estimators. Those take the roles
from the call of `fit`, `task` from their class, and `seed` as `random_state`. A value out of range
is refused with the range, and an option that the model has no use for gives a warning.

Defaults are in brackets. Without one, the value [follows the data](predict.md#what-the-defaults-do)
or is that of the model's constructor. When [training further](retrain.md), a *fixed* option
cannot change, a *kept* one stays unless it is given, and the others are chosen anew.

A preset is a JSON file of options, such as `{"embed_dim": 64, "pretrain": {"epochs": 10}}`, which
other options override. `iofm train --help` lists the built-in ones. What `pretrain` sets for the FM
changes only with `--pretrain-set`; `--from-fm` starts from a saved FM instead.
"""


def _line(name: str, option: Option) -> str:
    notes = [] if option.by_data or option.default is None else [f"`{option.default}`"]
    if option.further is not ANEW:
        notes.append(option.further.name.lower())
    choices = f": {option.range.wanted}" if option.range.wanted.startswith("one of") else ""
    brackets = f" ({', '.join(notes)})" if notes else ""
    return f"- `{name}`{brackets}: {option.help}{choices}\n"


def text() -> str:
    page = _HEAD
    for title, section in SECTIONS.items():
        page += f"\n## {title.capitalize()}\n\n"
        page += "".join(_line(name, option) for name, option in declared_in(section).items())
    return page


if __name__ == "__main__":
    PAGE.write_text(text())
