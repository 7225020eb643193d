"""Write the manual's tables and figures: ``python -m benchmarks.tables``."""

from benchmarks.tables import ROOT, filled, pages
from benchmarks.tables.figures import figures

for name, figure in figures():
    figure.savefig(ROOT / "docs" / "figures" / f"{name}.png", dpi=120)
for path in pages():
    path.write_text(filled(path.read_text("utf-8")), "utf-8")
