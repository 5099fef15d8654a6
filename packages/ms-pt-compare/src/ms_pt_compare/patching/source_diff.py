"""Edits that would make a function of the port read like the reference's.

A port also differs from its original in harmless ways, so these are only candidates for a run to confirm.
"""

import ast
import functools
import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ms_pt_compare.layers.operator_differences import OPERATOR_DIFFERENCES
from ms_pt_compare.patching.edits import Edit, EditKind, create_edit
from ms_pt_compare.patching.source_file import Function, list_assigned_names
from ms_pt_compare.patching.terms import FunctionTerms, Term, walk_terms
from ms_pt_compare.patching.translation import TranslationError, Translator

_MIN_STATEMENT_SIMILARITY = 0.3
_MAX_STATEMENT_COUNT = 150  # the alignment is quadratic, and recursive


class FunctionDiff:
    def __init__(
        self, target: Function, reference: Function, attributes: Mapping[str, str], *, inlines_all: bool
    ):
        """With `inlines_all` only the data flow counts, which suits a port that has other statements."""
        target_names, reference_names = (
            [item.arg for item in function.args.args] for _, function in (target, reference)
        )
        renames = {
            old: new
            for old, new in zip(reference_names, target_names, strict=False)
            if old not in target_names and new not in reference_names
        }
        variables = [list_assigned_names(function) for _, function in (target, reference)]
        kept_names = set() if inlines_all else variables[0] & variables[1] | {*renames, *renames.values()}
        renames |= {f"self.{name}": code for name, code in attributes.items() if code.startswith("self.")}
        self._target = FunctionTerms(*target, kept_names, {})
        self._reference = FunctionTerms(*reference, kept_names, renames)
        self._translator = Translator(self._target, self._reference, renames, attributes)
        self._visited: set[tuple[ast.AST, ast.AST]] = set()

    def list_minimal_edits(self) -> Iterator[Edit]:
        """Applied together, they remove every difference."""
        self._visited.clear()
        anchor: tuple[EditKind, Any] = "insert-before", self._target.function.body[-1]
        for actual, expected in reversed(self._alignment):
            if actual and expected:
                yield from self._compare_terms(actual, expected)
                anchor = "insert-before", actual.node
            elif actual and _is_simple(actual):
                yield create_edit(
                    self._target.file, "remove", actual.node, reason="PyTorch has no such statement"
                )
            elif expected and _is_simple(expected):
                yield from self._insert_statement(anchor, expected)

    def list_operator_rewrites(self, line: int) -> Iterator[Edit]:
        """For the calls on `line` that only look like PyTorch's."""
        for actual, expected in self._find_statements(line):
            for term, other in itertools.product(walk_terms([actual]), list(walk_terms([expected]))):
                difference = OPERATOR_DIFFERENCES.get(other.label)
                name = getattr(getattr(term.node, "func", None), "attr", "")
                if difference and name in difference.target_names and vars(term.node)["lineno"] == line:
                    yield from self._replace_term(term, other, {}, difference.description)

    def list_statement_rewrites(self, line: int) -> Iterator[Edit]:
        """All of `line`, translated anew."""
        for actual, expected in self._find_statements(line):
            yield from self._replace_term(actual.children[-1], expected.children[-1], {})

    def _find_statements(self, line: int) -> Iterator[tuple[Term, Term]]:
        for actual, expected in self._alignment:
            if (
                actual
                and expected
                and any(vars(term.node).get("lineno") == line for term in walk_terms([actual]))
            ):
                yield actual, expected

    @functools.cached_property
    def _alignment(self) -> list[tuple[Term | None, Term | None]]:
        left, right = (terms.statements[:_MAX_STATEMENT_COUNT] for terms in (self._target, self._reference))

        @functools.cache
        def align_rest(row: int, column: int) -> tuple[float, tuple[tuple[Term | None, Term | None], ...]]:
            steps: list[tuple[float, Term | None, Term | None]] = []
            if row < len(left) and column < len(right) and left[row].label == right[column].label:
                similarity = left[row].measure_similarity(right[column])
                is_final_return = row == len(left) - 1 and column == len(right) - 1
                if similarity >= _MIN_STATEMENT_SIMILARITY or is_final_return:
                    steps.append((similarity**2, left[row], right[column]))
            steps += [(0, term, None) for term in left[row : row + 1]]
            steps += [(0, None, term) for term in right[column : column + 1]]
            options = [
                (score + rest[0], ((actual, expected), *rest[1]))
                for score, actual, expected in steps
                for rest in [align_rest(row + bool(actual), column + bool(expected))]
            ]
            return max(options, key=lambda option: option[0], default=(0, ()))

        return list(align_rest(0, 0)[1])

    def _compare_terms(self, actual: Term, expected: Term) -> Iterator[Edit]:
        identity = actual.variable or actual.node, expected.node
        if actual.key == expected.key or identity in self._visited:
            return
        self._visited.add(identity)
        pairs = list(zip(actual.children, expected.children, strict=False))
        if actual.variable and expected.key in self._find_variables(actual.variable):
            yield from self._replace_term(actual, expected, {})
            return
        similarity = actual.measure_similarity(expected)
        has_same_operation = actual.label == expected.label and len(actual.children) == len(expected.children)
        if has_same_operation and not actual.label.startswith(("call", "Add", "Mult")):
            similarity = 1
        inner_expected = max(expected.children, key=actual.measure_similarity, default=actual)
        inner_actual = max(actual.children, key=expected.measure_similarity, default=expected)
        if expected.children and actual.measure_similarity(inner_expected) > similarity:
            yield from self._compare_terms(actual, inner_expected)
            reason = f"it omits PyTorch's {self._name_operation(self._reference, expected)}"
            yield from self._replace_term(actual, expected, {inner_expected.key: actual}, reason)
        elif actual.children and inner_actual.measure_similarity(expected) > similarity:
            yield from self._compare_terms(inner_actual, expected)
            reason = f"PyTorch has no {self._name_operation(self._target, actual)} here"
            yield from self._replace_term(actual, expected, {expected.key: inner_actual}, reason)
        elif has_same_operation and not self._has_swapped_operands(pairs):
            for pair in pairs:
                yield from self._compare_terms(*pair)
        else:
            pairs = [pair for pair in pairs if pair[0].measure_similarity(pair[1]) > 0.5]
            for pair in pairs:
                yield from self._compare_terms(*pair)
            yield from self._replace_term(actual, expected, {other.key: term for term, other in pairs})

    def _has_swapped_operands(self, pairs: list[tuple[Term, Term]]) -> bool:
        return len(pairs) == 2 and pairs[0][0].key == pairs[1][1].key and pairs[1][0].key == pairs[0][1].key

    def _name_operation(self, terms: FunctionTerms, term: Term) -> str:
        return terms.file.get_text(term.children[0].node) if term.label == "call" else term.label.lower()

    def _find_variables(self, node: Any) -> dict[int, ast.AST]:
        """The port's replaced variables that have a value at `node`, by the key of that value."""
        values = {
            name: term
            for name, term in self._target.definitions
            if vars(term.node)["end_lineno"] < node.lineno
        }
        return {term.key: ast.Name(name) for name, term in values.items()}

    def _replace_term(
        self, actual: Term, expected: Term, known: Mapping[int, Term], reason: str = ""
    ) -> Iterator[Edit]:
        node = actual.variable if actual.variable and not known else actual.node
        if isinstance(node, ast.keyword) or isinstance(expected.node, ast.keyword):
            return
        is_statement = isinstance(node, ast.stmt)
        if is_statement != isinstance(expected.node, ast.stmt) or isinstance(
            node, ast.For | ast.comprehension
        ):
            return
        known_code = {
            term.key: term.variable or term.node
            for child in actual.children
            for term in _list_written_terms(child)
            if isinstance(term.variable or term.node, ast.expr)
        }
        known_code |= self._find_variables(node)
        known_code |= {
            key: term.node if term is actual else term.variable or term.node for key, term in known.items()
        }
        if reason and not known:  # the call itself looks right
            known_code.pop(expected.key, None)
        texts = (
            self._target.file.get_text(node),
            self._reference.file.get_text(expected.variable or expected.node),
        )
        verb = "uses" if isinstance(node, ast.Name) else "has"
        with suppress(TranslationError, SyntaxError):
            code = self._translator.translate_node(expected.node, known_code)
            if code != texts[0]:
                yield create_edit(
                    self._target.file,
                    "replace",
                    node,
                    code,
                    reason=reason or f"it {verb} {texts[0]} where PyTorch {verb} {texts[1]}",
                    reference_source=self._reference.file.get_location(expected.node),
                )

    def _insert_statement(self, anchor: tuple[EditKind, Any], expected: Term) -> Iterator[Edit]:
        """In the block that the reference has it in, which is that of a neighbour."""
        index = [other for _, other in self._alignment].index(expected)
        siblings = self._reference.file.parents[expected.node]
        for actual, other in reversed(self._alignment[:index]):
            if actual and other:
                if self._reference.file.parents[other.node] is siblings:
                    anchor = "insert-after", actual.node
                break
        with suppress(TranslationError, SyntaxError):
            yield create_edit(
                self._target.file,
                *anchor,
                self._translator.translate_node(expected.node, self._find_variables(anchor[1])),
                reason=f"it omits PyTorch's {self._reference.file.get_text(expected.node)}",
                reference_source=self._reference.file.get_location(expected.node),
            )


def _is_simple(statement: Term) -> bool:
    """A statement that can be inserted or removed alone."""
    return isinstance(statement.node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)


def _list_written_terms(term: Term) -> Iterator[Term]:
    """The subterms that are written where `term` is, without the definitions of its variables."""
    yield term
    for child in () if term.variable else term.children:
        yield from _list_written_terms(child)
