"""A shared DataFrame answers as the original does, and its columns pass pandas' suite for extension arrays."""

import copy
import gc
import io
import pickle
import types
import weakref

import numpy as np
import pandas as pd
import pytest
from packaging.version import Version
from pandas.tests.extension import base
from pandas.tests.extension.conftest import *  # noqa: F403 (the suite's fixtures)

import flatload
from flatload.sharing.in_place.frames import SharedDtype, SharedTextDtype

N = 72


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """share() runs the cycle collector, which would go through all of torch, pandas and pytest each time."""
    gc.freeze()
    yield
    gc.unfreeze()
    gc.collect()  # Later tests count shared memory.


def shared(table, **options):
    return flatload.share(types.SimpleNamespace(table=table), **options).table


def frame(text=object):
    columns = {
        "path": pd.Series([f"dir{i % 5}/p{i * 7 % N}.jpg" for i in range(N)], dtype=text),
        "note": pd.Series([None if i % 4 else f"n{i % 3}" for i in range(N)], dtype=text),
        "kind": pd.Series(["cat", "dog", "eel"] * (N // 3), dtype=text),
        "digits": pd.Series([str(i) for i in range(N)], dtype=text),
        "day": pd.Series([f"2020-01-{i % 28 + 1:02}" for i in range(N)], dtype=text),
        "tags": [[f"t{j}" for j in range(i % 3)] for i in range(N)],
        "meta": [{"w": i} for i in range(N)],
        "count": pd.Series(range(N), dtype=object),
        "flag": pd.Series([i % 2 == 0 for i in range(N)], dtype=object),
        "mixed": pd.Series([i if i % 2 else f"m{i}" for i in range(N)], dtype=object),
        "label": np.arange(N) % 3,
    }
    return pd.DataFrame(columns)


def changed(table, write):
    write(table)
    return table


def kinds():
    return pd.DataFrame({"kind": pd.Series(["cat", "dog", "fox"], dtype=object), "legs": [4, 4, 4]})


USES = """
f.explode("tags")
f.tags.explode()
f.path.explode()
f.explode("tags").tags.str.upper()
f.assign(again=f.tags).explode(["tags", "again"])
f.select_dtypes("number")
f.select_dtypes(exclude="number")
f[["tags", "count", "label"]].select_dtypes(object)
f[["tags", "count", "label"]].select_dtypes(exclude="object")
f.dtypes.astype(str)
[pd.api.types.is_object_dtype(dtype) for dtype in f.dtypes]
[pd.api.types.is_string_dtype(f[name]) for name in ("path", "tags", "count")]
[pd.api.types.infer_dtype(f[name]) for name in ("path", "note", "count")]
f.note.fillna("none")
f.note.fillna(f.path)
f.note.fillna("none", limit=3)
f.fillna({"note": ""})
f[["note", "path"]].fillna("")
f.note.ffill()
f.note.bfill(limit=1)
f.dropna()
f.isna().sum()
f.note.combine_first(f.path)
f.note.where(f.label == 1)
f.note.where(f.label == 1, "other")
f.path.mask(f.label == 1, f.kind)
f.tags.where(f.label == 1, None)
f[["path", "kind"]].where(f.label == 1, "x")
f.kind.case_when([(f.label == 1, "one")])
f.kind.replace("cat", "kitten")
f.kind.replace({"cat": "a", "dog": "b"})
f.kind.replace({"cat": 0, "dog": 1, "eel": 2})
f.kind.replace(["cat"], [None])
f.note.replace({None: "none"})
f.path.replace(r"dir\\d", "d", regex=True)
f.explode("tags").tags.replace("t", "u", regex=True)
f["count"].where(f.label == 1, "ab").replace("a", "c", regex=True).str.len()
f["count"].replace(3, "ab").replace("a", "c", regex=True)
f.mixed.replace("^m", "n", regex=True)
f.path.replace({"dir0": "a", "dir1": "b"}, regex=True)
f[["kind", "path", "label"]].replace("cat", "x")
f.replace("cat", "x")
f.digits.astype(int)
f.digits.astype("float32")
f.kind.astype("category")
f.kind.astype("category").cat.codes
f.note.astype(str)
f.note.astype("string")
f.tags.astype(str)
f.tags.astype(object)
f["count"].astype("Int64")
f.day.astype("datetime64[s]")
f.flag.astype(bool)
pd.to_numeric(f.digits)
pd.to_numeric(f.mixed, errors="coerce")
pd.to_datetime(f.day)
pd.Categorical(f.kind).codes
pd.get_dummies(f.kind)
pd.get_dummies(f[["kind", "label"]])
pd.factorize(f.note)
pd.unique(f.kind)
pd.crosstab(f.kind, f.label)
f.groupby("kind").size()
f.groupby("mixed").size()
f.mixed.astype("category")
f.merge(f, on="mixed", how="outer").mixed
f.groupby("note", dropna=False).label.sum()
f.groupby(["kind", "note"]).label.mean()
f.groupby("kind", as_index=False).label.max()
f.groupby("label").path.min()
f.groupby("label").kind.sum()
f.groupby("label").tags.sum()
f.groupby("label").note.first()
f.groupby("label").tags.last()
f.groupby("label").path.agg(list)
f.groupby("label").path.apply("|".join)
f.groupby("label").kind.nunique()
f.groupby("label").kind.value_counts()
f.groupby("label").path.transform("max")
f.groupby("label").path.shift()
f.groupby("label")["count"].mean().astype(float)
f.groupby("label")["count"].rank()
f.groupby("label").flag.any()
f.groupby("label")[["path", "kind"]].max()
f.groupby("kind").indices
f.groupby("kind").get_group("dog")
f.groupby("kind").head(2)
dict(list(f.groupby("kind").path))
f.merge(kinds(), on="kind")
f.merge(kinds(), on="kind", how="outer")
kinds().merge(f, on="kind", how="left")
f.merge(kinds().astype({"kind": "str"}), on="kind")
f.merge(f, on="path")
f.merge(f[["note", "label"]], on=["note", "label"])
f.merge(pd.DataFrame({"count": [1, 2]}), on="count")
f.join(kinds().set_index("kind"), on="kind")
pd.concat([f, f.iloc[:5]], ignore_index=True)
pd.concat([f, kinds()])
pd.concat([f.path, f.tags])
pd.concat([f.path, f.note], axis=1)
f.sort_values("path")
f.sort_values("note", ascending=False, kind="stable")
f.sort_values(["kind", "path"])
f.sort_values("path", key=lambda column: column.str.len(), kind="stable")
f.path.argsort()
f.path.rank()
f.path.idxmax()
f.path.sort_values().searchsorted("dir3")
f.set_index("path").loc["dir1/p7.jpg"]
f.set_index("path").index.str.upper()
f.set_index(["kind", "path"]).sort_index().loc["dog"]
f.set_index("path").label.to_dict()
f.reindex([3, 200, 1])
f.apply(lambda row: row.path + row.kind, axis=1)
f[["path", "kind"]].apply("-".join, axis=1)
f[["path", "kind"]].apply(lambda column: column.str.len())
f[["path", "tags"]].map(len)
f.tags.apply(len)
f.path.apply(str.upper)
f.meta.apply(pd.Series)
pd.json_normalize(f.meta)
f.kind.map({"cat": 0, "dog": 1})
f.note.map(len, na_action="ignore")
f.path.str.split("/", expand=True)
f.path.str.split("/").str[0]
f.path.str.extract(r"(\\d)/p(\\d+)")
f.path.str.contains("p1")
f.note.str.startswith("n1", na=False)
f.note.str.len()
f.path.str.replace("dir", "")
f.path.str.cat(f.kind, sep=":")
f.kind.str.cat(sep=",")
f.kind.str.get_dummies()
f.path.str.partition("/")
f.path.str[:4]
f.tags.str.len()
f.tags.str.join(",")
f.tags.str[0]
f.meta.str.get("w")
f.mixed.str.upper()
"root/" + f.path + "." + f.kind
f.kind * 2
f["count"] / 2 - f.label
-f["count"]
f.flag & (f.label == 1)
f.path > "dir3"
f.kind == f.note
f.kind.isin(["cat"])
f.path.between("dir1", "dir3")
f.query("kind == 'dog' and label > 0")
f[f.flag]
f["count"].clip(3, 9)
f["count"].cumsum()
f["count"].std(ddof=0)
f["count"].quantile(0.3)
f["count"].diff()
f.tags.sum()
f[["path", "count"]].max()
f[["flag", "kind"]].all()
f.count()
len(f.memory_usage(deep=True))
f.note.mode()
f.note.unique()
f.note.nunique()
f.note.value_counts(dropna=False)
f.value_counts(["kind", "label"])
f.note.duplicated()
f.drop_duplicates(["kind", "note"])
f.kind.describe()
f.describe()
f[["kind", "note"]].describe()
f.path.shift(2)
f.path.repeat(2)
f.tags.equals(f.tags.copy())
f.pivot_table(index="kind", columns="note", values="label")
f.pivot(index="path", columns="kind", values="digits")
f.melt("label", ["path", "kind"])
f[["path", "kind"]].stack()
f[["path", "kind"]].T
f[["path", "kind"]].iloc[3]
f[["path", "kind"]].values
f.iloc[3]
f.sample(9, random_state=0)
f.to_dict("records")
f.to_records().tolist()
f.to_csv()
f.to_json()
f.to_string()
pd.read_parquet(io.BytesIO(f.drop(columns="mixed").to_parquet())).drop(columns="tags")
pd.read_parquet(io.BytesIO(f[["tags"]].to_parquet())).tags.map(list)
pd.util.hash_pandas_object(f[["path", "note"]])
np.unique(f.kind)
np.where(f.label == 1, f.path, f.kind)
np.stack(f.tags[f.label == 2].values)
f.path.values.reshape(-1, 2)
f.path.values[:, None]
f.path.values.astype(str)
changed(f.copy(), lambda g: g.loc.__setitem__((g.label == 1, "kind"), "x"))
changed(f.copy(), lambda g: g.at.__setitem__((3, "tags"), ["x", "y"]))
changed(f.copy(), lambda g: g.iloc.__setitem__((slice(2), 0), ["x", "y"]))
changed(f.copy(), lambda g: g.fillna({"note": "x"}, inplace=True))
changed(f.copy(), lambda g: g.update(kinds()))
changed(f[f.label == 1].copy(), lambda g: g.loc.__setitem__((4, "path"), "x"))
changed(f.copy(), lambda g: g.loc.__setitem__(N, g.loc[0])).path
""".strip().splitlines()


def plain(value):
    """The contents of an answer, in a form that `==` compares exactly. Numeric dtypes count, and others don't."""
    if isinstance(value, pd.DataFrame):
        return "frame", plain(value.columns), plain(value.index), [plain(column) for _, column in value.items()]
    if isinstance(value, pd.Series):
        return "series", value.name, plain(value.index), plain(value.array)
    if isinstance(value, pd.Index | np.ndarray | pd.api.extensions.ExtensionArray):
        return value.dtype.kind, plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else repr(value)


@pytest.fixture(scope="module")
def frames():
    table = shared(frame())
    assert [name for name in table if not isinstance(table[name].dtype, SharedDtype)] == ["flag", "label"]
    return table, frame()


@pytest.mark.parametrize("use", USES)
def test_a_frame_answers_as_the_original(frames, use):
    ours, theirs = (eval(use, globals() | {"f": table, "io": io}) for table in frames)
    assert plain(ours) == plain(theirs)
    assert frames[0].to_numpy().tolist() == frames[1].to_numpy().tolist()


@pytest.mark.parametrize("missing", [np.nan, pd.NA])
@pytest.mark.parametrize(
    "use",
    [
        "f.note",
        "f.note == 'n1'",
        "f.note.fillna('x')",
        "f.note.str.len()",
        "f.note.str.upper()",
        "f.note.replace('n', 'm', regex=True)",
        "f.reindex([1, 200]).path",
        "f.dtypes.astype(str)",
        "f.groupby('note').path.max()",
        "list(f.select_dtypes(str))",
    ],
)
def test_a_column_of_python_strings_answers_as_the_original(missing, use):
    original = frame(pd.StringDtype("python", missing))
    table = shared(original)
    assert isinstance(table.note.dtype, SharedDtype)
    assert plain(eval(use, {"f": table})) == plain(eval(use, {"f": original}))


def test_selected_rows_stay_in_shared_memory(frames):
    table = frames[0]
    for selected in (table[table.label == 1], table.sort_values("path"), table.copy(), pd.concat([table, table])):
        assert selected.tags.array._items is table.tags.array._items


@pytest.mark.parametrize(
    "write",
    [
        "f.loc[3, 'note'] = 'x'",
        "f.loc[:, 'note'] = 'x'",
        "f.at[3, 'note'] = 'x'",
        "f.iloc[3, 1] = 'x'",
        "f.iat[3, 1] = 'x'",
        "f.loc[f.label == 1, 'note'] = 'x'",
        "f.note.values[3] = 'x'",
        "f.note.array[:5][3] = 'x'",
        "f.replace('n1', 'x', inplace=True)",
        "f.fillna('x', inplace=True)",
    ],
)
@pytest.mark.parametrize("travel", [lambda table: table, lambda table: pickle.loads(pickle.dumps(table))])
def test_a_write_names_the_column(write, travel):
    table = travel(shared(frame()))
    with pytest.raises(flatload.FlatloadError, match=r'dataset\.table\.note is read-only.*exclude="table\.note"'):
        exec(write, {"f": table})
    assert plain(table) == plain(frame())


@pytest.mark.parametrize("path", ["table.note", "table['note']", 'dataset.table["note"]'])
def test_a_column_can_be_excluded_or_included(path):
    table = shared(frame(), exclude=path)
    table.loc[3, "note"] = "x"
    assert table.note[3] == "x" and table.note.dtype == object and table.path.dtype.name == "shared[str]"
    table = shared(frame(), include=path)
    assert [name for name in table if isinstance(table[name].dtype, SharedDtype)] == ["note"]


def test_a_large_index_of_objects_gets_a_warning_unless_it_is_excluded():
    series = pd.Series(0, pd.Index([f"images/{i}.jpg" for i in range(100_000)], object))
    with pytest.warns(flatload.FlatloadWarning, match=r'reset_index.*exclude="table\.index"'):
        shared(series)
    shared(series, exclude="table.index")


def test_an_empty_column_stays_writable():
    table = shared(frame().assign(decoded=None))
    table.at[3, "decoded"] = 1
    assert table.decoded[3] == 1 and table.path.dtype.name == "shared[str]"


def test_a_changed_copy_is_shared_again():
    table = shared(frame()).fillna("none")
    assert not table.note.array.is_shared
    again = shared(table)
    assert again.note.array.is_shared and plain(again) == plain(frame().fillna("none"))


class Annotations(pd.DataFrame):
    """Like many subclasses, it has its own constructor and no `_constructor`."""

    _metadata = ["source"]  # noqa: RUF012

    def __init__(self, source, data):
        super().__init__(data)
        self.source = source


class Captions(pd.Series):
    _metadata = [*pd.Series._metadata, "source"]  # noqa: RUF012


@pytest.mark.parametrize("travel", [lambda table: table, lambda table: pickle.loads(pickle.dumps(table))])
@pytest.mark.parametrize("make", [lambda: Annotations("coco", frame()), lambda: Captions(frame().path, name=("a", 1))])
def test_options_survive(make, travel):
    original = make()
    original.source, original.attrs["split"], original.flags.allows_duplicate_labels = "coco", "train", False
    original.index = pd.MultiIndex.from_product([["a", "b"], range(N // 2)], names=["part", "row"])
    table = travel(shared(original))
    assert isinstance((table.path if table.ndim == 2 else table).dtype, SharedDtype)
    assert (type(table), table.source, table.attrs) == (type(original), "coco", {"split": "train"})
    assert not table.flags.allows_duplicate_labels and table.index.names == ["part", "row"]
    assert plain(table) == plain(original) == plain(copy.deepcopy(table))


class Box:
    pass


def test_the_originals_are_freed_although_a_column_stays():
    holder = types.SimpleNamespace(table=pd.DataFrame(np.array([[Box(), Box()] for _ in range(N)]), columns=["a", "b"]))
    watched = weakref.ref(holder.table.a[5])
    flatload.share(holder, exclude="table.b")
    assert watched() is None and type(holder.table.a[5]) is Box


# pandas' own suite


def column(dtype, values):
    return dtype.construct_array_type()(flatload.SharedList(values), dtype=dtype)


# Where the suite's rules for an extension array and an ordinary object column differ, ours follows the latter.
NOT_FOR_US = {
    "it writes to the shared column in place": "copy ravel shift_0_periods transpose view",
    "a slice of a copy that is still shared is no view of it": "setitem_preserves_views",
    "an object column takes any value": "insert_invalid setitem_invalid setitem_scalar_key_sequence_raise",
    "an index is ordinary": "index_from_array index_from_listlike_with_dtype "
    "loc_setitem_with_expansion_preserves_ea_index_dtype",
    "a computed column is ordinary": "add_series_with_extension_array combine_add factorize_equivalence "
    "get_common_dtype loc_setitem_with_expansion_retains_ea_dtype map",
    "the dtype passes for object where pandas asks by type or by str()": "check_dtype from_dtype getitem_scalar "
    "is_not_object_type str",
    "strings can't be plotted, subtracted or divided": "plot_on_y_axis diff divmod_series_array",
    "pandas expects it to fail for every array": "getitem_series_integer_with_missing_raises",
}
DESELECTED = {f"test_{name}" for names in NOT_FOR_US.values() for name in names.split()}
REDUCTIONS = ("all", "any", "count", "max", "min", "sum")


class SuiteSettings:
    """The data that the suite asks for, and what it should expect of an object column."""

    @classmethod
    def is_irrelevant(cls, test, options):
        """conftest.py deselects these cases, so that a skip in the summary means something."""
        name, reduction = test.__name__, options.get("all_numeric_reductions") or options.get("all_reductions")
        if name == "test_groupby_extension_agg":  # A computed column is ordinary.
            return not options["as_index"]
        if name == "test_is_not_string_type":
            return cls is TestTextColumn
        if name == "test_reduce_frame":
            return reduction == "count" or reduction not in REDUCTIONS
        if name == "test_reduce_array":  # The suite passes over the reductions that an array has no method for.
            return reduction in ("all", "any", "sum")
        return name in DESELECTED or test.__qualname__.startswith("Dim2CompatTests")

    def _supports_reduction(self, series, name):
        return name in REDUCTIONS

    def check_reduce(self, series, name, skipna):
        options = {} if name == "count" else {"skipna": skipna}
        assert getattr(series, name)(**options) == getattr(series.astype(object), name)(**options)

    def check_reduce_frame(self, series, name, skipna):
        ours, theirs = (getattr(it.to_frame(), name)(skipna=skipna) for it in (series, series.astype(object)))
        pd.testing.assert_series_equal(ours, theirs)

    def _supports_accumulation(self, series, name):
        return name != "cumprod"

    def _get_expected_exception(self, name, left, right):
        return None if name in ("__add__", "__radd__") else TypeError

    def _check_op(self, table, operate, other, name, exc=None):
        """The ordinary column says what to expect. The suite would build a shared one from the results."""
        ordinary = [it if isinstance(it, str) else it.astype(object) for it in (table, other)]
        try:
            expected = operate(*ordinary)
        except TypeError:
            with pytest.raises(TypeError):
                operate(table, other)
        else:
            assert plain(operate(table, other)) == plain(expected)

    @pytest.fixture
    def make(self, request, dtype):
        """The suite's tests of writing get a copy, since the shared column itself refuses."""
        writes = request.function.__module__.endswith("setitem")
        return lambda values: column(dtype, values).copy() if writes else column(dtype, values)

    @pytest.fixture
    def data(self, make):
        return make(f"p{i}" for i in range(10))

    @pytest.fixture
    def data_missing(self, make):
        return make([np.nan, "a"])

    @pytest.fixture
    def data_for_sorting(self, make):
        return make("bca")

    @pytest.fixture
    def data_missing_for_sorting(self, make):
        return make(["b", np.nan, "a"])

    @pytest.fixture
    def data_for_grouping(self, make):
        return make(["b", "b", np.nan, np.nan, "a", "a", "b", "c"])

    @pytest.fixture
    def na_cmp(self):
        return lambda a, b: pd.isna(a) and pd.isna(b)

    @pytest.fixture(params=[None, lambda values: values])
    def sort_by_key(self, request):
        return request.param

    @pytest.fixture(params=["string[python]", "string[pyarrow]"])
    def nullable_string_dtype(self, request):
        return request.param


needs_this_suite = pytest.mark.skipif(
    Version(pd.__version__) < Version("3.1"), reason="pandas' suite had other fixtures and expectations"
)


@needs_this_suite
class TestObjectColumn(SuiteSettings, base.ExtensionTests):
    @pytest.fixture
    def dtype(self):
        return SharedDtype()


@needs_this_suite
class TestTextColumn(
    SuiteSettings, base.BaseCastingTests, base.BaseConstructorsTests, base.BaseDtypeTests, base.BaseInterfaceTests
):
    """It differs only in its dtype, so it runs only the parts of the suite that look at that."""

    @pytest.fixture
    def dtype(self):
        return SharedTextDtype()
