"""Reading Ray's Prometheus endpoint, and the queries of the Grafana dashboard."""

import json
import re
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

DASHBOARD = json.loads((Path(__file__).parents[1] / "configs/monitoring/grafana.json").read_text())
TARGETS = [target for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
_FUNCTIONS = {"sum", "max", "rate", "increase", "histogram_quantile"}


def read_page(url, home):
    token = (home / ".ray/auth_token").read_text().strip()
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as page:
        return page.read().decode()


class Scrape:
    """One service's series, at one moment."""

    def __init__(self, pages, service):
        families = [family for page in pages for family in text_string_to_metric_families(page)]
        self.samples = [s for each in families for s in each.samples if s.labels.get("service") == service]

    def only(self, label, values):
        """Without the series that have another value of that label."""
        self.samples = [each for each in self.samples if each.labels.get(label) in (None, *values)]
        return self

    def series(self, name, **labels):
        name = name if name.startswith("ray_") else f"ray_rollout_{name}"
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def __call__(self, name, **labels):
        """The sum of the series, or None if there is none."""
        values = [each.value for each in self.series(name, **labels)]
        return sum(values) if values else None

    def lacks(self, query, legend=""):
        """The series and labels that a query names, and this has not."""
        names, labels = named_by(query)
        labels |= set(re.findall(r"{{(\w+)}}", legend))
        found = {name: {label for each in self.series(name) for label in each.labels} for name in names}
        return [name for name in names if not found[name]] + [
            (name, label) for name in names for label in labels - found[name] if found[name]
        ]


def named_by(query):
    """A query's series and labels. Any word that is not a known function counts as a series."""
    lists = r"\bby \(([^)]*)\)|{([^}]*)}"
    query = re.sub(r'"[^"]*"|\[[^]]*]', "", query)
    labels = {label for parts in re.findall(lists, query) for label in re.findall(r"\w+", " ".join(parts))}
    return set(re.findall(r"\b[A-Za-z_][\w:]*", re.sub(lists, "", query))) - _FUNCTIONS, labels
