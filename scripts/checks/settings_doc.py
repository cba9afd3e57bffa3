"""Rewrites the table in docs/settings.md from the schema. A test checks that it is current."""

from pathlib import Path

from outlast.run.settings.explain import all_fields, show

DOC = Path(__file__).parents[2] / "docs" / "settings.md"
HEADING = "## Every setting\n"


def table() -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in all_fields():
        if field.description:
            default = "" if field.is_required() or key == "run.dir" else f"`{show(field.default)}`"
            if key == "data.paths":  # its default is a model, which has a short form
                default = f"`{show([path for each in field.default for path in each.path])}`"
            meaning = " ".join(field.description.split()).replace("|", "\\|")
            rows.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(rows) + "\n"


def current() -> str:
    return f"{DOC.read_text().partition(HEADING)[0]}{HEADING}\n{table()}"


if __name__ == "__main__":
    DOC.write_text(current())
