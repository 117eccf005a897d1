"""Other programs, each saving a copy of a trajectory file that has only the rows with some values of `sample_index`."""


def with_pandas(source, copy, kept, **options):
    import pandas as pd

    frame = pd.read_parquet(source, **options)
    frame[frame.sample_index.isin(kept)].assign(reward=1.0).to_parquet(copy)


def with_duckdb(source, copy, kept):
    import duckdb

    with duckdb.connect() as database:
        database.read_parquet(str(source)).filter(f"sample_index in {[-1, *kept]}").write_parquet(str(copy))


def with_polars(source, copy, kept):
    import polars as pl

    pl.read_parquet(source).filter(pl.col("sample_index").is_in(list(kept))).write_parquet(copy)


def filtered_dataset(source, copy, kept):
    from datasets import Dataset

    dataset = Dataset.from_parquet(str(source), cache_dir=str(copy.with_name("cache")))
    return dataset.filter(lambda row: row["sample_index"] in kept).map(lambda row: {"reward": 1.0})


COPIERS = {
    "pandas": with_pandas,
    "pandas-arrow": lambda *args: with_pandas(*args, dtype_backend="pyarrow"),
    "duckdb": with_duckdb,
    "polars": with_polars,
    "datasets": lambda source, copy, kept: filtered_dataset(source, copy, kept).to_parquet(copy),
    "datasets-folder": lambda source, copy, kept: filtered_dataset(source, copy, kept).save_to_disk(copy),
}


def assert_same(loaded, expected):
    """Also in their types, and in the experts, which `==` leaves out."""
    assert loaded == expected
    spelled = [
        [repr((each, each.routed_experts, each.rerouted)) for each in side] for side in (loaded, expected)
    ]
    assert spelled[0] == spelled[1]
