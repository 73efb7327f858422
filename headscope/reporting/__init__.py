"""The interactive report: one HTML file about all of a model's heads. The page's own code is in page/."""

from headscope.reporting.build import report
from headscope.reporting.document import Report
from headscope.reporting.roles import ROLES

__all__ = ["ROLES", "Report", "report"]
