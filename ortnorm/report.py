"""The optimizer's report: the rewrites that it applied, and the reasons for those that it did not apply."""

from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from ortnorm.errors import escape_control_characters

MODEL_KIND = "model"
"""The kind of an entry that is about the whole model."""


@dataclass(frozen=True)
class Entry:
    kind: str
    """The matched pattern, such as "instance norm"."""
    at: str
    """The name, in the original model, of the tensor that the pattern computes."""
    outcome: str
    """The op that replaced the pattern, or the reason why it is unchanged."""


@dataclass
class Report:
    target: str
    nodes_before: int = 0
    nodes_after: int = 0
    fused: list[Entry] = field(default_factory=list)
    kept: list[Entry] = field(default_factory=list)
    """Ops that are unchanged because a rewrite would be unprofitable."""
    refused: list[Entry] = field(default_factory=list)
    """Partial matches, and rewrites that could not be shown to be equivalent."""

    def counts(self) -> dict[str, int]:
        """Return the number of fused patterns of each kind."""
        return dict(Counter(entry.kind for entry in self.fused))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self) | {"counts": self.counts()}

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> "Report":
        return cls(
            target=fields["target"],
            nodes_before=fields["nodes_before"],
            nodes_after=fields["nodes_after"],
            fused=[Entry(**entry) for entry in fields["fused"]],
            kept=[Entry(**entry) for entry in fields["kept"]],
            refused=[Entry(**entry) for entry in fields["refused"]],
        )

    def format_counts(self) -> str:
        """Format `counts()` as one line, or the reason why it is empty."""
        counts = ", ".join(f"{count} x {kind}" for kind, count in self.counts().items())
        return counts or f"nothing fused: {self._explain_no_fusion()}"

    def _explain_no_fusion(self) -> str:
        """Return the reason that concerns the whole model, or else the most frequent one."""
        for entry in self.kept:
            if entry.kind == MODEL_KIND:
                return entry.outcome
        if self.target == "onnx":
            return "the target is onnx, as for any provider but the CPU's, and standard ops gain nothing here"
        reasons = Counter((entry.kind, _strip_estimate(entry.outcome)) for entry in (*self.kept, *self.refused))
        if not reasons:
            return "it has no norm, convolution, linear layer or attention to rewrite"
        [((kind, reason), count)] = reasons.most_common(1)
        return f"{reason} ({count} x {kind})"

    def explain(self, grouped: bool = False) -> str:
        """Format each entry as a line. If `grouped` is true, similar entries share a line."""
        sections = (
            ("Fused", self.fused, _strip_details),
            ("Kept", self.kept, _strip_estimate),
            ("Not fused", self.refused, str),
        )
        lines = []
        for title, entries, summarize_outcome in sections:
            lines += _format_section(title, entries, summarize_outcome if grouped else None)
        if not lines:
            lines.append("No norm or convolution found.")
        return "\n".join([*lines, self._format_node_counts()])

    def __str__(self) -> str:
        rewrite_counts = Counter((entry.kind, _strip_estimate(entry.outcome)) for entry in self.fused)
        lines = [f"{count:5} x {kind} -> {outcome}" for (kind, outcome), count in rewrite_counts.most_common()]
        if not lines:
            lines.append(escape_control_characters(f"Nothing to fuse: {self._explain_no_fusion()}."))
        lines += _format_section("Not fused", self.refused, str)
        return "\n".join([*lines, self._format_node_counts()])

    def _format_node_counts(self) -> str:
        return f"Nodes: {self.nodes_before} before, {self.nodes_after} after (target {self.target})"


def _format_entry(entry: Entry) -> str:
    return f"  {entry.kind} at {entry.at}: {entry.outcome}"


def _format_groups(entries: list[Entry], summarize_outcome: Callable[[str], str]) -> list[str]:
    """Return one line for each group of `entries` with equal kinds and summaries, the largest group first."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in entries:
        groups.setdefault((entry.kind, summarize_outcome(entry.outcome)), []).append(entry)
    return [
        _format_entry(group[0]) if len(group) == 1 else f"  {len(group)} x {kind}: {summary}"
        for (kind, summary), group in sorted(groups.items(), key=lambda item: -len(item[1]))
    ]


def _format_section(title: str, entries: list[Entry], summarize_outcome: Callable[[str], str] | None) -> list[str]:
    """Return the lines of a section. If `summarize_outcome` is None, the entries are not grouped."""
    if not entries:
        return []
    lines = _format_groups(entries, summarize_outcome) if summarize_outcome else map(_format_entry, entries)
    return [f"{title}:", *map(escape_control_characters, lines)]


def _strip_estimate(outcome: str) -> str:
    return outcome.partition(";")[0]


def _strip_details(outcome: str) -> str:
    """Return only the op that `outcome` names, without the parenthesized details and the estimate."""
    return _strip_estimate(outcome).partition(" (")[0]


class MatchFailure(Exception):
    """Abandons a rewrite. The message is the reason, which the report shows to the user."""
