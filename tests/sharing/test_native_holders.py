"""share() leaves alone what a library's compiled code reads, and explain() doesn't advise sharing it."""

import logging
import operator

import pytest
import scipy.sparse
from support.datasets import Holder

import flatload


class Interactions(scipy.sparse.lil_array):
    pass


def dense_row(dataset, index):
    return dataset.parts["seen"][[index]].toarray().tolist(), dataset.names[index]


def with_matrix(kind, rows=5000):
    seen = kind(scipy.sparse.random(rows, 100, 0.05, random_state=0))
    return Holder(rows, dense_row, parts={"seen": seen}, names=[f"user {i}" for i in range(rows)])


@pytest.mark.parametrize("kind", [scipy.sparse.lil_matrix, Interactions, scipy.sparse.dok_array])
def test_a_sparse_matrix_stays_usable_and_the_rest_is_shared(kind, caplog):
    expected = (dataset := with_matrix(kind, 500))[3]
    with caplog.at_level(logging.INFO, "flatload"):
        flatload.share(dataset)
    assert dataset[3] == expected and isinstance(dataset.names, flatload.SharedList)
    assert "scipy's compiled code may need it" in caplog.text
    dataset.parts["seen"][3, 7] = 1
    assert dataset.parts["seen"].tocsr()[3, 7] == 1


def test_explain_gives_other_advice_for_it():
    rows = flatload.DataLoader(with_matrix(scipy.sparse.lil_matrix), num_workers=2).explain().rows
    advice = [row.advice for row in rows if "seen" in row.path]
    assert advice and all("CSR" in one and "share(" not in one for one in advice)


def test_include_still_takes_what_it_names():
    dataset = with_matrix(scipy.sparse.lil_matrix, 500)
    dataset.parts["seen"].labels = list(map(str, range(500)))
    flatload.share(dataset, include="parts.seen.labels")
    assert isinstance(dataset.parts["seen"].labels, flatload.SharedList)


@pytest.mark.parametrize("module", ["pandas_dataset", "threading_tools"])
def test_a_module_whose_name_only_begins_like_a_librarys_is_the_users(module):
    dataset = type("Rows", (Holder,), {"__module__": module})(99, None, rows=list(map(str, range(99))))
    assert isinstance(flatload.share(dataset).rows, flatload.SharedList)


def outcome(operation, *operands):
    try:
        return repr(operation(*operands))
    except TypeError:
        return "TypeError"


@pytest.mark.parametrize("name", ["add", "iadd", "mul", "imul", "eq", "ne", "lt", "le", "gt", "ge", "getitem"])
def test_a_shared_tuple_acts_as_a_tuple(name):
    plain, operation = tuple(range(70)), getattr(operator, name)
    shared = flatload.share(Holder(0, None, rows=plain)).rows
    assert type(shared) is not tuple and hash(shared) == hash(plain)
    for other in (2, slice(1, 3), (), (1,), plain, list(plain), flatload.SharedList(plain)):
        assert outcome(operation, shared, other) == outcome(operation, plain, other)
        if not isinstance(other, list):  # In place, a list takes any iterable.
            assert outcome(operation, other, shared) == outcome(operation, other, plain)
